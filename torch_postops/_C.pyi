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
MAX_INGREDIENTS: int

def step_table() -> list[tuple[int, str, str, bool, str]]: ...
def products_take(dtype: object, /) -> bool: ...
def tile_counts() -> tuple[int, int]: ...  # all, and those that were computed directly
def cpu_thresholds() -> dict[str, int]: ...
def instruction_set() -> str: ...
def has_cuda_kernels() -> bool: ...
def on_gpu(device: object, /) -> bool: ...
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

# csrc/python/calls.cpp explains these.
def prepare_call(**members: object) -> object: ...
def run_call(*arguments: object) -> Any: ...
def run_here(*arguments: object) -> Any: ...
def last_refusal(call: object, /) -> str | None: ...
def set_functions_replaced(call: object, are_replaced: bool, /) -> None: ...
def head_was_on_our_kernels(call: object, /) -> bool: ...

# csrc/python/recipes.cpp explains these.
def call_saving(*args: object, **kwargs: object) -> Any: ...
def call_with_recipe(*args: object, **kwargs: object) -> tuple[Any, object]: ...
def copy_with_recipe(*arguments: object) -> tuple[Tensor, object]: ...
def rotate(x: object, cos: object, sin: object, lowered: object, /) -> Tensor | None: ...
def fan_out(lowered: Tensor, readers: int, /) -> list[Tensor]: ...
def for_its_shape(tensor: Tensor, /) -> tuple[Tensor, object]: ...
def watch_saving(function: object, /) -> tuple[Any, list[Tensor], list[tuple[int, int]]]: ...
def plan_saves(
    codes: list[int], numbers: list[float], operand_count: int, wanted: int, large: int, /
) -> tuple[int, list[int]]: ...
def lean_max_pool2d(*arguments: object) -> Tensor: ...

# csrc/ops/attention/attention.h explains it. It gives None where it declines.
def attention(
    query: object,
    key: object,
    value: object,
    attn_mask: object,
    dropout_p: object,
    is_causal: object,
    scale: object,
    enable_gqa: object,
    post_ops: object,
    least_largest_score: float | None,
    exposed: int,
    /,
) -> Tensor | None: ...

# csrc/ops/loss/loss_call.h explains these. They give None where they decline.
def loss_of_logits(
    members: dict[str, Any],
    logits: object,
    class_dim: int,
    is_new: bool,
    is_private: bool,
    eager_keeps_them: bool,
    /,
) -> list[Tensor] | None: ...
def loss_of_product(
    members: dict[str, Any],
    input: object,
    weight: object,
    bias: object,
    own_products: bool,
    wants_no_logits: bool,
    /,
) -> list[Tensor] | None: ...
def aligned_linear(input: object, weight: object, bias: object, /) -> Tensor | None: ...
def loss_pays(
    rows: int, classes: int, dtype: object, device: object, has_statistics: bool, /
) -> bool: ...

row_statistics: dict[str, int]

class Switches:
    losses_must_pay: bool
    norms_must_pay: bool
    products_must_pay: bool
    least_recipe_bytes: int
    gpu_chunk_rows: int | None

switches: Switches

def check_chain(
    input: Tensor, codes: list[int], numbers: list[float], operands: list[Tensor], /
) -> None: ...
