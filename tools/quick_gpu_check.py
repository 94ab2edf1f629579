"""Builds for this machine's GPU, runs the most telling tests, and times some models and layers.

It needs the CUDA toolkit, and Python with PyTorch, pytest, pytest-xdist and Transformers. It needs
no network and no make. Each part writes its own file as it goes, so a run that is cut short keeps
what it has.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[1]

FIRST_TESTS = [
    *(f"tests/backend/test_{name}.py" for name in ("gpu_steps", "gpu_rotations", "backend_losses")),
    *(
        f"tests/kernels/test_{name}.py"
        for name in ("cuda", "gpu_norms", "norms", "masks", "losses", "log_probs")
    ),
]
TIMED = "SmolLM2|GPT-2|U-Net|RMS norm|Batch norm|Cross-entropy"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
SECONDS_TO_REPORT = 15  # for a part that is interrupted


@dataclass(frozen=True)
class Part:
    log: str
    arguments: Sequence[str]  # Python's
    share: float  # of the time that is left when it starts
    environment: Mapping[str, str] = field(default_factory=dict)


def parts(device: str, jobs: int) -> list[Part]:
    """The most telling first. They take turns, so that nothing disturbs the timings."""
    native = {"POSTOPS_NATIVE": "1", "TORCH_CUDA_ARCH_LIST": "native"}
    pytest = [
        "-m",
        "pytest",
        "--backend",
        device,
        "--cases",
        "25",
        "-n",
        str(jobs),
        "-v",
        "--tb=short",
    ]
    others = ["tests/kernels", "tests/backend", "tests/autograd", "--quick"]
    others.append("--continue-on-collection-errors")
    others += [f"--ignore={path}" for path in FIRST_TESTS]
    benchmark = ["-m", "benchmarks", "--device", device, "--only", TIMED, "--without", "inductor"]
    if device != "cuda" or not importlib.util.find_spec("liger_kernel"):
        benchmark.append("liger")
    return [
        Part(
            "build.log",
            ["setup.py", "egg_info", "build_ext", "--inplace"],
            1,
            native | {"FORCE_CUDA": "1"} if device == "cuda" else {"POSTOPS_NATIVE": "1"},
        ),
        Part("self-check.log", ["-m", "torch_postops"], 0.2),
        Part("first-tests.log", [*pytest, *FIRST_TESTS], 0.4, ONE_THREAD),
        Part("timings.md", benchmark, 0.8),
        Part("other-tests.log", [*pytest, *others], 1, ONE_THREAD),
    ]


def run(part: Part, folder: Path, seconds: float) -> str:
    """Returns what came of it."""
    if seconds <= 0:
        return "not started, for lack of time"
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", **part.environment}
    with (folder / part.log).open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return "passed" if process.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            stop(process)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupted, pytest still reports the failures that it has seen."""
    if process.poll() is not None:
        return
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(SECONDS_TO_REPORT)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check", metavar="FOLDER")
    parser.add_argument("--minutes", type=float, default=8, help="for all parts together")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--simulated", action="store_true", help="try it on the simulated grid")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * args.minutes - SECONDS_TO_REPORT
    outcomes = []
    with (args.out / "summary.txt").open("w", buffering=1) as summary:
        for part in parts("simulated" if args.simulated else "cuda", args.jobs):
            start = time.monotonic()
            outcomes.append(run(part, args.out, part.share * (deadline - start)))
            line = f"{part.log}: {outcomes[-1]}, in {time.monotonic() - start:.0f} s"
            print(line, flush=True)
            print(line, file=summary)
            if outcomes[0] != "passed":
                break
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
