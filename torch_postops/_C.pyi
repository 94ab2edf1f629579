from types import NotImplementedType

from torch import Tensor

# Step codes, by the traits in csrc/engine/formulas.h.
BINARY: frozenset[int]
FROM_OUTPUT: frozenset[int]
GRAD_READS_VALUE: frozenset[int]
OPERAND_GRAD_READS_VALUE: frozenset[int]

MAX_ENTRIES: int
MAX_STEPS: int
MAX_PASS_STEPS: int
MAX_PASS_OPERANDS: int

def step_codes() -> dict[str, int]: ...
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
