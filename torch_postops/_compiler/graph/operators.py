"""What the backend knows of each of PyTorch's operators, by the name that `Call` gives it.

An operator that is not listed gets the defaults, which assume the worst.
"""

import enum
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from torch_postops._compiler.graph.calls import Call
from torch_postops._extension.step_table import ROWS


class Result(enum.Enum):
    UNKNOWN = enum.auto()  # It may be a view of any argument.
    NEW = enum.auto()  # new memory
    UNSAVED = enum.auto()  # new memory, which the operator's backward does not read
    WHOLE_INPUT = enum.auto()  # the first argument, a view of all of it, or a copy


class Keeps(enum.Enum):
    """What its backward holds, in outline. memory/probe.py finds out for a given call."""

    UNKNOWN = enum.auto()
    NOTHING = enum.auto()
    INPUT = enum.auto()  # an argument, or a copy of it
    INPUT_FOR_WEIGHT = enum.auto()  # the first argument, whose values only a trained weight needs
    FACTORS = enum.auto()  # each of two arguments, for the other's gradient
    SHAPE = enum.auto()  # the first argument, whose values it never reads


class LastBits(enum.Enum):
    """How the last bits of its input and of its result matter."""

    PASSED_ON = enum.auto()  # They reach its result, and our step may have other ones.
    EXACT = enum.auto()  # Our step has eager's very bits.
    MIXED = enum.auto()  # Its result is a sum of many rounded terms, so nobody counts on them.
    DECISIVE = enum.auto()  # It makes whole numbers of its input.
    IGNORED = enum.auto()  # No last bit can change its result.


class Rows(enum.Enum):
    """What a view or a copy may do with the rows of its input."""

    SAME = enum.auto()  # It keeps their shape.
    RESHAPED = enum.auto()
    PERMUTED = enum.auto()  # It moves the classes among them, and keeps their order.
    SELECTED = enum.auto()  # It drops some, or changes their order.


@dataclass(frozen=True)
class Bias:
    """A product's third argument."""

    dim: int  # of the result, which it lies along
    is_fused_on_gpu: bool  # PyTorch's product adds it there or on the CPU, and never on both.


@dataclass(frozen=True)
class Operator:
    result: Result = Result.UNKNOWN
    keeps: Keeps = Keeps.UNKNOWN
    last_bits: LastBits = LastBits.PASSED_ON
    may_draw: Callable[[Call], bool] = lambda call: True  # random numbers
    # Whether a call updates an argument, although it is not spelled as an in-place one.
    writes: Callable[[Call], bool] = lambda call: False
    # Whether a call makes new memory, although `result` is unknown since others do not.
    allocates: Callable[[Call], bool] = lambda call: False
    reads_values: bool = True  # and not only the shape
    is_elementwise: bool = False
    is_product: bool = False
    is_norm: bool = False
    autocasts_down: bool = False  # Autocast runs it in 16 bits.
    autocasts_up: bool = False  # On a GPU, autocast runs it in float32.
    copies_strided_input: bool = False  # It saves a contiguous copy of an input that is not.
    lends_dtype: bool = False  # It reads no value of its input, but its result has that dtype.
    keeps_channels_last: bool = False  # On the CPU it does, although its fake result may not.
    follows_weight_layout: bool = False  # A channels-last weight makes its result channels-last.
    # For a pure operator that a recipe may run: its time for a byte moved, over a copy's.
    slowness: float = 0
    is_cast: bool = False
    quantizes: bool = False
    bias: Bias | None = None
    rows: Rows | None = None

    @property
    def keeps_an_input(self) -> bool:
        return self.keeps in (Keeps.INPUT, Keeps.INPUT_FOR_WEIGHT)


def _convolution(rank: int) -> Operator:
    bias = Bias(-1 - rank, is_fused_on_gpu=False)
    return replace(_PRODUCT, keeps=Keeps.INPUT_FOR_WEIGHT, bias=bias)


