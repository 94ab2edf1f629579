"""One row: build its contenders, check their results, then time them."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.cases import NEED_INDUCTOR, Case
from benchmarks.inputs import make_inputs, noise_like
from benchmarks.timing import time_interleaved
from benchmarks.works import WORKS, Chain

Outputs = Tensor | tuple[Tensor, ...]


@dataclass(frozen=True)
class Result:
    case: Case
    shape: tuple[int, ...]
    min_bytes: int
    seconds: dict[str, list[float]]
    errors: dict[str, str]  # Contenders that raised or gave a wrong result, and were not timed.

    def median(self, contender: str) -> float:
        return statistics.median(self.seconds[contender])

    def ratio(self, peer: str) -> float | None:
        """Our speed over the peer's: above 1 is a win. None where either was not timed."""
        theirs, ours = compared(peer)
        if theirs not in self.seconds or ours not in self.seconds:
            return None
        # A copy makes two passes, so this compares bandwidths.
        scale = WORKS[self.case.work].passes / 2 if peer == "copy" else 1
        return scale * self.median(theirs) / self.median(ours)


def compared(peer: str) -> tuple[str, str]:
    """The contenders behind a peer's ratio: theirs, then ours."""
    return ("inductor", "compiled") if peer == "compiled" else (peer, "ours")


def measure(case: Case) -> Result:
    work = WORKS[case.work]
    inputs = make_inputs(work, case.size, case.dtype, case.layout, case.device)
    x = inputs[0]
    if work.mode in ("train", "penalty"):
        inputs.append(noise_like(x))  # The gradient that arrives from the next layer.
    if any(peer in NEED_INDUCTOR for peer in case.peers):
        # Past its recompile limit Dynamo runs eagerly, so each row starts with an empty cache.
        torch.compiler.reset()

    calls = {name: contender(name, case, inputs) for name in ("ours", *case.peers)}
    errors = _check_all(calls, bind(work.plain, work.mode, [t.float() for t in inputs])())
    correct = {name: call for name, call in calls.items() if name not in errors}
    seconds = time_interleaved(correct, case.device)
    return Result(case, tuple(x.shape), work.passes * x.nbytes, seconds, errors)


def contender(name: str, case: Case, inputs: Sequence[Tensor]) -> Callable[[], Outputs]:
    work = WORKS[case.work]
    x = inputs[0]
    if name == "copy":
        return partial(torch.empty_like(x).copy_, x)
    if name == "add":
        skip = inputs[1 + work.operands.index("full")]
        return partial(torch.add, x, skip, out=torch.empty_like(x))
    chain = work.ours if name in ("ours", "compiled") else work.plain
    if name in NEED_INDUCTOR:
        chain = torch.compile(chain, fullgraph=True, dynamic=False)
    if work.mode == "out":
        chain = partial(chain, out=torch.empty_like(x))
    return bind(chain, work.mode, inputs)


def bind(chain: Chain, mode: str, inputs: Sequence[Tensor]) -> Callable[[], Outputs]:
    if mode in ("forward", "out"):
        return partial(chain, *inputs)
    leaves = [t.detach().requires_grad_() for t in inputs[:-1]]
    incoming = inputs[-1].detach().requires_grad_(mode == "penalty")

    def train() -> Outputs:
        y = chain(*leaves)
        return (y, *torch.autograd.grad(y, leaves, incoming))

    def penalty() -> Outputs:
        # A piecewise-linear chain passes the penalty on through the incoming gradient alone.
        (slope,) = torch.autograd.grad(chain(*leaves), leaves[0], incoming, create_graph=True)
        return (slope, *torch.autograd.grad(slope.square().sum(), incoming))

    return train if mode == "train" else penalty


def _check_all(calls: dict[str, Callable[[], Outputs]], expected: Outputs) -> dict[str, str]:
    errors = {}
    for name, call in calls.items():
        if name in ("copy", "add"):
            continue  # Yardsticks, which compute something else.
        try:
            check(call(), expected)
        except Exception as error:  # One broken contender should not cost the rest of the table.
            errors[name] = f"{type(error).__name__}: {error}"
    return errors


@torch.no_grad()
def check(actual: Outputs, expected: Outputs) -> None:
    """Compare with the float32 formula, on the device. Loose enough for eager's roundings."""
    for index, (got, want) in enumerate(zip(_as_tuple(actual), _as_tuple(expected), strict=True)):
        if got.shape != want.shape:
            raise AssertionError(f"output {index} has shape {got.shape}, not {want.shape}")
        is_sum = got.shape != _as_tuple(actual)[0].shape
        tolerance = max(8 * torch.finfo(got.dtype).eps, 1e-3 if is_sum else 1e-4)
        # Cancellation leaves an error that follows the tensor's scale, not the element's.
        scale = want.abs()
        scale += scale.mean()
        worst = (got - want).div_(scale).abs_().amax().item()
        if not worst <= tolerance:  # A NaN fails too.
            raise AssertionError(f"output {index} is off by {worst:.2g}, above {tolerance:.2g}")


def _as_tuple(outputs: Outputs) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
