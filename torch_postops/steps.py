"""The steps of a chain. In each formula, `v` is the running value.

An operand (`other`, `weight`) is a number, or a tensor that broadcasts to the input. `dim=k` lays
a 1-D operand along dimension `k`, `reverse=True` swaps `v` and the operand, and `saturate=True`
makes integers clamp where they would wrap.

Steps are cheap enough to make in every `forward`. Their arguments are checked when the chain runs,
where the input and the step's position are known.
"""

import functools
import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, final

import torch
from torch import Tensor
from torch.fx import Proxy

from torch_postops._extension import _C
from torch_postops._extension.step_table import CODES as _CODES
from torch_postops._extension.step_table import ROWS as _ROWS

__all__ = [
    "INPUT",
    "Step",
    "abs",
    "add",
    "clamp",
    "dequantize",
    "div",
    "dropout",
    "elu",
    "exp",
    "fake_quantize",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log",
    "masked_fill",
    "maximum",
    "minimum",
    "mish",
    "mul",
    "prelu",
    "quantize",
    "relu",
    "relu6",
    "round",
    "sigmoid",
    "silu",
    "softplus",
    "sqrt",
    "square",
    "sub",
    "swish",
    "tanh",
    "to",
]


@final
class _Input:
    __slots__ = ()

    def __repr__(self) -> str:
        return "INPUT"

    def __reduce__(self) -> str:
        # Pickled and copied by name, so that it stays the only one.
        return "INPUT"


INPUT = _Input()
"""An operand that `nn.FusedPostOps` takes from the further arguments of `forward`, in order."""

_Operand = Tensor | float | _Input


@final
class Step:
    """One immutable step of a chain, made by a function of this module.

    It holds its tensor, not a copy, and reads it each time it runs.
    """

    __slots__ = ("_code", "_dim", "_first", "_saturate", "_second")

    def __init__(
        self,
        code: int,
        first: _Operand = 0,
        second: Any = 0,
        dim: int | None = None,
        saturate: bool = False,
        /,
    ) -> None:
        self._code = code
        self._first = first  # the operand, or the first parameter
        self._second = second  # `alpha`, the second parameter, or all that follow a scale
        self._dim = dim
        self._saturate = saturate

    def _with_first(self, first: Any) -> "Step":
        return Step(self._code, first, self._second, self._dim, self._saturate)

    def __repr__(self) -> str:
        function, args, kwargs = _call_that_made(self)
        shown = [_show(value) for value in args]
        shown += [f"{name}={_show(value)}" for name, value in kwargs.items()]
        return f"{function.__name__}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Callable[..., "Step"], tuple[object, ...]]:
        # A pickle holds only the public call, so it outlives any change to the fields.
        function, args, kwargs = _call_that_made(self)
        return functools.partial(function, **kwargs) if kwargs else function, args


_C.set_step_type(Step)

# Making a step takes a tenth of a small call, so those without arguments are made once.
_BARE = {name: Step(code) for name, code in _CODES.items()}


def relu() -> Step:
    """`max(v, 0)`."""
    return _BARE["relu"]


def relu6() -> Step:
    """`min(max(v, 0), 6)`."""
    return Step(_CODES["relu6"], 0, 6)


def leaky_relu(negative_slope: float = 0.01) -> Step:
    """`v if v > 0 else negative_slope * v`."""
    return Step(_CODES["leaky_relu"], negative_slope)


def elu(alpha: float = 1.0) -> Step:
    """`v if v > 0 else alpha * (exp(v) - 1)`."""
    return Step(_CODES["elu"], alpha)


def hardtanh(min_val: float = -1.0, max_val: float = 1.0) -> Step:
    """`min(max(v, min_val), max_val)`."""
    return Step(_CODES["hardtanh"], min_val, max_val)


def hardswish() -> Step:
    """`v * relu6(v + 3) / 6`."""
    return _BARE["hardswish"]


def hardsigmoid() -> Step:
    """`relu6(v + 3) / 6`."""
    return _BARE["hardsigmoid"]


def gelu(approximate: Literal["none", "tanh"] = "none") -> Step:
    """`v * (1 + erf(v / sqrt(2))) / 2`, or its tanh approximation."""
    if approximate == "none":
        return _BARE["gelu"]
    if approximate == "tanh":
        return _BARE["gelu_tanh"]
    raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")


def silu() -> Step:
    """`v * sigmoid(v)`."""
    return _BARE["silu"]


def mish() -> Step:
    """`v * tanh(softplus(v))`."""
    return _BARE["mish"]


def softplus(beta: float = 1.0, threshold: float = 20.0) -> Step:
    """`v if beta * v > threshold else log(1 + exp(beta * v)) / beta`."""
    return Step(_CODES["softplus"], beta, threshold)


def sigmoid() -> Step:
    """`1 / (1 + exp(-v))`."""
    return _BARE["sigmoid"]


def tanh() -> Step:
    """The hyperbolic tangent of `v`."""
    return _BARE["tanh"]