def _dropout_draws(call: Call) -> bool:
    return not (call.argument(1, "p") == 0 or call.argument(2, "training") is False)


def _has_two_operands(einsum: Call) -> bool:
    return len(einsum.args) == 3 and isinstance(einsum.args[0], str)


_PURE = Operator(may_draw=lambda call: False)
_NEW = replace(_PURE, result=Result.NEW)
_UNSAVED = replace(_PURE, result=Result.UNSAVED)
_MOVE = replace(_UNSAVED, keeps=Keeps.NOTHING, slowness=1)
_ELEMENTWISE = replace(_NEW, is_elementwise=True, slowness=1)
_EXACT = replace(_ELEMENTWISE, last_bits=LastBits.EXACT)
_ARITHMETIC = replace(_EXACT, result=Result.UNSAVED)
_VIEW = replace(_MOVE, result=Result.WHOLE_INPUT)
_PRODUCT = replace(
    _UNSAVED, keeps=Keeps.INPUT, last_bits=LastBits.MIXED, is_product=True, autocasts_down=True
)
_NORM = replace(_UNSAVED, keeps=Keeps.INPUT, last_bits=LastBits.MIXED, is_norm=True, slowness=1.5)
_POOL = replace(_UNSAVED, keeps=Keeps.SHAPE, slowness=2)
_SHAPE = replace(_PURE, keeps=Keeps.NOTHING, last_bits=LastBits.IGNORED, reads_values=False)

