"""The models' results as Markdown tables and as JSON."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.models import targets
from benchmarks.models.contenders import BACKENDS
from benchmarks.models.measure import Result
from benchmarks.models.networks import FRAMES, IMAGES, NETWORKS, TOKENS
from benchmarks.report import heading, machine_line, row
from benchmarks.timing import spread

LEGEND = (
    "Times are medians in ms, ± half the interquartile range in percent. `x` is the speed over "
    "eager's, then (the target), and `!` marks a miss. `control` is a backend that changes "
    "nothing, and `inductor` runs with freezing. The warm allocator keeps freed memory, so that "
    "fresh outputs cause no page faults."
)
_TRAINING_NOTE = (
    f"No optimizer step is timed. DistilGPT-2 takes {TOKENS[0]} x {TOKENS[1]} tokens: "
    "`distilgpt2` is the language model with dropout and its loss, and `distilgpt2_body` is the "
    f"transformer alone, without dropout. HiFi-GAN takes {FRAMES} frames."
)
_SAVED_NOTE = "Each storage counts once, and the model's own weights do not count."
_FIRST_NOTE = (
    "One run each, from `torch.compile` to the first output, in a fresh process with empty caches "
    "(Inductor's precompiled headers too)."
)


def render(facts: Mapping[str, str], results: Sequence[Result]) -> str:
    training = [result for result in results if NETWORKS[result.model].trains]
    inference = [result for result in results if not NETWORKS[result.model].trains]
    lines = [machine_line(facts), "", LEGEND]
    lines += _speed_tables(f"Inference, batch {IMAGES[0]}, channels-last", inference)
    if training:
        lines += [*_speed_tables("Forward and backward", training), "", _TRAINING_NOTE]
        lines += [*_saved_table(training), "", _SAVED_NOTE]
    if started := [result for result in results if result.first_seconds]:
        lines += [*_first_table(started), "", _FIRST_NOTE]
    for result in results:
        for name, error in result.errors.items():
            lines += ["", f"FAILED, {result.model}, {name}: {' '.join(error.split())[:300]}"]
    return "\n".join(lines)


def write_json(path: Path, facts: Mapping[str, str], results: Sequence[Result]) -> None:
    rows = [
        asdict(result)
        | {
            "ratios": {name: result.speedup(name, "postops") for name in result.seconds},
            "targets": {name: targets.speedup(result.model, name) for name in result.seconds},
        }
        for result in results
    ]
    path.write_text(json.dumps({"machine": facts, "models": rows}) + "\n")


def _speed_tables(title: str, results: Sequence[Result]) -> Iterator[str]:
    for allocator in dict.fromkeys(name for result in results for name in result.seconds):
        ran = dict.fromkeys(name for r in results for name in (*r.seconds[allocator], *r.errors))
        contenders = [name for name in BACKENDS if name in ran]
        columns = [column for name in contenders for column in (name, "x")]
        yield heading(f"{title}, {allocator} allocator", ["model", "eager", *columns])
        for result in results:
            cells = [result.model, _time(result, allocator, "eager")]
            for name in contenders:
                cells += [_time(result, allocator, name), _speedup(result, allocator, name)]
            yield row(cells)


def _time(result: Result, allocator: str, contender: str) -> str:
    if (samples := result.seconds[allocator].get(contender)) is None:
        return _absent(result, contender)
    return f"{statistics.median(samples) * 1e3:.1f} ±{spread(samples) * 100:.0f}"


def _speedup(result: Result, allocator: str, contender: str) -> str:
    if (ratio := result.speedup(allocator, contender)) is None:
        return ""
    if contender != "postops":
        return f"{ratio:.2f}"
    goal = targets.speedup(result.model, allocator)
    return f"{ratio:.2f} ({goal})" + "!" * (ratio < goal)


def _saved_table(results: Sequence[Result]) -> Iterator[str]:
    names = ("eager", "control", "postops")
    yield heading("Saved for backward, MiB", ["model", *names, "fewer"])
    for result in results:
        saved, verdict = result.saved_bytes, ""
        cells = [f"{saved[n] / 2**20:.1f}" if n in saved else _absent(result, n) for n in names]
        if {"postops", "eager"} <= saved.keys():
            fewer, goal = 1 - saved["postops"] / saved["eager"], targets.FEWER_SAVED_BYTES
            verdict = f"{fewer:.1%} ({goal:.0%})" + "!" * (fewer < goal)
        yield row([result.model, *cells, verdict])


def _first_table(results: Sequence[Result]) -> Iterator[str]:
    yield heading("Time to the first result, s", ["model", *BACKENDS, "postops / inductor"])
    for result in results:
        first, verdict = result.first_seconds, ""
        cells = [f"{first[n]:.1f}" if n in first else _absent(result, n) for n in BACKENDS]
        if {"postops", "inductor"} <= first.keys():
            fraction, goal = first["postops"] / first["inductor"], targets.FIRST_RESULT
            verdict = f"{fraction:.2f} ({goal})" + "!" * (fraction > goal)
        yield row([result.model, *cells, verdict])


def _absent(result: Result, contender: str) -> str:
    return "FAILED" if contender in result.errors else ""
