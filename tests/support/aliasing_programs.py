"""Seeded random programs on 4 x 4 float64 tensors, full of views and writes."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support.backend_support import observe

# `{v}` is mostly the latest value, `{o}` any value, and `{n}` a number.
ELEMENTWISE = [
    *("F.relu({v})", "F.leaky_relu({v}, {n})", "F.hardtanh({v})", "F.relu6({v})", "{v}.abs()"),
    *("F.gelu({v})", "F.silu({v})", "{v}.tanh()", "{v}.sigmoid()", "F.elu({v})", "-{v}"),
    *("{v}.clamp(-1, 2)", "{v} * {v}.sigmoid()", "{v} * {v}", "F.dropout({v}, 0.5, False)"),
    *("{v} + {o}", "{o} + {v}", "{v} - {o}", "{o} - {v}", "{v} * {o}", "{o} * {v}"),
    *("{v} + {n}", "{n} - {v}", "{v} * {n}", "{v} / 4", "{v} + row", "{v} * row", "column + {v}"),
    *("torch.maximum({v}, {o})", "torch.min(row, {v})", "F.prelu({v}, row)", "{v} / {v}.size(0)"),
    *("F.batch_norm({v}, mean, variance, row, row)", "{v}.to({o})", "{v}.type_as(row)"),
    *("F.dropout({v}, 0.0, True)", "F.mish({v})", "F.softplus({v})", "F.hardswish({v})"),
    *("{v} / variance", "{n} / {v}.exp()", "{v} * row[0]", "{v}.sub({o}, alpha={n})"),
    "torch.batch_norm({v}, row, None, mean, variance, False, 0.1, 1e-5, False)",
    *("F.layer_norm({v}, [4], row, row)", "F.rms_norm({v}, [4], row, 0.1)", "F.dropout({v}, 0.25)"),
    *("F.batch_norm({v}, mean, variance, row, row, True)", "F.group_norm({v}, 1, row, row)"),
    "row * ({v} * torch.rsqrt({v}.pow(2).mean(-1, keepdim=True) + 0.1))",
    "{v}.masked_fill(torch.arange(4, device=row.device) > 1, {n})",
]
IN_PLACE = [
    *("{v}.relu_()", "{v}.add_({o})", "{o}.add_({v})", "{v}.mul_({n})", "{v}.sub_(row)"),
    *("F.hardtanh({v}, inplace=True)", "F.silu({v}, True)", "{v}.tanh_()", "{o}.mul_(2)"),
]
OTHERS = [
    *("{v} @ {o} / 4", "{v} @ {o}", "F.linear({v}, {o}, row)", "{v}.softmax(0)", "{v}.clone()"),
    *("{v}.t()", "{v}.view_as({v})", "{v}.contiguous()", "{v}.reshape(4, 4)", "{v}.detach()"),
    *("{v}[0].expand(4, 4)", "{v}.transpose(0, 1)", "F.dropout({v}, 0.5, True)"),
    "F.batch_norm({v}, mean, variance, training=True)",
    *("{v}.t().roll(1, 0)", "checkpoint(noisy, {v}, {o}, use_reentrant=False)"),
]
STATEMENTS = [
    *("row.mul_(2)", "{o}[1] = {n}", "{o}.t_()", "mean.add_(1)", "column[0].zero_()"),
    *("{v}.add_(row)", "{v}.relu_()", "{v}.mul_({o})", "{v} += {o}", "{o}[0].add_(row)"),
]


def noisy(v, o):
    return F.dropout(F.silu(v + o), 0.5)


def random_program(rng):
    values, lines = ["a", "b", "c"], []
    for index in range(rng.randint(3, 12)):
        kind = rng.choices([ELEMENTWISE, IN_PLACE, OTHERS, STATEMENTS], [12, 3, 4, 3])[0]
        v = values[-1] if rng.random() < 0.8 else rng.choice(values)
        code = rng.choice(kind).format(v=v, o=rng.choice(values), n=rng.choice([0.5, -2, 1, 3.0]))
        if kind is not STATEMENTS:
            values.append(f"v{index}")
            code = f"{values[-1]} = {code}"
        lines += ["with torch.no_grad():", f"    {code}"] if rng.random() < 0.04 else [code]
    returned = [values[-1], *(value for value in values[3:-1] if rng.random() < 0.1)]
    lines.append(f"return {', '.join(returned)}")
    return "\n    ".join(["def program(a, b, c, row, column, mean, variance):", *lines])


def random_case(rng, device):
    source = random_program(rng)
    if device.type == "cuda":  # There, PyTorch's takes its sixth in float32, even for float64.
        source = source.replace("F.hardswish", "F.silu")
    names = {"torch": torch, "F": F, "checkpoint": checkpoint, "noisy": noisy}
    exec(source, names)
    training = rng.random() < 0.6
    leaves = [
        torch.randn(shape, dtype=torch.float64).to(device) for shape in [(4, 4)] * 3 + [4, (4, 1)]
    ]
    for leaf in leaves:
        leaf.requires_grad_(training and rng.random() < 0.55)
    leaves += [torch.rand(4, dtype=torch.float64).add(0.5).to(device) for _ in range(2)]
    alias = rng.choice([None, None, None, "same", "transposed"])
    victims = rng.sample(range(12), rng.randint(0, 5))

    def prepare(a, b, *others):
        return [a, {None: b, "same": a.view(4, 4), "transposed": a.t()}[alias], *others]

    def afterwards(tensors):
        for victim in victims:
            if victim < len(tensors):
                tensors[victim].mul_(3)

    return source, (names["program"], leaves, prepare, afterwards)


def runs_eagerly(case):
    try:
        observe(*case)
    except RuntimeError:  # Overlapping writes, or a write to what backward needs.
        return False
    return True


def draw(rng, device):
    """The source of a program that eager accepts, and the arguments of `check` for it."""
    source, case = random_case(rng, device)
    while not runs_eagerly(case):
        source, case = random_case(rng, device)
    return source, case
