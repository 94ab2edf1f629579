"""The bytes that each chain keeps for backward."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.inputs import LAYOUTS, M, make_inputs
from benchmarks.works import WORKS


@dataclass(frozen=True)
class Saved:
    work: str
    input_bytes: int
    ours: int
    eager: int


def measure_saved(name: str, device: str) -> Saved:
    """For 1M float32 elements, with every tensor needing a gradient."""
    work = WORKS[name]
    inputs = make_inputs(work, M, "float32", LAYOUTS[work.input][0], device)
    inputs = [t.requires_grad_() for t in inputs]
    ours, eager = (saved_bytes(partial(chain, *inputs)) for chain in (work.ours, work.plain))
    return Saved(name, inputs[0].nbytes, ours, eager)


def saved_bytes(call: Callable[[], object]) -> int:
    """The distinct storages that `call` saves."""
    # Holding each storage stops its address from being used again, and so counted only once.
    storages: dict[int, torch.UntypedStorage] = {}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        call()
    return sum(storage.nbytes() for storage in storages.values())
