"""Random damage to the arguments of an operator."""

import math

import torch

from support import FLOATS, INTEGERS, cases
from torch_postops._extension.step_table import CODES

# Around the limits of the encoding's fields, and of each width that might hold one.
WHOLE = [-65, -2, -1, 0, 1, 12, 13, 33, 34, 63, 64, 127, 128, 255, 256, 257, 2**16 + 31, 2**31]
WHOLE += [2**32 + 1, 2**63 - 1, -(2**63)]
REAL = [0.0, -0.0, 0.5, -3.0, 256.0, 5e-324, 1e39, 2.0**63, -(2.0**63), math.inf, math.nan]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.uint16, torch.float8_e5m2]


def reshaped(rng, t):
    shape = list(t.shape) or [1]
    d = rng.randrange(len(shape))
    shape[d : d + 1] = rng.choice(
        [[], [0], [1], [shape[d] + 1], [max(shape[d] - 1, 0)], [1, shape[d]], [shape[d], 2]]
    )
    return t.new_ones(shape)


def restrided(rng, t):
    """The same shape on any strides, which may give two elements one address."""
    strides = [rng.choice([0, 1, 2, 3, 7, size, 50]) for size in t.shape]
    return t.new_ones(cases.span(t.shape, strides)).as_strided(t.shape, strides)


TENSOR_DAMAGE = [
    *[reshaped, restrided] * 3,
    lambda rng, t: t.permute(rng.sample(range(t.dim()), t.dim())),
    lambda rng, t: t.flatten(),
    lambda rng, t: t.new_ones(()),
    lambda rng, t: t.new_ones([1] * rng.choice([7, 64, 65])),
    lambda rng, t: t.new_ones((), device="meta").expand(rng.choice([(2**61,), (2**31, 2**30)])),
    lambda rng, t: t.new_ones(2**61, 0),
    lambda rng, t: torch.ones_like(t, dtype=rng.choice(DTYPES)),
    lambda rng, t: torch.ones_like(t, dtype=rng.choice(FLOATS), requires_grad=True),
    lambda rng, t: torch.randint_like(t, 256, dtype=torch.uint8),  # other masks
    lambda rng, t: t.to("meta"),
    lambda rng, t: torch.ones_like(t, dtype=torch.float32)._neg_view(),
    lambda rng, t: torch.ones(t.shape, device=t.device).to_sparse(),
    lambda rng, t: torch._efficientzerotensor(t.shape, device=t.device),
]


def is_plain(t):
    """Whether `t` has elements of its own that can be read and compared."""
    special = t.is_meta or t.is_sparse or t.is_neg() or t._is_zerotensor()
    return not special and t.dim() < 20 and math.prod(max(size, 1) for size in t.shape) < 2**30


def damaged_list(rng, items, tensors):
    if not items:
        return [rng.choice([0, rng.choice(tensors)])]
    items = list(items)
    i, j = rng.randrange(len(items)), rng.randrange(len(items))
    kind = rng.choices(["change", "swap", "drop", "repeat"], [12, 2, 1, 1])[0]
    if kind == "change":
        items[i] = damaged(rng, items[i], tensors)
    elif kind == "swap":
        items[i], items[j] = items[j], items[i]
    else:
        # One item, or as many as a step or an operand takes.
        part = slice(i, i + rng.choice([1, 2, 4, 5]))
        items[part] = [] if kind == "drop" else items[part] * 2
    return items


def damaged(rng, argument, tensors):
    """Another value of the same type. It may be one of `tensors`, so that arguments alias."""
    if argument is None:
        return rng.choice(tensors)
    if isinstance(argument, list):
        return damaged_list(rng, argument, tensors)
    if isinstance(argument, torch.Tensor):
        if rng.random() < 0.1 or not is_plain(argument):
            return rng.choice(tensors)
        return rng.choice(TENSOR_DAMAGE)(rng, argument)
    if isinstance(argument, torch.dtype):
        return rng.choice(DTYPES)
    if isinstance(argument, str):
        return rng.choice(["", "%s{}", "\0", "é" * 300])
    if isinstance(argument, float):
        return rng.choice(REAL)
    flipped = argument ^ 1 << rng.choice([rng.randrange(5), rng.randrange(18)])
    return rng.choice([flipped, flipped, rng.randint(0, len(CODES)), rng.choice(WHOLE)])


def with_other_length(rng, arguments):
    """Codes and numbers that still agree with each other, for more steps or for fewer."""
    x, codes, numbers, *rest = arguments
    count = rng.choice([0, 1, 2, 11, 12, 13, 160, 161])
    codes, numbers = list(codes), list(numbers)
    while len(numbers) < 2 * count:
        at = rng.randint(0, len(numbers) // 2)
        codes[5 * at : 5 * at] = [rng.randint(1, len(CODES)), 0, 0, 0, 0]
        numbers[2 * at : 2 * at] = [0.0, 1.0]
    return [x, codes[: 5 * count], numbers[: 2 * count], *rest]
