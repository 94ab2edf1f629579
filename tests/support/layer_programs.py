"""Seeded random modules, with the sizes and dtypes that reach our products and recomputation.

A module takes two tensors of one shape, and every value in it has that shape. In a line, `{v}` is
mostly the latest value, `{o}` any value but often a recent one, `{n}` a number and `{c}` the number
of channels. Any other field becomes a new parameter or buffer: see `_Writer.new_tensor`.
"""

import math
import re
import string
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

HALVES = (torch.float16, torch.bfloat16)
# For each form, the shape of a batch of `b` with `c` channels. A sample has 64 places.
SHAPES = {
    "rows": lambda b, c: (b * 64, c),
    "tokens": lambda b, c: (b, 64, c),
    "signals": lambda b, c: (b, c, 64),
    "images": lambda b, c: (b, c, 8, 8),
}

_LINEAR = [
    *("F.linear({v}, {matrix})", "F.linear({v}, {matrix}, {vector})"),
    *("F.linear(F.linear({v}, {down}), {up})", "{v} @ {matrix}"),
    "F.linear({v}, F.layer_norm({matrix}, [{c}]) / 8)",
    "{v} + F.linear({v}, {matrix}) + F.linear(F.dropout({v}, 0.1), {matrix})",
    "F.silu(F.linear({v}, {matrix})) * F.linear({v}, {matrix}, {vector})",
]
PRODUCTS = {
    "rows": [*_LINEAR, *["torch.addmm({vector}, {v}, {matrix})"] * 3],
    "tokens": _LINEAR,
    "signals": [
        *("F.conv1d({v}, {pointwise})", "F.conv1d({v}, {pointwise}, {vector})"),
        "F.conv1d({v}, {depthwise}, {vector}, 1, 1, 1, {c})",
        "F.conv1d({v}, {depthwise}, padding=2, dilation=2, groups={c})",
    ],
    "images": [
        *("F.conv2d({v}, {pointwise})", "F.conv2d({v}, {pointwise}, {vector})"),
        "F.conv2d({v}, {depthwise}, {vector}, 1, 1, 1, {c})",
        "F.conv2d({v}, {depthwise}, padding=1, groups={c})",
        "F.interpolate(F.conv2d({v}, {depthwise}, None, 2, 1, 1, {c}), scale_factor=2)",
        "F.conv2d({v}, {dense}, {vector}, padding=1)",
        "F.avg_pool2d({v}, 3, 1, 1)",
    ],
}
# PyTorch's own cheap operators, which a recipe may run. Each line ends in a product that keeps one.
_MOVES = ["{v}.roll(1, -1)", "{v}.flip(-1)", "{v}.clone()", "torch.where({mask}, {v}, {o})"]
_ALONG_FEATURES = [
    "torch.cat([{v}[..., 4:], {o}[..., :4]], -1)",
    "F.pad({v}[..., 2:], (1, 1))",
    "torch.stack([{v}, {o}], -1).flatten(-2)[..., ::2]",
    "{v}[..., ::2].repeat_interleave(2, -1)",
    "{v}.transpose(0, -1).contiguous().transpose(0, -1)",
]
_IN_IMAGES = [
    "torch.cat([{v}[:, 4:], {o}[:, :4]], 1)",
    "F.interpolate(F.avg_pool2d({v}, 2), scale_factor=2, mode='bilinear')",
    "F.pad({v}[..., 2:], (1, 1, 0, 0), mode='reflect')",
    "F.adaptive_avg_pool2d({v}, 4).repeat(1, 1, 2, 2)",
    "F.pixel_shuffle(F.pixel_unshuffle({v}, 2).flip(1), 2)",
]
for _form, _moves in {"rows": _ALONG_FEATURES, "tokens": _ALONG_FEATURES}.items():
    PRODUCTS[_form] = PRODUCTS[_form] + [f"F.linear({m}, {{matrix}})" for m in _MOVES + _moves]
