"""One model's step under each way to save memory: checked against eager, then measured."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

import torch
import torch._functorch.config
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

import torch_postops as tp
from benchmarks import machine
from benchmarks.agreement import check_agreement
from benchmarks.allocations import footprint
from benchmarks.models.contenders import nothing_compiles
from benchmarks.models.results import Result
from benchmarks.steps.language_models import MODELS
from benchmarks.steps.pretrained import PRETRAINED
from benchmarks.steps.step import Step
from benchmarks.timing import time_interleaved

WORKLOADS = MODELS | PRETRAINED
CONTENDERS = {
    "eager": "eager",
    "postops": "ours",
    "checkpoints": "checkpoint every layer",
    "half_checkpoints": "checkpoint every second layer",
    "inductor": "Inductor, budget 0.5",
}


def measure(
    name: str, contenders: Sequence[str], autocast: bool, rounds: int, device: str, scale: int
) -> Result:
    """Call this in a fresh process. With no rounds, it reads memory alone."""
    machine.warm_allocator()
    torch.manual_seed(0)
    with torch.device(device := machine.use(device)):
        original, batch = WORKLOADS[name].build()
    batch = {key: torch.cat([tensor] * scale) for key, tensor in batch.items()}
    expected = Step(original.train(), batch, autocast=False)()
    rounded = Step(original, batch, autocast)() if autocast else None
    result, steps = Result(), dict[str, Callable[[], object]]()
    for contender in contenders:
        step = Step(copy.deepcopy(original), batch, autocast)
        try:
            with _prepared(contender, step.model):
                actual = step()
            if contender == "inductor" and WORKLOADS[name].has_dropout:
                # It draws other masks inside attention, even with `fallback_random`.
                torch.testing.assert_close(actual[0], expected[0], rtol=0.01, atol=0)
            else:
                check_agreement(actual, expected, rounded)
        except Exception as error:  # One broken contender should not cost the rest of the table.
            result.errors[contender] = f"{type(error).__name__}: {error}"
            continue
        memory, steps[contender] = footprint(step.forward, step.backward, device), step
        result.kept_bytes[contender], result.peak_bytes[contender] = memory.kept, memory.peak
    if rounds:
        with nothing_compiles():
            result.seconds = time_interleaved(steps, device, rounds)
    return result


@contextlib.contextmanager
def _prepared(contender: str, model: nn.Module) -> Iterator[None]:
    """The first step, which may compile, belongs in the block."""
    if contender.endswith("checkpoints"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        for layer in layers[1::2] if contender == "half_checkpoints" else ():
            layer.gradient_checkpointing = False
    elif contender == "postops":
        tp.compile(model)
    elif contender != "eager":
        model.compile(backend=contender, dynamic=False)
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        yield
