from types import NotImplementedType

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
def norm(
    kind: int,
    input: object,
    size: int,
    eps: float,
    weight: object,
    bias: object,
    running_mean: object,
    running_var: object,
    momentum: object,
    post_ops: object,
    statistics: Tensor | None,
    must_pay: bool,
    /,
) -> tuple[Tensor, Tensor] | NotImplementedType: ...
def product(
    input: object,
    weight: object,
    bias: object,
    options: tuple[object, ...],
    post_ops: object,
    is_addmm: bool,
    falls_back: bool,
    must_pay: bool,
    /,
) -> Tensor | NotImplementedType: ...
def layouts_of(*values: object) -> bytes: ...
def kept_for_backward(
    input: Tensor, post_ops: object, has_head: bool, /
) -> tuple[int, int, int, bool]: ...
def check_chain(
    input: Tensor, codes: list[int], numbers: list[float], operands: list[Tensor], /
) -> None: ...