def abs() -> Step:
    """The absolute value of `v`."""
    return _BARE["abs"]


def square() -> Step:
    """`v * v`."""
    return _BARE["square"]


def sqrt() -> Step:
    """The square root of `v`."""
    return _BARE["sqrt"]


def exp() -> Step:
    """`e ** v`."""
    return _BARE["exp"]


def log() -> Step:
    """The natural logarithm of `v`."""
    return _BARE["log"]


def round() -> Step:
    """The nearest whole number, with ties to the even one. Its gradient is 0."""
    return _BARE["round"]


def clamp(min: float | None = None, max: float | None = None) -> Step:
    """As `torch.clamp`, with numbers for bounds. The gradient on a bound is 0."""
    if min is None:
        if max is None:
            raise ValueError("clamp: at least one of min and max must be given, got neither")
        return Step(_CODES["clamp_max"], max)
    if max is None:
        return Step(_CODES["clamp_min"], min)
    return Step(_CODES["clamp"], min, max)


def swish(beta: float = 1.0) -> Step:
    """`v * sigmoid(beta * v)`."""
    return Step(_CODES["swish"], beta)


def add(
    other: _Operand, *, alpha: float = 1, dim: int | None = None, saturate: bool = False
) -> Step:
    """`v + alpha * other`."""
    return Step(_CODES["add"], other, alpha, dim, saturate)


def sub(
    other: _Operand, *, dim: int | None = None, reverse: bool = False, saturate: bool = False
) -> Step:
    """`v - other`."""
    return Step(_CODES["sub_reverse" if reverse else "sub"], other, 0, dim, saturate)


def mul(other: _Operand, *, dim: int | None = None, saturate: bool = False) -> Step:
    """`v * other`."""
    return Step(_CODES["mul"], other, 0, dim, saturate)


def div(other: _Operand, *, dim: int | None = None, reverse: bool = False) -> Step:
    """`v / other`."""
    return Step(_CODES["div_reverse" if reverse else "div"], other, 0, dim)


def minimum(other: _Operand, *, dim: int | None = None) -> Step:
    """The smaller of `v` and `other`, or NaN if either is."""
    return Step(_CODES["minimum"], other, 0, dim)


def maximum(other: _Operand, *, dim: int | None = None) -> Step:
    """The larger of `v` and `other`, or NaN if either is."""
    return Step(_CODES["maximum"], other, 0, dim)


def prelu(weight: _Operand, *, dim: int | None = 1, reverse: bool = False) -> Step:
    """`v if v > 0 else weight * v`. Pass `dim=None` for a weight of rank 2 or more."""
    return Step(_CODES["prelu_reverse" if reverse else "prelu"], weight, 0, dim)


def masked_fill(mask: Tensor | _Input, value: float) -> Step:
    """`value` where the boolean `mask` is true, and `v` elsewhere."""
    return Step(_CODES["masked_fill"], mask, value)


def dropout(p: float = 0.5, training: bool = True) -> Step:
    """As `torch.nn.functional.dropout`, with a new mask each time the chain runs.

    The seed comes from the device's default generator, but the masks are not PyTorch's.
    """
    if isinstance(p, Tensor) or not hasattr(p, "__float__"):
        raise TypeError(f"dropout: p must be a real number, got {type(p).__name__}")
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be from 0 to 1, got {p}")
    if not isinstance(training, bool):
        raise TypeError(f"dropout: training must be a bool, got {type(training).__name__}")
    return Step(_CODES["dropout"], float(p), training)


def to(dtype: torch.dtype) -> Step:
    """Gives the result this floating dtype, by one rounding. It must be the last step."""
    if not isinstance(dtype, torch.dtype) or dtype not in _CASTS:
        raise TypeError(f"to: dtype must be float64, float32, float16 or bfloat16, got {dtype!r}")
    return _BARE[_CASTS[dtype]]


def dequantize(scale: _Operand, zero_point: Tensor | int = 0, *, dim: int | None = None) -> Step:
    """The float32 `(v - zero_point) * scale` of an int8, uint8, int16 or int32 input.

    It must be the first step.
    """
    _check_levels("dequantize", scale, zero_point, -(2**31), 2**31 - 1)
    return Step(_CODES["dequantize"], scale, (zero_point,), dim)


