"""Random shapes, layouts and chains, drawn from a `random.Random` and PyTorch's CPU generator."""

import math
import random

import torch

import torch_postops as tp
from support import FLOATS, oracle
from support.formulas import (
    BINARY,
    FLOATING,
    INTEGER,
    PIECEWISE_LINEAR,
    REVERSIBLE,
    SATURATING,
    Call,
    build,
    describe,
)

MAX_STEPS = 32
MAX_ELEMENTS = 80_000
# Fills the gaps of a strided tensor's buffer, so that a stray read or write shows.
FILLER = 77


def seeded(name, seed):
    """A generator for one case of the property `name`. Seeds PyTorch's as well."""
    rng = random.Random(f"{name}-{seed}")
    torch.default_generator.manual_seed(rng.getrandbits(32))
    return rng


def near_edge(rng, edges):
    """A length around a multiple of a vector, a tile, a block or a thread's share."""
    return max(1, rng.choice(edges) * rng.choice([1, 1, 2, 3]) + rng.choice([-1, 0, 0, 0, 1, 5]))


def random_shape(rng, limit=MAX_ELEMENTS):
    kind = rng.choices(["ranks", "image", "vector", "rows", "big", "empty"], [5, 6, 2, 5, 2, 1])[0]
    if kind == "ranks":
        shape = [rng.choice([1, 2, 2, 3, 4, 5]) for _ in range(rng.randint(0, 8))]
    elif kind == "image":
        plane = rng.choice([(7, 7), (7, 7), (1, 1), (4, 4), (8, 8), (14, 14), (5, 9), (16, 16)])
        shape = [rng.randint(1, 4), rng.choice([1, 3, 3, 8, 24, 24, 64]), *plane]
    elif kind == "vector":
        shape = [near_edge(rng, [1, 8, 128, 1024, 2048])]
    elif kind == "rows":
        shape = [rng.choice([1, 2, 3, 7, 16, 33]), near_edge(rng, [1, 8, 8, 128, 128, 1024, 2048])]
        rng.shuffle(shape)
    elif kind == "big":
        choices = [[near_edge(rng, [32768])], [13, 64, 7, 7], [2, 3, 80, 81], [1500, 24]]
        shape = rng.choice([*choices, [33, 1032], [3, 11001], [9, 24, 14, 14], [2, 129, 130]])
    else:
        shape = [rng.choice([1, 3, 8]) for _ in range(rng.randint(0, 3))]
        shape.insert(rng.randint(0, len(shape)), 0)
    return shape if math.prod(shape) <= min(limit, MAX_ELEMENTS) else random_shape(rng, limit)


def random_strides(rng, shape):
    """Strides under which no two elements share an address."""
    order = list(range(len(shape)))
    kind = rng.choices(["contiguous", "channels_last", "permuted"], [5, 3, 2])[0]
    if kind == "channels_last" and len(shape) > 2:
        order.append(order.pop(1))
    elif kind == "permuted":
        rng.shuffle(order)
    sliced = rng.sample(order, min(len(order), rng.choice([0, 0, 0, 1, 1, 2])))
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        step, padding = rng.choice([(2, 0), (1, 1), (1, 3), (1, 8)]) if dim in sliced else (1, 0)
        strides[dim] = stride * step
        stride = strides[dim] * (max(shape[dim], 1) + padding)
    return strides


def span(shape, strides):
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


def random_offset(rng):
    return rng.choice([0, 0, 0, 0, 1, 2, 3, 4, 8, 17])


def random_values(rng, shape, dtype):
    if dtype.is_floating_point:
        values = torch.randn(shape, dtype=torch.float64) * rng.choice([0.5, 1, 1, 3])
        kind = rng.choice(["normal", "normal", "grid", "nonzero"])
        if kind == "grid":  # lands on kinks and ties
            values = (values * 2).round() / 2
        elif kind == "nonzero":  # can serve as a divisor
            values = values + values.sign() / 2
        return values.to(dtype)
    info = torch.iinfo(dtype)
    choices = torch.tensor([random_integer(rng, dtype) for _ in range(16)], dtype=dtype)
    anywhere = torch.randint(info.min, info.max, shape, dtype=dtype)
    return torch.where(torch.rand(shape) < 0.7, choices[torch.randint(16, shape)], anywhere)


