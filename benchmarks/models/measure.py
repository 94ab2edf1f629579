"""One model: check its contenders against eager, then time them and count what they save."""

import copy
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import machine
from benchmarks.memory import saved_bytes
from benchmarks.models.contenders import first_result_seconds, prepare
from benchmarks.models.isolation import in_fresh_process
from benchmarks.models.networks import NETWORKS, Forward
from benchmarks.timing import time_interleaved

Step = Callable[[], Sequence[Tensor]]  # Gives the output, then any gradients.

OUTPUT_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 1e-2  # A rounding can move a value across a kink, which changes its slope.


@dataclass
class Result:
    model: str
    seconds: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # By allocator.
    first_seconds: dict[str, float] = field(default_factory=dict)
    saved_bytes: dict[str, int] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # Raised, or gave a wrong result.

    def speedup(self, allocator: str, contender: str) -> float | None:
        """The contender's speed over eager's. None where either was not timed."""
        samples = self.seconds[allocator]
        if not {"eager", contender} <= samples.keys():
            return None
        return statistics.median(samples["eager"]) / statistics.median(samples[contender])


def measure(
    name: str, contenders: Sequence[str], allocators: Sequence[str], rounds: int, first: bool
) -> Result:
    result = Result(name)
    with tempfile.TemporaryDirectory(prefix="postops-") as directory:
        caches = Path(directory)
        for contender in contenders if first else ():
            with _noting_failure(result, contender):
                result.first_seconds[contender] = in_fresh_process(
                    caches / contender, first_result_seconds, name, contender
                )
        # Inductor finds there the kernels that it has just compiled.
        return in_fresh_process(
            caches / "inductor", _compare, result, contenders, allocators, rounds
        )


def _compare(
    result: Result, contenders: Sequence[str], allocators: Sequence[str], rounds: int
) -> Result:
    network = NETWORKS[result.model]
    original, forward = network.build()
    torch.set_grad_enabled(network.trains)
    expected = _seeded(_make_step(original, original, forward))

    steps = {}
    for contender in ("eager", *contenders):
        with _noting_failure(result, contender):
            # With shared weights, each would find them cached by the one before.
            model = copy.deepcopy(original)
            call = prepare(contender, model, forward)
            step = _make_step(call, model, forward)
            _check(_seeded(step), expected)
            if network.trains:
                weights = model.state_dict().values()
                result.saved_bytes[contender] = saved_bytes(partial(forward, call), weights)
            steps[contender] = step
    for contender in result.errors:  # A wrong result is no first result.
        result.first_seconds.pop(contender, None)

    with torch.compiler.set_stance("fail_on_recompile"):
        for allocator in allocators:
            if allocator == "warm":
                machine.warm_allocator()
            result.seconds[allocator] = time_interleaved(steps, "cpu", min_rounds=rounds)
    return result


def _make_step(call: Callable, model: nn.Module, forward: Forward) -> Step:
    if not torch.is_grad_enabled():
        return lambda: [forward(call)]
    parameters = list(model.parameters())

    def train() -> Sequence[Tensor]:
        output = forward(call)
        # Any loss will do, if its gradient differs from element to element.
        loss = (output - 1).square().mean() if output.dim() else output
        return [output, *torch.autograd.grad(loss, parameters)]

    return train


def _seeded(step: Step) -> Sequence[Tensor]:
    torch.manual_seed(0)  # The same dropout masks for every contender.
    return step()


@torch.no_grad()
def _check(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != want.shape:
            raise AssertionError(f"output {index} has shape {got.shape}, not {want.shape}")
        tolerance = GRADIENT_TOLERANCE if index else OUTPUT_TOLERANCE
        error = ((got - want).norm() / want.norm()).item()
        if not error <= tolerance:  # A NaN fails too, and so does a signal that has died out.
            raise AssertionError(f"output {index} is off by {error:.2g}, above {tolerance:.2g}")


@contextmanager
def _noting_failure(result: Result, contender: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # One broken contender should not cost the rest of the table.
        result.errors[contender] = f"{type(error).__name__}: {error}"
