"""The right answer for a chain, in float64, and how far a correct kernel may be from it.

No fixed tolerance suits random chains: one element cancels, or sits beside a kink, while the next
is good to the last bit. So each element carries a running error bound.

Values: a step is evaluated at its input and at both ends of the input's error interval, and adds
its own rounding. Gradients: they are sums of products of the steps' partial derivatives, so
running the same recurrence on `|partial| + error` and on `|partial|` bounds their error.
"""

import math
from typing import NamedTuple

import torch

from support.formulas import ARITHMETIC, FLOATING, FROM_OUTPUT, INTEGER, SELECTING

# In units of roundoff. An approximation is held to about the rtol of float32's assert_close, at
# an argument that its own first operations may have moved a little.
RESULT_ROUNDINGS = 16
ARGUMENT_ROUNDINGS = 4
BACKWARD_ROUNDINGS_PER_STEP = 6
SUM_ROUNDINGS = 64


class Bounded(NamedTuple):
    """Exact values, and bounds on the error before the final rounding (inf: nothing is known)."""

    value: torch.Tensor
    error: torch.Tensor

    def check(self, actual, context=""):
        assert actual.shape == self.value.shape, context
        # Rounding is monotonic, so this allows one final rounding and no second one.
        low = rounded_once(self.value - self.error, actual.dtype)
        high = rounded_once(self.value + self.error, actual.dtype)
        actual = actual.detach().cpu()
        wrong = self.error.isfinite() & ~((low <= actual) & (actual <= high))
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{int(wrong.sum())} of {wrong.numel()} elements are wrong. At {at}: got "
                f"{actual[at].item()!r}, expected {self.value[at].item()!r} "
                f"within {self.error[at].item():.3g}\n{context}"
            )


def rounded_once(exact, dtype):
    """PyTorch takes float64 to 16 bits through float32, which can make a tie of a near miss."""
    if dtype not in (torch.float16, torch.bfloat16):
        return exact.to(dtype)
    single = exact.float()
    # Round to the odd neighbour instead, which is never a tie.
    towards = torch.where(exact > single, math.inf, -math.inf).float()
    is_moved = (single != exact) & (single.view(torch.int32) % 2 == 0)
    return torch.where(is_moved, single.nextafter(towards), single).to(dtype)


def roundoff(dtype):
    # The oracle rounds as much as a float64 kernel does, so that needs some room.
    return 2.0**-50 if dtype == torch.float64 else torch.finfo(dtype).eps / 2


def underflow(dtype):
    info = torch.finfo(dtype)
    return info.tiny * info.eps if dtype == torch.float16 else info.tiny


