"""What the backend knows of each of PyTorch's operators, by the name that `Call` gives it.

An operator that is not listed gets the defaults, which assume the worst.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch_postops._compiler.graph.calls import Call
from torch_postops._extension.step_table import ROWS


class Result(enum.Enum):
    UNKNOWN = enum.auto()  # It may be a view of any argument.
    NEW = enum.auto()  # new memory
    UNSAVED = enum.auto()  # new memory, which the operator's backward does not read
    WHOLE_INPUT = enum.auto()  # the first argument, a view of all of it, or a copy


class Keeps(enum.Enum):
    """What its backward holds, in outline. analysis/needs.py finds out for a given call."""

    UNKNOWN = enum.auto()
    NOTHING = enum.auto()
    INPUT = enum.auto()  # an argument, or a copy of it
    INPUT_FOR_WEIGHT = enum.auto()  # the first argument, whose values only a trained weight needs
    SHAPE = enum.auto()  # the first argument, whose values it never reads


class LastBits(enum.Enum):
    """How the last bits of its input and of its result matter."""

    PASSED_ON = enum.auto()  # They reach its result, and our step may have other ones.
    EXACT = enum.auto()  # Our step has eager's very bits.
    MIXED = enum.auto()  # Its result is a sum of many rounded terms, so nobody counts on them.
    DECISIVE = enum.auto()  # It makes whole numbers of its input.
    IGNORED = enum.auto()  # No last bit can change its result.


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
    may_draw: bool = True  # random numbers
    # Whether a call updates an argument, although it is not spelled as an in-place one.
    writes: Callable[[Call], bool] = lambda call: False
    reads_values: bool = True  # and not only the shape
    is_elementwise: bool = False
    is_product: bool = False
    lowers: bool = False  # Autocast runs it in 16 bits.
    widens: bool = False  # On a GPU, autocast runs it in float32.
    # For a pure operator that a recipe may run: its time for a byte moved, over a copy's.
    slowness: float = 0
    is_cast: bool = False
    quantizes: bool = False
    bias: Bias | None = None

    @property
    def keeps_an_input(self) -> bool:
        return self.keeps in (Keeps.INPUT, Keeps.INPUT_FOR_WEIGHT)


_PURE = Operator(may_draw=False)
_NEW = replace(_PURE, result=Result.NEW)
_UNSAVED = replace(_PURE, result=Result.UNSAVED)
_MOVE = replace(_UNSAVED, keeps=Keeps.NOTHING, slowness=1)
_ELEMENTWISE = replace(_NEW, is_elementwise=True, slowness=1)
_EXACT = replace(_ELEMENTWISE, last_bits=LastBits.EXACT)
_ARITHMETIC = replace(_EXACT, result=Result.UNSAVED)
_VIEW = replace(_MOVE, result=Result.WHOLE_INPUT)
_PRODUCT = replace(
    _UNSAVED, keeps=Keeps.INPUT, last_bits=LastBits.MIXED, is_product=True, lowers=True
)
_NORM = replace(_UNSAVED, keeps=Keeps.INPUT, last_bits=LastBits.MIXED, slowness=1.5)
_POOL = replace(_UNSAVED, keeps=Keeps.SHAPE, slowness=2)
_SHAPE = Operator(keeps=Keeps.NOTHING, last_bits=LastBits.IGNORED, reads_values=False)

# A later row overrules an earlier one.
_ROWS: list[tuple[str, Operator]] = [
    # Elementwise functions. The first row has every one for which there is a step of the same name.
    (" ".join(row.function for row in ROWS.values() if row.backend != "custom"), _ELEMENTWISE),
    ("pow neg rsub div minimum maximum erf", _ELEMENTWISE),
    ("prelu", replace(_ELEMENTWISE, slowness=0)),  # Autocast may narrow its result.
    ("relu relu6 leaky_relu hardtanh clamp clamp_min clamp_max", _EXACT),
    ("mul", _ARITHMETIC),
    ("add sub", replace(_ARITHMETIC, keeps=Keeps.NOTHING)),
    ("masked_fill", replace(_ELEMENTWISE, result=Result.UNSAVED)),
    ("dropout", Operator(Result.WHOLE_INPUT, is_elementwise=True)),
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
    ("mm bmm matmul addmm baddbmm", _PRODUCT),
    ("linear", replace(_PRODUCT, bias=Bias(-1, is_fused_on_gpu=True))),
    *(
        (
            f"conv{rank}d conv_transpose{rank}d",
            replace(_PRODUCT, keeps=Keeps.INPUT_FOR_WEIGHT, bias=Bias(-1 - rank, False)),
        )
        for rank in (1, 2, 3)
    ),
    ("einsum", Operator(last_bits=LastBits.MIXED, is_product=True)),
    (
        "scaled_dot_product_attention",
        Operator(keeps=Keeps.INPUT, last_bits=LastBits.MIXED, is_product=True, lowers=True),
    ),
    # Normalisations and other reductions.
    ("group_norm layer_norm rms_norm", replace(_NORM, widens=True)),
    (
        "batch_norm",
        replace(_NORM, slowness=0, writes=lambda c: c.argument(5, "training", False) is not False),
    ),
    ("instance_norm", Operator(last_bits=LastBits.MIXED, writes=lambda call: True)),
    (
        "max_pool1d max_pool3d avg_pool1d adaptive_avg_pool1d",
        Operator(keeps=Keeps.INPUT, may_draw=False, slowness=2),
    ),
    ("max_pool2d avg_pool2d avg_pool3d", _POOL),
    ("adaptive_avg_pool2d adaptive_avg_pool3d", replace(_POOL, result=Result.UNKNOWN)),
    ("cross_entropy nll_loss", replace(_NEW, last_bits=LastBits.MIXED)),
    ("mean sum", Operator(keeps=Keeps.NOTHING)),
    # Moving elements, and shapes.
    ("view reshape flatten contiguous permute transpose", _VIEW),
    ("getitem unsqueeze", _PURE),
    ("cat concat concatenate stack repeat tile roll flip clone", _MOVE),
    ("pixel_shuffle pixel_unshuffle channel_shuffle", replace(_MOVE, result=Result.UNKNOWN)),
    ("pad repeat_interleave unfold where glu", replace(_PURE, slowness=1)),
    ("interpolate upsample", replace(_PURE, slowness=2)),
    ("embedding", Operator(writes=lambda call: call.argument(3, "max_norm") is not None)),
    ("empty", _UNSAVED),
    ("new_empty", replace(_SHAPE, result=Result.UNSAVED, may_draw=False)),
    ("size", replace(_SHAPE, may_draw=False)),
    ("numel", _SHAPE),
]
_OPERATORS = {name: operator for names, operator in _ROWS for name in names.split()}

# The relatives of these functions, such as `native_batch_norm`, may update an argument too.
_WRITING_FAMILIES = ("batch_norm", "instance_norm", "embedding", "fake_quant")
_UNKNOWN, _UNKNOWN_WRITER = Operator(), Operator(writes=lambda call: True)


def operator_named(name: str) -> Operator:
    if name in _OPERATORS:
        return _OPERATORS[name]
    return _UNKNOWN_WRITER if any(part in name for part in _WRITING_FAMILIES) else _UNKNOWN


def operator_of(call: Call | None) -> Operator:
    return _UNKNOWN if call is None else operator_named(call.name)