PRODUCTS["images"] += [f"F.conv2d({m}, {{pointwise}})" for m in _MOVES + _IN_IMAGES]
PRODUCTS["tokens"] += [
    "F.scaled_dot_product_attention({v}[:, None], {o}[:, None], {v}[:, None], None, 0.1)[:, 0]",
    "F.dropout(({v} @ {o}.mT / {c}).softmax(-1), 0.1) @ {v}",
]
_OVER_CHANNELS = [
    "F.batch_norm({v}, {mean}, {variance}, {vector}, {vector}, True)",
    "F.batch_norm({v}, {mean}, {variance}, {vector}, {vector})",
    "F.batch_norm({v}, None, None, training=True)",
]
_OVER_FEATURES = [
    *("F.layer_norm({v}, [{c}], {vector}, {vector})", "F.layer_norm({v}, [{c}])"),
    "F.rms_norm({v}, [{c}], {vector}, 1e-3)",
    "{vector} * ({v} * torch.rsqrt({v}.pow(2).mean(-1, keepdim=True) + 1e-3))",
]
_GROUP_NORM = "F.group_norm({v}, 4, {vector}, {vector})"
NORMS = {
    "rows": [*_OVER_FEATURES, *_OVER_CHANNELS],
    "tokens": _OVER_FEATURES,
    "signals": [*_OVER_CHANNELS, _GROUP_NORM],
    "images": [*_OVER_CHANNELS, _GROUP_NORM],
}
SMOOTH = [
    *("F.gelu({v})", "F.silu({v})", "F.gelu({v}, approximate='tanh')", "F.mish({v})"),
    *("{v}.tanh()", "{v}.sigmoid()", "F.softplus({v})", "{v} * torch.sigmoid(1.702 * {v})"),
    *("F.dropout({v}, 0.1)", "{v} * {n}", "{n} - {v}", "{v} + {o}", "{o} - {v}", "{v} * {o}"),
    *("{v} + {channel}", "{v} * {channel}", "{v} * {scalar}", "{v}.masked_fill({mask}, {n})"),
    *("{v}.add_({o})", "{v}.mul_({n})", "F.silu({v}, inplace=True)"),
    # These read their input twice.
    *("{v} * torch.tanh(F.softplus({v}))", "F.gelu({v}) + {v}", "{v} - {v}.tanh() * {n}"),
    # No rounding can move these across their kinks.
    *("F.relu({v}.tanh() + {sides})", "F.leaky_relu({v}.tanh() - {sides}, 0.3)"),
]
# For float32 alone. In 16 bits, some value always lies within a rounding of the kink.
KINKED = ["F.relu({v})", "F.relu({v}, inplace=True)", "F.leaky_relu({v}, 0.3)", "F.relu6({v})"]
CASTS = ["{v}.to(torch.float32)", "{v}.to(torch.float16)", "{v}.to(torch.bfloat16)"]
# Eager gives each of these one rounding, so its bits are ours too.
EXACT = [
    *("{v} + {n}", "{v} - {n}", "{n} - {v}", "{v} * {n}", "{n} * {v}", "-{v}", "{v} * {v}"),
    *("{v} + {o}", "{v} - {o}", "{o} - {v}", "{v} * {o}", "{v} + {channel}", "{channel} * {v}"),
    *("{v} + {scalar}", "{scalar} + {v}", "{v} - {scalar}", "{scalar} - {v}"),
    *("{v} * {scalar}", "{scalar} * {v}", "{v}.add_({o})", "{v}.mul_({n})", "{v}.sub_({n})"),
    *("F.relu({v})", "F.relu6({v})", "F.leaky_relu({v}, {n})", "{v}.abs()"),
    # It divides, and in float32 its last bit is our own.
    *("F.hardsigmoid({v}.to(torch.float16))", "F.hardsigmoid({v}.to(torch.bfloat16))"),
    *("F.hardtanh({v}, -0.3, 1000.3)", "{v}.clamp(min={n})", "{v}.clamp(-0.3, 0.7)"),
    *("torch.maximum({v}, {o})", "torch.minimum({v}, {scalar})", "F.prelu({v}, {vector})"),
    *("{v}.masked_fill({mask}, {n})", "F.dropout({v}, 0.3)"),
]


