"""What PyTorch's profiler sees of a call. Unlike a dispatch mode, it does not change what runs."""

import contextlib

import torch

_OURS = "torch_postops::"
# Our own code calls these for its buffers, inside an operator or not.
_ALLOCATORS = ("aten::empty", "aten::new_empty", "aten::clone", "aten::contiguous")


class Profile:
    """Filled when its block ends."""

    def __init__(self):
        self.operators = []  # the names of those that no other operator called, in order
        self.allocations = []  # the size of each, and the name of the operator that made it

    @property
    def our_operators(self):
        return [name.removeprefix(_OURS) for name in self.operators if name.startswith(_OURS)]

    def count_our_buffers(self, least_bytes):
        """Leaves out what PyTorch's own operators allocate for their results."""
        return sum(
            size >= least_bytes and (not name.startswith("aten::") or name.startswith(_ALLOCATORS))
            for size, name in self.allocations
        )

    def _read(self, events):
        busy_until = 0
        for event in sorted(events, key=lambda event: (event.start_ns(), -event.duration_ns())):
            is_nested = event.start_ns() < busy_until
            if event.nbytes() > 0:
                self.allocations.append((event.nbytes(), self.operators[-1] if is_nested else ""))
            elif not is_nested and event.name().startswith(("aten::", _OURS)):
                self.operators.append(event.name())
                busy_until = event.end_ns()


@contextlib.contextmanager
def profiled(memory=False):
    """Ask for `memory` only to read it: a block that outlives it can falsify a later count."""
    profile = Profile()
    with torch.autograd.profiler.profile(profile_memory=memory) as profiler:
        yield profile
    profile._read(profiler.kineto_results.events())