def random_integer(rng, dtype):
    info = torch.iinfo(dtype)
    root = math.isqrt(info.max)
    edge = rng.choice([0, 0, 0, 6, info.min, info.max, info.max // 2, root, -root])
    return min(max(edge + rng.randint(-3, 3), info.min), info.max)


def random_tensor(rng, shape, dtype, device, writable=False, strides=None):
    """A view into a larger buffer. Unless `writable`, it may be expanded."""
    stored = list(shape)
    if strides is None and not writable and rng.random() < 0.12:
        stored = [size if rng.random() < 0.5 else 1 for size in shape]
    strides = random_strides(rng, stored) if strides is None else strides
    offset = random_offset(rng)
    buffer = torch.full([offset + span(stored, strides) + 8], FILLER, dtype=dtype)
    buffer.as_strided(stored, strides, offset).copy_(random_values(rng, stored, dtype))
    return buffer.to(device).as_strided(stored, strides, offset).expand(shape).detach()


def similar_tensor(rng, like, dtype, writable=False):
    """Mostly laid out as `like` is, since that is what the fast paths need."""
    strides = torch.empty_like(like).stride() if rng.random() < 0.6 else None
    return random_tensor(rng, like.shape, dtype, like.device, writable, strides)


def operand_dtype(rng, dtype, rank):
    if not dtype.is_floating_point or rng.random() < 0.7:
        return dtype
    return rng.choice([t for t in FLOATS if rank <= 1 or torch.promote_types(t, dtype) == dtype])


def random_operand(rng, x):
    """A new tensor that broadcasts to `x`, and the `dim` that goes with it."""
    kind = rng.choices(["full", "channel", "pattern", "single"], [4, 5, 3, 1])[0]
    if kind == "full":
        return similar_tensor(rng, x, operand_dtype(rng, x.dtype, x.dim())), None
    if kind == "channel" and x.dim() > 0:
        dim = rng.choice([min(1, x.dim() - 1), -1, rng.randrange(-x.dim(), x.dim())])
        shape = [x.shape[dim]]
    elif kind == "pattern":
        kept = x.shape[rng.randint(0, x.dim() // 2) :]
        shape, dim = [rng.choice([size, 1]) for size in kept], None
    else:
        shape, dim = [1] * rng.randint(0, min(x.dim(), 2)), None
    return random_tensor(rng, shape, operand_dtype(rng, x.dtype, len(shape)), x.device), dim


def floating_options(rng, name):
    choices = {
        "leaky_relu": [{"negative_slope": slope} for slope in (0.2, 0.0, 1.0, 2.0, -0.7)],
        "elu": [{"alpha": 0.3}, {"alpha": 2.0}, {"alpha": -1.0}],
        "hardtanh": [{"min_val": -2.0, "max_val": 0.7}, {"min_val": 0.0, "max_val": 3}],
        "gelu": [{"approximate": "tanh"}],
        "softplus": [{"beta": 1.7}, {"beta": -0.5}, {"beta": 2.0, "threshold": 3.0}],
        "swish": [{"beta": 1.702}, {"beta": -0.5}, {"beta": 0.0}],
        "add": [{}, {"alpha": -0.3}, {"alpha": 2}],
    }
    if name == "clamp":
        return rng.choice([{"min": -0.5}, {"max": 1.1}, {"min": -2, "max": 2.5}])
    return rng.choice([{}, *choices.get(name, [])])


def integer_options(rng, name, dtype):
    low, high = sorted(random_integer(rng, dtype) for _ in range(2))
    choices = {
        "clamp": [{"min": low}, {"max": high}, {"min": low, "max": high}],
        "hardtanh": [{"min_val": low, "max_val": high}],
        "add": [{}, {"alpha": random_integer(rng, dtype)}],
    }
    return rng.choice(choices.get(name, [{}]))


def random_call(rng, name, x, pool):
    """`pool` holds (tensor, dim) pairs to use again, and receives any new operand."""
    floating = x.is_floating_point()
    options = floating_options(rng, name) if floating else integer_options(rng, name, x.dtype)
    if name not in BINARY:
        return Call(name, **options)
    if name in REVERSIBLE and rng.random() < 0.3:
        options["reverse"] = True
    if name in SATURATING and rng.random() < (0.1 if floating else 0.5):
        options["saturate"] = True
    kind = rng.choices(["number", "again", "new"], [2, 1 + len(pool) // 2, 6])[0]
    if kind == "number":
        number = rng.choice([0.5, -1.3, 2, 0.1, 0]) if floating else random_integer(rng, x.dtype)
        return Call(name, number, **options, **({"dim": None} if name == "prelu" else {}))
    if kind == "new":
        pool.append(random_operand(rng, x))
    operand, dim = pool[-1] if kind == "new" else rng.choice(pool)
    return Call(name, operand, dim=dim, **options)


def tame_result(calls, v, dtype):
    """The value after `calls`, or None if they come near a pole or grow large."""
    for call in calls:
        operand = oracle.operand_of(call, v, dtype)
        divisor = call.arguments(v, operand)[-1]
        if call.name in ("div", "sqrt", "log") and (divisor.abs() < 0.1).any():
            return None
        v = oracle.apply(call, v, operand, dtype)
        if not (v.abs() < 100).all():
            return None
    return v


def random_chain(rng, x, aliases=()):
    """A chain for `x`, whose operands may include `x` and the tensors in `aliases`."""
    length = rng.choice([1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 9, 12, 13, rng.randint(14, MAX_STEPS)])
    pool = [(tensor, None) for tensor in (x, *aliases)]
    if not x.is_floating_point():
        names = rng.choices([*INTEGER, *SATURATING], k=length)
        return [random_call(rng, name, x, pool) for name in names]
    # Piecewise-linear chains have a backward of their own, on masks.
    names = rng.choice([PIECEWISE_LINEAR, [*FLOATING, *BINARY], [*FLOATING, *BINARY * 3]])
    chain, v = [], oracle.widen(x)
    while len(chain) < length:
        call = random_call(rng, rng.choice(names), x, pool)
        guard = [Call("abs"), Call("add", 0.5)] if oracle.has_pole(call) else [Call("hardtanh")]
        for calls in ([call], [*guard, call]):
            result = tame_result(calls, v, x.dtype)
            if result is not None and len(chain) + len(calls) <= MAX_STEPS:
                chain, v = chain + calls, result
                break
    return chain


def tensors_of(x, chain):
    """The input and the tensor operands, each once."""
    tensors = [x, *(call.operand for call in chain if isinstance(call.operand, torch.Tensor))]
    return list({id(tensor): tensor for tensor in tensors}.values())


def require_some_gradients(rng, x, chain):
    tensors = tensors_of(x, chain)
    share = rng.choice([0.0, 0.5, 0.5, 1.0])
    chosen = [t for t in tensors if rng.random() < share] or [rng.choice([x, rng.choice(tensors)])]
    return [tensor.requires_grad_() for tensor in chosen]


def as_function(x, chain, wrt):
    """The chain as a function of the tensors in `wrt`, with all others held fixed."""

    def function(*tensors):
        given = {id(old): new for old, new in zip(wrt, tensors, strict=True)}
        calls = [Call(c.name, given.get(id(c.operand), c.operand), **c.options) for c in chain]
        return tp.fused_postops(given.get(id(x), x), build(calls))

    return function


def random_input(rng, device, dtypes, limit=MAX_ELEMENTS):
    return random_tensor(rng, random_shape(rng, limit), rng.choice(dtypes), device)


def report(x, chain, **others):
    """The case in words, for a failure's message."""
    lines = [f"{name} {describe(tensor)}" for name, tensor in {"input": x, **others}.items()]
    return "\n".join(lines + [f"  {c}" + " (the input)" * (c.operand is x) for c in chain])
