from types import NotImplementedType
from typing import Any

from torch import Tensor

# The bits of a step's flags, in the encoding.
TENSOR_OPERAND: int
HAS_DIM: int
SATURATE: int
FIRST_IS_INTEGER: int
SECOND_IS_INTEGER: int
FROM_FLOAT16: int
FROM_BFLOAT16: int
ROUNDS_NUMBERS: int

MAX_ENTRIES: int
MAX_STEPS: int
MAX_PASS_STEPS: int
MAX_PASS_OPERANDS: int

def step_table() -> list[tuple[int, str, str, bool, str]]: ...
def cpu_thresholds() -> dict[str, int]: ...
def instruction_set() -> str: ...
def has_cuda_kernels() -> bool: ...
def set_step_type(step_type: type, /) -> None: ...

# The direct entries decline, with NotImplemented, whatever needs the general path.
def relu(input: object, inplace: object, out: object, /) -> Tensor | NotImplementedType: ...
def leaky_relu(
    input: object, negative_slope: object, inplace: object, out: object, /
) -> Tensor | NotImplementedType: ...
def fused_postops(
    input: object, post_ops: object, inplace: object, out: object, /
) -> Tensor | NotImplementedType: ...
def run_head(
    kind: object, post_ops: object, /, *arguments: object
) -> Tensor | NotImplementedType: ...

# The kinds of head.
NORM: object
PRODUCT: object

# csrc/ops/python_calls.cpp explains these.
def prepare_call(**members: object) -> object: ...
def run_call(*arguments: object) -> Any: ...
def run_here(*arguments: object) -> Any: ...
def last_refusal(call: object, /) -> str | None: ...
def set_functions_replaced(call: object, are_replaced: bool, /) -> None: ...
def call_saving(*args: object, **kwargs: object) -> Any: ...
def cast_with_recipe(tensor: Tensor, dtype: object, recipe: object, /) -> tuple[Tensor, object]: ...

# csrc/call/loss_call.h explains these. They give None where they decline.
def loss_of_logits(
    members: dict[str, Any], logits: object, class_dim: int, is_new: bool, /
) -> Tensor | None: ...
def loss_of_product(
    members: dict[str, Any], input: object, weight: object, bias: object, own_products: bool, /
) -> Tensor | None: ...
def loss_pays(rows: int, classes: int, device: object, /) -> bool: ...

class Switches:
    losses_must_pay: bool
    norms_must_pay: bool
    products_must_pay: bool
    least_recipe_bytes: int

switches: Switches

def check_chain(
    input: Tensor, codes: list[int], numbers: list[float], operands: list[Tensor], /
) -> None: ...