def compute_dtype(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(value, dtype=torch.float64):
    """A number or tensor as a chain on `dtype` reads it, in float64 on the CPU."""
    if not isinstance(value, torch.Tensor):
        value = torch.tensor(value, dtype=torch.float64)
    return value.detach().cpu().to(compute_dtype(dtype)).double()


def operand_of(call, like, dtype):
    if call.operand is None:
        return torch.zeros((), dtype=torch.float64)
    return call.align(widen(call.operand, dtype), like.dim())


def apply(call, v, operand, dtype):
    parameters = {
        key: widen(value, dtype).item() if isinstance(value, float) else value
        for key, value in call.parameters().items()
    }
    return FLOATING[call.name](*call.arguments(v, operand), **parameters)


def exact(x, chain):
    v = widen(x)
    for call in chain:
        v = apply(call, v, operand_of(call, x, x.dtype), x.dtype)
    return v


def is_approximate(call):
    return call.name not in SELECTING + ARITHMETIC


def has_pole(call):
    return call.name in ("sqrt", "log") or (call.name == "div" and call.options.get("reverse"))


def probes(call, v, error, unit):
    """The input and the ends of its interval, and where these cannot stand for all between."""
    if is_approximate(call):
        error = error + ARGUMENT_ROUNDINGS * unit * v.abs()
    scale = v.abs() if has_pole(call) else v.abs().clamp(min=1)
    return torch.stack([v, v - error, v + error]), ~(error <= scale / 4)


def spread(probed, unknown):
    distance = (probed[1:] - probed[0]).abs().amax(0)
    return distance.masked_fill(unknown | distance.isnan(), math.inf)


def advance(call, state, dtype):
    """One step on a value with an error bound."""
    v, unit = state.value, roundoff(compute_dtype(dtype))
    operand = operand_of(call, v, dtype)
    points, unknown = probes(call, v, state.error, unit)
    probed = apply(call, points, operand, dtype)
    result, error = probed[0], 1.01 * spread(probed, unknown)
    if call.name in SELECTING:
        return Bounded(result, error)
    size = result.abs() + error
    if call.name == "gelu":  # PyTorch's 1 + erf(v) cancels for negative v
        size = size + v.abs()
    if call.options.get("alpha", 1) != 1 and call.name == "add":
        size = size + (call.options["alpha"] * operand).abs()
    # Two roundings for arithmetic: a division may be a product with the reciprocal.
    roundings = RESULT_ROUNDINGS if is_approximate(call) else 2
    # An exact zero stays exact, so that a later kink at zero is still checked.
    flushed = torch.minimum(size, 8 * underflow(compute_dtype(dtype)) * (1 + v.abs()))
    return Bounded(result, error + roundings * unit * size + flushed)


def start(x):
    return Bounded(widen(x), torch.zeros(x.shape, dtype=torch.float64))


def value(x, chain):
    state = start(x)
    for call in chain:
        state = advance(call, state, x.dtype)
    return state


def differentiate(y, *inputs):
    if not y.requires_grad:
        return [torch.zeros_like(t) for t in inputs]
    found = torch.autograd.grad(y.sum(), inputs, create_graph=True, allow_unused=True)
    return [torch.zeros_like(t) if g is None else g for g, t in zip(found, inputs, strict=True)]


def partials(call, state, dtype, order):
    """A step's derivatives, keyed by the variables: "v" (running value) and "o" (operand)."""
    unit = roundoff(compute_dtype(dtype))
    # No second derivative is promised where elu's two halves meet, so look at both.
    reach = underflow(dtype) if call.name == "elu" and order == 2 else 0
    v, unknown = probes(call, state.value, state.error + reach, unit)
    o = operand_of(call, state.value, dtype).expand_as(v).clone()
    with torch.enable_grad():
        y = apply(call, v.requires_grad_(), o.requires_grad_(), dtype)
        found = dict(zip(("v", "o"), differentiate(y, v, o), strict=True))
        if order == 2:
            found["vv"], found["vo"] = differentiate(found["v"], v, o)
            (found["oo"],) = differentiate(found["o"], o)
    result = {}
    for key, probed in found.items():
        probed = probed.detach()
        error = 2 * spread(probed, unknown)
        if is_approximate(call) and "o" not in key:
            # The usual formulas hold terms such as v * (1 - sigmoid(v)), which cancel.
            terms = (2 + state.value.abs().clamp(max=20)) ** len(key)
            error = error + RESULT_ROUNDINGS * unit * (probed[0].abs() + terms)
            if call.name in FROM_OUTPUT:
                size = probed[0].abs() + y.detach()[0].abs()
                error = error + 2 * len(key) * (roundoff(dtype) * size + underflow(dtype))
        result[key] = Bounded(probed[0], error)
    return result


def linearise(x, chain, order):
    """Every step's partials, allowing for a restart from any value saved in the input's dtype."""
    table, forward, recomputed = [], start(x), start(x)
    for call in chain:
        table.append(partials(call, recomputed, x.dtype, order))
        forward = advance(call, forward, x.dtype)
        if x.dtype == compute_dtype(x.dtype):
            recomputed = forward
            continue
        size = forward.value.abs() + forward.error
        saving = torch.minimum(size, roundoff(x.dtype) * size + underflow(x.dtype))
        carried = advance(call, recomputed, x.dtype).error
        recomputed = Bounded(forward.value, torch.maximum(carried, forward.error + saving))
    return table


def first_order(table, grad, _tangents, store):
    """Gradients before any broadcast sum: of the input, then of each step's operand."""
    terms = []
    for d in reversed(table):
        terms.append(store(grad * d["o"]))
        grad = store(grad * d["v"])
    return [grad, *reversed(terms)]


def second_order(table, grad, tangents, store):
    """The same for sum(grad * directional derivative), and lastly for `grad` itself."""
    dots = [tangents[0]]
    for d, operand_dot in zip(table, tangents[1:], strict=True):
        dots.append(store(d["v"] * dots[-1] + d["o"] * operand_dot))
    terms, curved = [], torch.zeros_like(grad)
    for d, dot, operand_dot in reversed(list(zip(table, dots, tangents[1:], strict=False))):
        terms.append(store(curved * d["o"] + grad * (d["vo"] * dot + d["oo"] * operand_dot)))
        curved = store(curved * d["v"] + grad * (d["vv"] * dot + d["vo"] * operand_dot))
        grad = store(grad * d["v"])
    return [curved, *reversed(terms), dots[-1].expand_as(grad)]


def propagate(recurrence, table, grad, tangents, dtype, narrow_roundings):
    """Each output of the recurrence with its bound, and the size of the terms it adds up."""

    def run(read, direction, store=lambda t: t):
        rows = [{key: read(partial) for key, partial in row.items()} for row in table]
        return recurrence(rows, direction(grad), [direction(t) for t in tangents], store)

    def in_range(t):
        return (t + underflow(dtype)).masked_fill(t > torch.finfo(dtype).max / 2, math.inf)

    values = run(lambda p: p.value, torch.clone)
    sizes = run(lambda p: p.value.abs(), torch.abs)
    limits = run(lambda p: p.value.abs() + p.error, torch.abs, in_range)
    relative = BACKWARD_ROUNDINGS_PER_STEP * len(table) * roundoff(compute_dtype(dtype))
    relative += narrow_roundings * roundoff(dtype)
    return [
        (Bounded(value, limit - size + relative * limit), limit)
        for value, size, limit in zip(values, sizes, limits, strict=True)
    ]


def gather(tensor, x, chain, terms, paths):
    """Adds up the terms of each use of `tensor`. Autograd adds uses in the tensor's own dtype."""
    uses = [(terms[0], x.shape)] if tensor is x else []
    for call, term in zip(chain, terms[1:], strict=False):
        if call.operand is tensor:
            uses.append((term, call.align(tensor, x.dim()).shape))
    roundings = len(uses) * paths
    value = error = total = torch.zeros(tensor.shape, dtype=torch.float64)
    for (term, size), shape in uses:
        relative = roundings * roundoff(tensor.dtype) if roundings > 1 else 0
        if tensor.numel() != x.numel():
            relative += SUM_ROUNDINGS * roundoff(compute_dtype(x.dtype))
        parts = (term.value, term.error + relative * size, size)
        parts = [part.sum_to_size(shape).reshape(tensor.shape) for part in parts]
        value, error, total = value + parts[0], error + parts[1], total + parts[2]
    if roundings > 1:
        error = error + roundings * underflow(tensor.dtype)
        error = error.masked_fill(total > torch.finfo(tensor.dtype).max, math.inf)
    return Bounded(value, error)


def gradients(x, chain, grad, wrt):
    """What `autograd.grad(y, wrt, grad)` should give."""
    terms = propagate(first_order, linearise(x, chain, 1), widen(grad), [], x.dtype, 1)
    return [gather(tensor, x, chain, terms, paths=1) for tensor in wrt]


def second_gradients(x, chain, grad, wrt, weights):
    """What `autograd.grad(first_gradients, [*wrt, grad], weights)` should give."""
    by_tensor = {id(t): widen(w) for t, w in zip(wrt, weights, strict=True)}
    zero = torch.zeros((), dtype=torch.float64)
    tangents = [by_tensor.get(id(x), zero)]
    tangents += [call.align(by_tensor.get(id(call.operand), zero), x.dim()) for call in chain]
    terms = propagate(second_order, linearise(x, chain, 2), widen(grad), tangents, x.dtype, 4)
    return [*(gather(tensor, x, chain, terms, paths=2) for tensor in wrt), terms[-1][0]]


def integers(x, chain):
    """The exact result of an integer chain, on the input's device."""
    info = torch.iinfo(x.dtype)
    values = x.flatten().tolist()
    for call in chain:
        if isinstance(call.operand, torch.Tensor):
            operands = call.align(call.operand, x.dim()).expand(x.shape).flatten().tolist()
        else:
            operands = [int(call.operand or 0)] * len(values)
        formula, parameters = INTEGER[call.name], call.parameters()
        pairs = zip(values, operands, strict=True)
        values = [formula(*call.arguments(v, o), **parameters) for v, o in pairs]
        if call.options.get("saturate"):
            values = [min(max(v, info.min), info.max) for v in values]
        else:
            values = [(v - info.min) % 2**info.bits + info.min for v in values]
    return torch.tensor(values, dtype=x.dtype).reshape(x.shape).to(x.device)
