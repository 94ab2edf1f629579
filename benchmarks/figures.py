"""Measures again, and writes the tables into benchmarks/results.md and the README's chart."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "benchmarks" / "results.md"
MODEL_SAMPLES = ROOT / "benchmarks" / "models" / "results.json"
STEP_SAMPLES = ROOT / "benchmarks" / "steps" / "results.json"
CHART = ROOT / "docs" / "steps.png"

# Each runs in a process of its own, since a warm allocator cannot be undone.
PARTS = {
    "steps": ["benchmarks.steps", "--json", str(STEP_SAMPLES)],
    "chart": ["benchmarks.steps.chart", str(STEP_SAMPLES), str(CHART)],
    "autocast": ["benchmarks.steps", "--autocast", "--beside", "checkpoints"],
    "pretrained": ["benchmarks.steps", "--pretrained", "--beside", "checkpoints"],
    "loss": ["benchmarks.loss"],
    "models": ["benchmarks.models", "--json", str(MODEL_SAMPLES)],
    "wait": ["benchmarks.wait"],
    "families": ["benchmarks.families"],
    "gpu-counts": ["benchmarks.gpu_counts"],
    "host": ["benchmarks.host_cost"],
    "norms": ["benchmarks.norms"],
    "second-derivative": ["benchmarks.second_derivative"],
    "quantization": ["benchmarks.quantization"],
    "chains": ["benchmarks"],
    "scaling": ["benchmarks.scaling"],
    "sweep": ["benchmarks.sweep"],
    "products": ["benchmarks.products"],
}
GPU_PARTS = {"gpu": ["benchmarks.gpu"], "gpu-chains": ["benchmarks", "--device", "cuda"]}


def publish(part: str, tables: str) -> None:
    """Replaces what stands between the part's two markers."""
    start, end = f"<!-- {part} -->", f"<!-- /{part} -->"
    block = f"{start}\n\n{tables.strip()}\n\n{end}"
    text, count = re.subn(f"(?s){start}.*{end}", lambda _: block, PAGE.read_text())
    if count != 1:
        raise ValueError(f"{PAGE} must have {start} and then {end}")
    PAGE.write_text(text)


def run_part(part: str, options: list[str]) -> bool:
    """Whether it succeeded. A part that fails shows its tables, and leaves the page as it was."""
    print(f"Running {part}", flush=True)
    command = [sys.executable, "-m", *(PARTS | GPU_PARTS)[part], *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    if done.returncode == 0 and part != "chart":
        publish(part, done.stdout)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.figures",
        description=__doc__,
        epilog="With one part, other options go to its benchmark: --part models --model bert",
    )
    parser.add_argument("--part", nargs="+", choices=PARTS | GPU_PARTS, default=list(PARTS))
    args, options = parser.parse_known_args()
    if options and len(args.part) != 1:
        parser.error(f"{' '.join(options)} needs exactly one --part to go to")
    if failed := [part for part in args.part if not run_part(part, options)]:
        sys.exit(f"Failed, and not published: {', '.join(failed)}")


if __name__ == "__main__":
    main()