@dataclass
class Program:
    form: str
    channels: int
    input_dtypes: list
    inputs_need_grad: list
    channels_innermost: bool
    autocast: torch.dtype | None
    seed: int
    lines: list = field(default_factory=list)
    tensors: dict = field(default_factory=dict)  # the parameters and buffers

    def __str__(self):
        settings = {k: v for k, v in vars(self).items() if k not in ("lines", "tensors")}
        tensors = [
            f"{name}: {type(t).__name__} {t.dtype} {list(t.shape)}" + " trained" * t.requires_grad
            for name, t in self.tensors.items()
        ]
        return "\n".join([str(settings), *tensors, self.source])

    @property
    def source(self):
        return "\n    ".join(["def forward(self, x, y):", *self.lines])

    @property
    def large_batch(self):
        """Its values are large enough to be recomputed, in 16 bits too."""
        return math.ceil(36_000 / (64 * self.channels))

    def module(self, device, in_float64=False):
        names = {"torch": torch, "F": F}
        exec(re.sub(r"b?float\d\d", "float64", self.source) if in_float64 else self.source, names)
        module = type("Layers", (nn.Module,), {"forward": names["forward"]})()
        for name, tensor in self.tensors.items():
            copy = tensor.detach().clone()
            if isinstance(tensor, nn.Parameter):
                module.register_parameter(name, nn.Parameter(copy, tensor.requires_grad))
            else:
                module.register_buffer(name, copy)
        return module.to(device, torch.float64 if in_float64 else None)

    def inputs(self, batch):
        generator = torch.Generator().manual_seed(self.seed + batch)
        shape = SHAPES[self.form](batch, self.channels)
        tensors = [torch.randn(shape, generator=generator).to(t) for t in self.input_dtypes]
        dim = -1 if self.form in ("rows", "tokens") else 1
        place = -1 if self.channels_innermost else len(shape) // 3
        return [t.movedim(dim, place).contiguous().movedim(place, dim) for t in tensors]


class _Writer:
    """Adds lines to a program. It runs each on a small batch, to learn the value's dtype."""

    def __init__(self, rng, program, numbers, trained_share):
        self.rng, self.program = rng, program
        self.numbers, self.trained_share = numbers, trained_share
        self.values = dict(zip("xy", program.inputs(2), strict=True))
        self.latest = "x"

    def add(self, templates):
        rng, program, template = self.rng, self.program, self.rng.choice(templates)
        v = self.latest if rng.random() < 0.85 else rng.choice(list(self.values))
        others = list(self.values)[rng.choice([0, -2]) :]
        fields = {"v": v, "o": rng.choice(others), "c": program.channels}
        code, tensors = "", dict(program.tensors)
        for text, kind, _, _ in string.Formatter().parse(template):
            code += text
            if kind == "n":
                code += str(rng.choice(self.numbers))
            elif kind in fields:
                code += str(fields[kind])
            elif kind:
                name = f"{kind}{len(tensors)}"
                tensors[name] = self.new_tensor(kind, self.values[v].dtype)
                code += f"self.{name}"
        names = {"torch": torch, "F": F, "self": type("Tensors", (), tensors), **self.values}
        try:
            with torch.no_grad(), autocast(program, "cpu"):
                value = eval(code, names)
        except RuntimeError:  # The dtypes do not go together.
            return
        self.latest = f"v{len(program.lines)}"
        self.values[self.latest], program.tensors = value, tensors
        program.lines.append(f"{self.latest} = {code}")

    def new_tensor(self, kind, dtype):
        rng, c = self.rng, self.program.channels
        spatial = {"signals": 1, "images": 2}.get(self.program.form, 0)
        along_channels = (c, *[1] * spatial)
        dtype = torch.float32 if self.program.autocast else dtype
        if kind == "mask":
            return torch.rand(along_channels) < 0.3
        if kind == "sides":
            return (torch.randint(2, along_channels) * 4 - 2).to(dtype)
        if kind in ("mean", "variance"):
            return (torch.rand(c) + 0.5).to(dtype)
        if kind == "scalar":
            dtype = rng.choice([dtype, torch.float32, torch.float64])
            return torch.tensor(rng.choice(self.numbers), dtype=dtype)
        shape = {
            "vector": (c,),
            "channel": along_channels,
            "matrix": (c, c),
            "down": (8, c),
            "up": (c, 8),
            "pointwise": (c, *along_channels),
            "depthwise": (c, 1, *[3] * spatial),
            "dense": (c, c, *[3] * spatial),
        }[kind]
        tensor = (torch.randn(shape) / math.prod(shape[1:]) ** 0.5).to(dtype)
        if rng.random() < self.trained_share:
            return nn.Parameter(tensor)
        return nn.Parameter(tensor, requires_grad=False) if rng.random() < 0.8 else tensor

    def finish(self):
        earlier = [name for name in list(self.values)[2:-1] if self.rng.random() < 0.05]
        self.program.lines.append(f"return [{', '.join([self.latest, *earlier])}]")
        return self.program


