"""Finds the non-reentrant checkpoint around the running code, from its saved-tensor hook."""

import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame
from torch.utils import checkpoint


class CheckpointRun(NamedTuple):
    notes: set[object]  # They are shared by all runs of one checkpoint.
    saved_count: int  # so far in this run
    is_first: bool


def _code_of_pack_hook(hooks: Any, *variables: str) -> CodeType:
    constants = hooks.__init__.__code__.co_consts
    for code in (constant for constant in constants if isinstance(constant, CodeType)):
        if code.co_name == "pack_hook" and set(variables) <= set(code.co_freevars):
            return code
    raise ImportError(f"torch_postops: this PyTorch's {hooks.__name__} is not as expected")


_FIRST_RUN = _code_of_pack_hook(checkpoint._checkpoint_hook, "frame")
_LATER_RUN = _code_of_pack_hook(checkpoint._recomputation_hook, "target_frame_ref", "gid")
_innermost_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_COMPILED_CODE_IDS = convert_frame.output_codes.seen_ids
_CHECKPOINT_GLOBALS = vars(checkpoint)


def current() -> CheckpointRun | None:
    if (hooks := _innermost_hooks(True)) is None:
        return None
    pack: Any = getattr(hooks[0], "__wrapped__", hooks[0])  # Dynamo may be disabled for it.
    code: Any = getattr(pack, "__code__", None)
    if code is not _FIRST_RUN and code is not _LATER_RUN:
        return None
    cells = dict(zip(code.co_freevars, pack.__closure__, strict=True))
    if code is _FIRST_RUN:
        frame = cells["frame"].cell_contents
        count = len(frame.weak_holders)
    else:
        frame = cells["target_frame_ref"].cell_contents()
        count = frame.recomp_counter[cells["gid"].cell_contents]
    return CheckpointRun(vars(frame).setdefault("postops_notes", set()), count, code is _FIRST_RUN)


def count_compiled_callers() -> int:
    """The functions between the checkpoint and here that Dynamo has compiled, even in part."""
    frame: FrameType | None = sys._getframe(1)
    count = 0
    while frame is not None and frame.f_globals is not _CHECKPOINT_GLOBALS:
        count += id(frame.f_code) in _COMPILED_CODE_IDS
        frame = frame.f_back
    return count