# A later row overrules an earlier one.
_ROWS: list[tuple[str, Operator]] = [
    # Elementwise functions. The first row has every one for which there is a step of the same name.
    (" ".join(row.function for row in ROWS.values() if row.backend != "custom"), _ELEMENTWISE),
    ("pow neg rsub div minimum maximum erf", _ELEMENTWISE),
    ("prelu", replace(_ELEMENTWISE, slowness=0)),  # Autocast may narrow its result.
    ("relu relu6 leaky_relu hardtanh clamp clamp_min clamp_max", _EXACT),
    ("mul", replace(_ARITHMETIC, keeps=Keeps.FACTORS)),
    ("add sub", replace(_ARITHMETIC, keeps=Keeps.NOTHING)),
    ("masked_fill", replace(_ELEMENTWISE, result=Result.UNSAVED)),
    ("dropout", Operator(Result.WHOLE_INPUT, may_draw=_dropout_draws, is_elementwise=True)),
    ("to float half bfloat16 type_as", replace(_EXACT, result=Result.WHOLE_INPUT, is_cast=True)),
    (
        "fake_quantize_per_tensor_affine fake_quantize_per_channel_affine",
        replace(_ELEMENTWISE, last_bits=LastBits.DECISIVE, quantizes=True),
    ),
    (
        "floor ceil round trunc fix frac sign sgn heaviside floordiv floor_divide mod fmod "
        "remainder histc histogram threshold hardshrink",
        Operator(last_bits=LastBits.DECISIVE),
    ),
    ("isnan isinf isfinite isposinf isneginf", Operator(last_bits=LastBits.IGNORED)),
    # Products. oneDNN adds a convolution's bias as it goes, and so does cuBLASLt for a matrix's.
    ("mm bmm addmm baddbmm", _PRODUCT),
    ("matmul", replace(_PRODUCT, copies_strided_input=True)),
    ("linear", replace(_PRODUCT, copies_strided_input=True, bias=Bias(-1, is_fused_on_gpu=True))),
    ("conv1d conv_transpose1d", _convolution(1)),
    ("conv_transpose2d", _convolution(2)),
    ("conv_transpose3d", _convolution(3)),
    ("conv2d", replace(_convolution(2), follows_weight_layout=True)),
    ("conv3d", replace(_convolution(3), follows_weight_layout=True)),
    ("einsum", Operator(last_bits=LastBits.MIXED, is_product=True, allocates=_has_two_operands)),
    (
        "scaled_dot_product_attention",
        Operator(keeps=Keeps.INPUT, last_bits=LastBits.MIXED, is_product=True, autocasts_down=True),
    ),
    # Normalisations and other reductions.
    ("layer_norm rms_norm", replace(_NORM, autocasts_up=True)),
    ("group_norm", replace(_NORM, autocasts_up=True, keeps_channels_last=True)),
    (
        "batch_norm",
        replace(_NORM, slowness=0, writes=lambda c: c.argument(5, "training", False) is not False),
    ),
    ("instance_norm", Operator(last_bits=LastBits.MIXED, writes=lambda call: True)),
    (
        "max_pool1d max_pool3d avg_pool1d adaptive_avg_pool1d",
        replace(_PURE, keeps=Keeps.INPUT, slowness=2),
    ),
    ("max_pool2d avg_pool2d avg_pool3d", _POOL),
    ("adaptive_avg_pool2d adaptive_avg_pool3d", replace(_POOL, result=Result.UNKNOWN)),
    ("cross_entropy nll_loss", replace(_NEW, last_bits=LastBits.MIXED)),
    ("gather take_along_dim argmax eq ne lt le gt ge invert", _UNSAVED),
    ("mean sum", Operator(keeps=Keeps.NOTHING)),
    # Moving elements, and shapes.
    ("contiguous", replace(_VIEW, rows=Rows.SAME)),
    ("clone", replace(_MOVE, rows=Rows.SAME)),
    ("view reshape flatten", replace(_VIEW, rows=Rows.RESHAPED)),
    ("unsqueeze squeeze unflatten", replace(_PURE, rows=Rows.RESHAPED)),
    ("permute transpose", replace(_VIEW, rows=Rows.PERMUTED)),
    ("movedim swapaxes", Operator(rows=Rows.PERMUTED)),
    ("getitem", replace(_PURE, rows=Rows.SELECTED)),
    ("cat concat concatenate stack repeat tile roll flip", _MOVE),
    ("pixel_shuffle pixel_unshuffle channel_shuffle", replace(_MOVE, result=Result.UNKNOWN)),
    ("pad repeat_interleave unfold where glu", replace(_PURE, slowness=1)),
    ("interpolate upsample", replace(_PURE, slowness=2)),
    ("embedding", Operator(writes=lambda call: call.argument(3, "max_norm") is not None)),
    ("empty zeros ones full", _UNSAVED),
    ("new_zeros new_ones new_full", replace(_UNSAVED, last_bits=LastBits.IGNORED)),
    ("new_empty", replace(_SHAPE, result=Result.UNSAVED, lends_dtype=True)),
    ("size numel", _SHAPE),
]
_OPERATORS = {name: operator for names, operator in _ROWS for name in names.split()}

# Rows for the names that are not listed, such as `native_batch_norm`. The first match counts.
_FAMILIES = [
    ("fake_quant", Operator(last_bits=LastBits.DECISIVE, writes=lambda call: True)),
    ("batch_norm|instance_norm|embedding", Operator(writes=lambda call: True)),
    ("^new|_like$", Operator(last_bits=LastBits.IGNORED)),
]
_UNKNOWN = Operator()


@functools.cache
def operator_named(name: str) -> Operator:
    relatives = (operator for pattern, operator in _FAMILIES if re.search(pattern, name))
    return _OPERATORS.get(name) or next(relatives, _UNKNOWN)


def operator_of(call: Call | None) -> Operator:
    return _UNKNOWN if call is None else operator_named(call.name)


@functools.cache
def changes_metadata(name: str) -> bool:
    """Whether its in-place form changes a tensor's shape, strides or autograd state."""
    if name in ("requires_grad", "detach", "set"):
        return True
    packet = getattr(torch.ops.aten, f"{name}_", None)
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()
    )