def quantize(
    scale: _Operand,
    zero_point: Tensor | int = 0,
    dtype: torch.dtype = torch.int8,
    *,
    dim: int | None = None,
) -> Step:
    """`round(v * (1 / scale)) + zero_point`, clamped to int8, uint8 or int16.

    NaN gives the zero point. It must be the last step, and the result has no gradient.
    """
    if not isinstance(dtype, torch.dtype) or dtype not in _QUANTIZED:
        raise TypeError(f"quantize: dtype must be int8, uint8 or int16, got {dtype!r}")
    _check_levels("quantize", scale, zero_point, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return Step(_CODES[_QUANTIZED[dtype]], scale, (zero_point,), dim)


def fake_quantize(
    scale: _Operand,
    zero_point: Tensor | int,
    quant_min: int,
    quant_max: int,
    *,
    dim: int | None = None,
) -> Step:
    """As `torch.fake_quantize_per_tensor_affine`, or with `dim` as `per_channel_affine`."""
    _check_whole("fake_quantize", "quant_min", quant_min, -(2**63), 2**63 - 1)
    _check_whole("fake_quantize", "quant_max", quant_max, quant_min, 2**63 - 1)
    _check_levels("fake_quantize", scale, zero_point, quant_min, quant_max)
    return Step(_CODES["shift_levels"], scale, (zero_point, quant_min, quant_max), dim)


def _check_levels(function: str, scale: Any, zero_point: Any, low: int, high: int) -> None:
    _check_scale(function, scale)
    if not isinstance(zero_point, (Tensor, Proxy)):
        _check_whole(function, "zero_point", zero_point, low, high)
    elif isinstance(zero_point, Tensor) and zero_point.dtype not in _INTEGERS:
        raise TypeError(f"{function}: zero_point must hold integers, got {zero_point.dtype}")


def _check_scale(function: str, scale: Any) -> None:
    if isinstance(scale, Tensor):
        if not scale.is_floating_point():
            raise TypeError(f"{function}: scale must be floating, got {scale.dtype}")
    elif isinstance(scale, (float, int, Real)):
        # It and its reciprocal are taken in float32.
        if not 2.0**-126 <= scale <= 2.0**126:  # type: ignore[operator]
            raise ValueError(
                f"{function}: scale must be positive, from 2**-126 to 2**126, got {scale}"
            )
    elif not isinstance(scale, (_Input, Proxy)):
        raise TypeError(
            f"{function}: scale must be a tensor or a real number, got {type(scale).__name__}"
        )


def _check_whole(function: str, name: str, number: Any, low: int, high: int) -> None:
    if not isinstance(number, (int, float, Real)):
        raise TypeError(f"{function}: {name} must be a whole number, got {type(number).__name__}")
    if not low <= number <= high or number % 1 != 0:  # type: ignore[operator]
        raise ValueError(f"{function}: {name} must be whole, from {low} to {high}, got {number}")


_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)
_QUANTIZED = {torch.int8: "to_int8", torch.uint8: "to_uint8", torch.int16: "to_int16"}
_CASTS = {
    torch.float64: "to_float64",
    torch.float32: "to_float32",
    torch.float16: "to_float16",
    torch.bfloat16: "to_bfloat16",
}

# Where one function makes several steps, the arguments that select each.
_SELECTORS: dict[str, dict[str, object]] = {
    "gelu": {"approximate": "none"},
    "gelu_tanh": {"approximate": "tanh"},
    "clamp_min": {"max": None},
    "clamp_max": {"min": None},
    "sub_reverse": {"reverse": True},
    "div_reverse": {"reverse": True},
    "prelu_reverse": {"reverse": True},
    **{name: {"dtype": dtype} for dtype, name in (_CASTS | _QUANTIZED).items()},
}


_QUANTIZERS = frozenset(
    _CODES[name] for name in ("dequantize", "shift_levels", *_QUANTIZED.values())
)


def _is_quantizer(step: object) -> bool:
    """Whether a function above made it, and it has yet to become the operator's steps."""
    return isinstance(step, Step) and isinstance(step._second, tuple) and step._code in _QUANTIZERS


def _arguments(step: Step) -> tuple[Callable[..., Step], dict[str, object]]:
    """The function that made `step`, and all of its arguments: `first` and `second` lead."""
    row = _ROWS[step._code]
    function = globals()[row.function]
    parameters = inspect.signature(function).parameters
    options: dict[str, object] = {"dim": step._dim, "reverse": False, "saturate": step._saturate}
    options |= _SELECTORS.get(row.name, {})
    leading = (key for key in parameters if key not in options)
    rest = step._second if _is_quantizer(step) else (step._second,)
    values = dict(zip(leading, (step._first, *rest), strict=False))
    return function, values | {key: options[key] for key in parameters if key in options}


def _call_that_made(step: Step) -> tuple[Callable[..., Step], tuple[Any, ...], dict[str, Any]]:
    """The call as one would write it: no defaults, and a sole positional argument unnamed."""
    function, arguments = _arguments(step)
    parameters = inspect.signature(function).parameters.values()
    kwargs = {
        p.name: arguments[p.name] for p in parameters if not _is_default(arguments[p.name], p)
    }
    positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
    if len(positional) == 1 and not isinstance(kwargs.get(positional[0], ""), str):
        return function, (kwargs.pop(positional[0]),), kwargs
    return function, (), kwargs


def _is_default(value: object, parameter: inspect.Parameter) -> bool:
    return type(value) is type(parameter.default) and value == parameter.default


def _show(value: object) -> str:
    if isinstance(value, Tensor):
        return f"<{str(value.dtype).removeprefix('torch.')} tensor {list(value.shape)}>"
    return repr(value)
