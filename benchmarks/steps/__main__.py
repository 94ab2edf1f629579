"""Measure the peak memory and the time of whole steps, and print Markdown tables."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import machine, tables
from benchmarks.models.isolation import in_fresh_process
from benchmarks.models.results import Result, Run
from benchmarks.steps.language_models import MODELS
from benchmarks.steps.measure import CONTENDERS, WORKLOADS, measure
from benchmarks.steps.pretrained import PRETRAINED

SPEEDUP, NEVER_SLOWER = 1.05, 1.0


def print_rows(name: str, result: Result, score: tables.Score) -> None:
    model, peaks, seconds = WORKLOADS[name], result.peak_bytes, result.seconds
    speedup = SPEEDUP if name in MODELS else NEVER_SLOWER
    for contender, peak in peaks.items():
        is_ours = contender == "postops"
        cells = [model.title, CONTENDERS[contender]]
        cells += [f"{size / tables.MIB:.0f}" for size in (result.kept_bytes[contender], peak)]
        less = score.cell(1 - peak / peaks["eager"], model.less_peak if is_ours else None, ".1%")
        times = ["", ""]
        if seconds:
            speed = score.speed_cell(
                seconds[contender], seconds["eager"], speedup if is_ours else None
            )
            times = [tables.time_cell(seconds[contender], 1e-3), speed]
        print(tables.row([*cells, less, *times]), flush=True)
    for contender, error in result.errors.items():
        print(f"{model.title}, {CONTENDERS[contender]}: {error}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", nargs="+", choices=WORKLOADS, default=list(MODELS))
    models.add_argument(
        "--pretrained",
        action="store_const",
        dest="model",
        const=list(PRETRAINED),
        help="measure the pretrained models, which it downloads",
    )
    others = list(CONTENDERS)[2:]
    parser.add_argument("--beside", nargs="*", choices=others, default=others)
    parser.add_argument("--autocast", action="store_true", help="run under bfloat16 autocast")
    parser.add_argument("--rounds", type=int, default=7, help="samples of a step; 0 for no times")
    parser.add_argument(
        "--json", type=Path, metavar="PATH", help="save every sample here, and show its rows too"
    )
    machine.add_device_options(parser)
    args = parser.parse_args()
    if args.rounds == 1 or args.rounds < 0:
        parser.error(f"--rounds must be 0, or 2 or more to give a spread, got {args.rounds}")

    machine.use(args.device)
    facts = machine.describe(args.device) | machine.describe_scale(args.scale)
    facts |= {name: version(name) for name in ("transformers", "peft")}
    run = Run.resume(args.json, facts | ({"autocast": "bfloat16"} if args.autocast else {}))
    print(tables.machine_line(run.machine))
    title = "One step " + ("under bfloat16 autocast" if args.autocast else "in float32")
    print(tables.heading(title, ["model", "way", "kept, MiB", "peak, MiB", "less", "ms", "x"]))
    score, contenders = tables.Score(), ["eager", "postops", *args.beside]
    for name in WORKLOADS:
        if name in args.model:
            options = contenders, args.autocast, args.rounds, args.device, args.scale
            run.results[name] = in_fresh_process(measure, name, *options)
        if name in run.results:
            print_rows(name, run.results[name], score)
    print(score.summary())
    if args.json:
        run.save(args.json)
    return int(any(result.errors for result in run.results.values()))


if __name__ == "__main__":
    sys.exit(main())
