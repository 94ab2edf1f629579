"""Keeps what `tp.compile` compiles from counting against Dynamo's limits on recompilation.

Dynamo counts for each function, over all backends and all models of a class. So its check is
wrapped for good, and raises the limits of a function by as much as we have used.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch._dynamo import config, convert_frame

from torch_postops._compat import pytorch

_converter: Any = convert_frame
_exceeds_limit = _converter.exceeds_recompile_limit
# Our counts lie beside Dynamo's own, so that `torch.compiler.reset` clears both.
_COUNTS = _converter.FRAME_COMPILE_COUNTER
# With isolation, only the limit for all backends together is shared.
_SHARED_LIMITS = ["accumulated_recompile_limit"] + ["recompile_limit"] * (
    not pytorch.isolated_recompiles()
)


@contextlib.contextmanager
def not_counting(frame_state: Mapping[str, int]) -> Iterator[None]:
    """For one compilation, which no limit of Dynamo's stops."""
    try:
        with config.patch(recompile_limit=2**30, accumulated_recompile_limit=2**30):
            yield
    finally:
        if "_id" in frame_state:
            _COUNTS[__name__, frame_state["_id"]] += 1


def _exceeds_raised_limit(cache_size: Any, compile_id: Any, *args: Any, **kwargs: Any) -> Any:
    ours = _COUNTS[__name__, compile_id.frame_id]
    with config.patch({name: getattr(config, name) + ours for name in _SHARED_LIMITS if ours}):
        return _exceeds_limit(cache_size, compile_id, *args, **kwargs)


_converter.exceeds_recompile_limit = _exceeds_raised_limit
