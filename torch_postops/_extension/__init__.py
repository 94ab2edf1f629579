"""Loads the compiled library, which registers `torch.ops.torch_postops`."""

from torch_postops._compat.pytorch import add_to_cache_keys
from torch_postops._extension.build_record import HOW_TO_BUILD, check_running_torch, read_record

__all__ = ["BUILD", "_C"]

BUILD = read_record()
check_running_torch(BUILD)

try:
    import torch_postops._C as _C
except ImportError as error:
    raise ImportError(
        f"torch_postops could not load its compiled library: {error}\n{HOW_TO_BUILD}"
    ) from error

# torch.compile's disk cache knows a composite op by name only, and would go on serving the
# decomposition of an earlier build.
add_to_cache_keys(f"+torch_postops-{BUILD.digest}")
