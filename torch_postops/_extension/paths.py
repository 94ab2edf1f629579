"""Where a C++ program finds the library."""

import sysconfig
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def get_include() -> str:
    """The folder that has the C++ header `torch_postops/postops.h`."""
    return str(_PACKAGE / "include")


def get_library() -> str:
    """The path of the shared library for libtorch programs. It does not link Python."""
    return str(_PACKAGE / f"libtorch_postops{sysconfig.get_config_var('EXT_SUFFIX')}")
