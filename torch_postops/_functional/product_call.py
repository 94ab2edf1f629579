"""A product's arguments, in the order in which csrc/ops/product/product_head.cpp reads them."""

from typing import Any, Final, NamedTuple


class Form:
    LINEAR: Final = 0
    CONV1D: Final = 1
    CONV2D: Final = 2
    ADDMM: Final = 3  # The weight has a column for each output.


class Product(NamedTuple):
    form: int
    input: Any
    weight: Any
    bias: Any = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
