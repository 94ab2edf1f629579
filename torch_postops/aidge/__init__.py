"""Eclipse Aidge's `LeakyReLU` and `ReLU`, in the spelling of its Python package."""

from torch_postops._public_names import publish as _publish

# The classes that are imported with `as` are here because a pickled node names them.
from torch_postops.aidge._attributes import Attributes as Attributes
from torch_postops.aidge._attributes import LeakyReLUAttr
from torch_postops.aidge._attributes import LeakyReLUAttributes as LeakyReLUAttributes
from torch_postops.aidge._node import LeakyReLU, Node, ReLU
from torch_postops.aidge._operators import (
    LeakyReLU_Op,
    LeakyReLUOp,
    ReLUOp,
    get_keys_LeakyReLUOp,
    get_keys_ReLUOp,
    register_LeakyReLUOp,
    register_ReLUOp,
)
from torch_postops.aidge._registry import BuiltIn as BuiltIn
from torch_postops.aidge._registry import OperatorImpl

__all__ = [
    "LeakyReLU",
    "LeakyReLUAttr",
    "LeakyReLUOp",
    "LeakyReLU_Op",
    "Node",
    "OperatorImpl",
    "ReLU",
    "ReLUOp",
    "get_keys_LeakyReLUOp",
    "get_keys_ReLUOp",
    "register_LeakyReLUOp",
    "register_ReLUOp",
]

_publish(globals())