def autocast(program, device_type):
    return torch.autocast(device_type, program.autocast, enabled=program.autocast is not None)


def _start(rng, form, input_dtypes, autocast_dtype, numbers, trains):
    program = Program(
        form,
        channels=rng.choice([16, 20, 32, 48]),
        input_dtypes=input_dtypes,
        inputs_need_grad=[trains and rng.random() < share for share in (0.75, 0.4)],
        channels_innermost=rng.random() < (0.85 if form in ("rows", "tokens") else 0.4),
        autocast=autocast_dtype,
        seed=rng.getrandbits(31),
    )
    return _Writer(rng, program, numbers, trained_share=trains * rng.choice([0.3, 0.7, 1]))


def random_layers(rng, trains=True):
    """Products, normalisations and the steps between them."""
    form = rng.choice([*SHAPES, "images"])
    precision = rng.choices(["float32", "16 bits", "casts", "autocast"], [5, 2, 2, 2])[0]
    half = rng.choice(HALVES)
    dtypes = {"16 bits": [half], "casts": [half, torch.float32]}.get(precision, [torch.float32])
    inputs = [rng.choice(dtypes) for _ in "xy"]
    mixed = half if precision == "autocast" else None
    writer = _start(rng, form, inputs, mixed, [0.3, -2, 1.5], trains)
    steps = SMOOTH + KINKED * 2 * (precision == "float32") + CASTS * 4 * (precision == "casts")
    for _ in range(rng.randint(2, 3)):
        if form == "images" and precision == "float32" and rng.random() < 0.2:
            writer.add(["F.max_pool2d({v} + {o}.tanh(), 3, 1, 1)"])
        if rng.random() < 0.55:
            writer.add(NORMS[form])
        for _ in range(rng.randint(0, 2)):
            writer.add(steps)
        writer.add(PRODUCTS[form])
    # Without gradients, the steps after a product may run inside it.
    for _ in range(rng.randint(0, 2) if trains else 3):
        writer.add(steps)
    return writer.finish()


def random_16_bit_arithmetic(rng):
    """Sums, products, casts and piecewise-linear steps, with numbers that round or overflow."""
    half = rng.choice(HALVES)
    inputs = [half, rng.choice([half, half, half, torch.float32])]
    numbers = [0.3, 0.3, 1000, -1.7, 257, 1e-3, 2]
    writer = _start(rng, "rows", inputs, None, numbers, trains=rng.random() < 0.5)
    for _ in range(rng.randint(3, 8)):
        writer.add(EXACT + CASTS * 2)
    return writer.finish()
