"""A comparison of functions on the same tensors, with nothing between the clock and the call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness.contest import COPY, Comparison, Lineup, Step
from benchmarks.harness.results import EAGER, OURS
from benchmarks.harness.subject import Settings

Function = Callable[..., Tensor]
Peer = Callable[..., Callable[[], Tensor]]  # It takes the tensors, and gives the call to time.


@dataclass(frozen=True, kw_only=True)
class Functions(Comparison):
    # This takes the factor to shrink by. Backward runs if any of its tensors requires a gradient.
    make: Callable[[int], list[Tensor]]
    eager: Function
    ours: Function
    peers: Mapping[str, Peer] = field(default_factory=dict)
    # This takes the tensors, a contender's results and eager's, and replaces the usual check.
    check: Callable[[list[Tensor], list[Tensor], list[Tensor]], None] | None = None

    def lineup(self, settings: Settings) -> Lineup:
        tensors = self.make(settings.shrink)

        def step_of(name: str, peer: Peer) -> Step:
            return Step(peer(*tensors), [] if name == COPY else _leaves(tensors))

        def in_float32() -> Step:
            wide = [t.float() if t.is_floating_point() else t for t in tensors]
            return Step(partial(self.eager, *wide), _leaves(wide))

        peers = {EAGER: _directly(self.eager), OURS: _directly(self.ours), **self.peers}
        contenders = {name: partial(step_of, name, peer) for name, peer in peers.items()}
        is_16_bit = any(t.dtype in (torch.bfloat16, torch.float16) for t in tensors)
        check = self.check and partial(self.check, tensors)
        return Lineup(contenders, in_float32 if is_16_bit else None, check=check)


def _directly(function: Function) -> Peer:
    return lambda *tensors: partial(function, *tensors)


def by_inductor(function: Function) -> Peer:
    return _directly(torch.compile(function, fullgraph=True, dynamic=False))


def _leaves(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]


def noise(
    shape: Sequence[int], dtype: torch.dtype = torch.float32, channels_last: bool = False
) -> Tensor:
    # It is drawn flat, because the CPU generator is several times slower on channels-last tensors.
    layout = torch.channels_last if channels_last else torch.contiguous_format
    strides = torch.empty(shape, device="meta", memory_format=layout).stride()
    return torch.randn(torch.Size(shape).numel(), dtype=dtype).as_strided(shape, strides).detach()


def trained(tensors: Sequence[Tensor], trains: bool = True) -> list[Tensor]:
    return [tensor.requires_grad_(trains) for tensor in tensors]
