"""The host's cost of a training step, through the backend and in eager.

The tensors are so small that the kernels take no time, as on a GPU that waits for its host. Every
recomputation is forced on, as it would be at real sizes.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch
import transformers
from torch import nn
from torch.profiler import ProfilerActivity, profile

import torch_postops
from benchmarks import machine, tables
from benchmarks.agreement import check_agreement
from benchmarks.allocations import footprint
from benchmarks.models.contenders import compiling, nothing_compiles
from benchmarks.models.measure import Step
from benchmarks.models.networks import Network, build
from benchmarks.timing import time_interleaved
from torch_postops import _C

BATCH, TOKENS, WIDTH = 2, 8, 32
RESNET_50_BLOCKS = (3, 4, 6, 3)
TRANSFORMER_LAYERS = 12
ROUNDS = 61

SPEED_TARGET = 1.2
COUNT_TARGET = 1.0  # At most, as a fraction of eager's.

_PACKAGE = str(Path(torch_postops.__file__).parent)
_TRANSFORMER = {
    "vocab_size": 64,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": TRANSFORMER_LAYERS,
    "num_attention_heads": 2,
    "max_position_embeddings": TOKENS,
    "use_cache": False,
}


def resnet50(batch: int) -> Network:
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32] * 4, depths=list(RESNET_50_BLOCKS)
    )
    # The last stage has 2 x 2 pixels. On fewer, a batch norm's gradient is mostly rounding.
    images = torch.randn(batch, 3, 64, 64)
    return transformers.ResNetModel(config), lambda call: call(images).last_hidden_state


def bert(batch: int) -> Network:
    config = transformers.BertConfig(**_TRANSFORMER)
    return _on_tokens(transformers.BertModel(config, add_pooling_layer=False), batch)


def llama(batch: int) -> Network:
    return _on_tokens(transformers.LlamaModel(transformers.LlamaConfig(**_TRANSFORMER)), batch)


def _on_tokens(model: nn.Module, batch: int) -> Network:
    tokens = torch.randint(model.config.vocab_size, (batch, TOKENS))
    return model, lambda call: call(tokens).last_hidden_state


# Each with its number of layers. A ResNet's layer is one bottleneck block.
MODELS = {
    "ResNet-50": (resnet50, sum(RESNET_50_BLOCKS)),
    "BERT": (bert, TRANSFORMER_LAYERS),
    "Llama": (llama, TRANSFORMER_LAYERS),
}


@contextlib.contextmanager
def recomputation_everywhere() -> Iterator[None]:
    least_bytes, _C.switches.least_recipe_bytes = _C.switches.least_recipe_bytes, 1
    try:
        yield
    finally:
        _C.switches.least_recipe_bytes = least_bytes


@dataclass(frozen=True)
class Counts:
    """Of one step."""

    forward_calls: int
    backward_calls: int
    our_backward_calls: int
    operators: int


@contextlib.contextmanager
def python_calls() -> Iterator[list[str]]:
    """The source file of each Python function that the block calls."""
    files = []

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            files.append(frame.f_code.co_filename)

    sys.setprofile(note)
    try:
        yield files
    finally:
        sys.setprofile(None)


def count_operators(step: Step) -> int:
    """Includes those that another operator calls, since each costs a dispatch."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    events = profiler.profiler.kineto_results.events()
    return sum(event.name().startswith(("aten::", "torch_postops::")) for event in events)


def count(step: Step) -> Counts:
    with python_calls() as forward:
        output = step.forward()
    # On the CPU, backward runs on this thread.
    with python_calls() as backward:
        step.backward(output)
    ours = sum(file.startswith(_PACKAGE) for file in backward)
    return Counts(len(forward), len(backward), ours, count_operators(step))


def checked_steps(make: Callable[[int], Network]) -> dict[str, Step]:
    torch.compiler.reset()
    original, on_batch = build(make, BATCH, training=True)
    model, twin = copy.deepcopy(original), copy.deepcopy(original)
    eager = Step(original, on_batch, list(original.parameters()), autocast=False)
    with compiling("postops", model) as call:
        ours = Step(call, on_batch, list(model.parameters()), autocast=False)
        check_agreement(ours.seeded(), eager.seeded())
    one_graph = torch.compile(twin, backend="postops", fullgraph=True)
    whole = Step(one_graph, on_batch, list(twin.parameters()), autocast=False)
    check_agreement(whole.seeded(), eager.seeded())
    return {"ours": ours, "whole": whole, "eager": eager}


def measure(make: Callable[[int], Network], layers: int, score: tables.Score) -> list[str]:
    steps = checked_steps(make)
    with nothing_compiles():
        ours, eager = count(steps["ours"]), count(steps["eager"])
        kept = {name: footprint(step.forward, step.backward).kept for name, step in steps.items()}
        seconds = time_interleaved(steps, "cpu", min_rounds=ROUNDS)

    def beside_eagers(our_count: int, eagers: int) -> str:
        ratio = score.cell(our_count / eagers, COUNT_TARGET, at_most=True)
        return f"{our_count:,} / {eagers:,} = {ratio}"

    return [
        score.speed_cell(seconds["ours"], seconds["eager"], SPEED_TARGET),
        score.speed_cell(seconds["whole"], seconds["eager"], SPEED_TARGET),
        *(tables.time_cell(seconds[name], 1e-6 * layers) for name in ("ours", "eager")),
        beside_eagers(ours.forward_calls, eager.forward_calls),
        f"{ours.backward_calls:,} / {eager.backward_calls:,}",
        score.cell(ours.our_backward_calls, 0, ",", at_most=True),
        beside_eagers(ours.operators, eager.operators),
        f"{kept['ours'] / kept['eager']:.2f}",
    ]


def main() -> None:
    machine.warm_allocator()
    torch.set_num_threads(1)  # Waking a second thread is no cost of the host's code.
    print(tables.machine_line(machine.describe("cpu")))
    columns = ["model", "speed over eager's", "as one graph"]
    columns += ["µs a layer: ours", "µs a layer: eager"]
    columns += ["Python calls in forward: ours / eager", "in backward: ours / eager"]
    columns += ["of those, in our package", "operators: ours / eager", "kept over eager's"]
    print(tables.heading("A training step on tiny tensors, float32", columns), flush=True)
    score = tables.Score()
    with recomputation_everywhere():
        for name, (make, layers) in MODELS.items():
            print(tables.row([name, *measure(make, layers, score)]), flush=True)
    print(score.summary())


if __name__ == "__main__":
    main()
