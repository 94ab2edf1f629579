"""Valid calls of every operator, damaged at random: each must raise, or run and stay in bounds.

`make sanitize` is what sees a stray access that does not crash. `--cases N` runs more.
"""

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, INTEGERS, PrivateCalls, cases, norms, operator_call, whole_buffer
from support.backend_support import through_backend
from support.formulas import Call, build
from support.losses import LinearCase, LogProbsCase
from support.mutations import damaged, is_plain, with_other_length
from support.quantizers import QUANTIZED, random_levels
from torch.utils._pytree import tree_leaves

import torch_postops as tp
from torch_postops import steps
from torch_postops._extension.step_table import CODES

pytestmark = pytest.mark.malformed

ops = torch.ops.torch_postops
MUTANTS_PER_CALL = 4


def valid_calls(rng, device):
    """Operators with their arguments, `out` included, as the library itself passes them."""
    x = cases.random_input(rng, device, FLOATS * 4 + INTEGERS, limit=rng.choice([300, 3000]))
    chain = cases.random_chain(rng, x)
    out = torch.empty_like(x).zero_()
    _, encoded, _ = operator_call(tp.fused_postops, x, build(chain))
    x, *encoded = (list(a) if isinstance(a, tuple) else a for a in encoded)
    calls = [(ops._compiled.default, [x, *encoded, "fused_postops"])]
    for name, rest in [
        ("fused_postops", encoded),
        rng.choice([("relu", []), ("leaky_relu", [0.2])]),
    ]:
        calls.append((getattr(ops, name).default, [x, *rest]))
        calls.append((getattr(ops, f"{name}_").default, [x.clone(), *rest]))
        calls.append((getattr(ops, name).out, [x, *rest, out]))
    with PrivateCalls() as private:
        tp.fused_postops(x, build(chain))
        tp.fused_postops(x, build(chain), out=out)
        if x.is_floating_point():
            wrt = cases.require_some_gradients(rng, x, chain)
            tp.fused_postops(x.clone(), build(chain), inplace=True)
            torch.autograd.grad(tp.fused_postops(x, build(chain)), wrt, torch.ones_like(x))
            for tensor in wrt:
                tensor.requires_grad_(False)
        if device.type == "cpu":
            call_a_normalisation(rng)
    # These trust their callers the most.
    return calls + list(private.by_name.values()) * 3


def converting_calls(rng, device):
    x = cases.random_input(rng, device, FLOATS, limit=300).requires_grad_()
    scale, zero_point, dim = random_levels(rng, x, 0, 127)
    fake = steps.fake_quantize(scale, zero_point, 0, 127, dim=dim)
    quantize = steps.quantize(scale, zero_point, rng.choice(QUANTIZED), dim=dim)
    dequantize = steps.dequantize(scale, zero_point, dim=dim)
    levels = tp.fused_postops(x, [quantize])
    public = (levels, [dequantize, steps.relu(), quantize]), (x, [fake, steps.to(torch.float16)])
    calls = [operator_call(tp.fused_postops, *arguments)[:2] for arguments in public]
    calls = [(op, [list(a) if isinstance(a, tuple) else a for a in given]) for op, given in calls]
    with PrivateCalls() as private:
        y = tp.fused_postops(x, [steps.gelu(), fake, steps.to(rng.choice(FLOATS))])
        y.backward(torch.ones_like(y))
        tp.fused_postops(levels, [dequantize, quantize])
        tp.fused_postops(levels, [dequantize], out=torch.zeros_like(x, dtype=torch.float32))
    return calls + list(private.by_name.values()) * 3


def loss_calls(rng, device):
    rows, classes = rng.choice([(5,), (2, 3), (40,)]), rng.choice([3, 20, 70])
    kind, name = rng.choice(
        [(LinearCase, "linear_cross_entropy"), (LogProbsCase, "linear_log_probs")]
    )
    case = kind(rng, device, rng.choice(FLOATS), rows, classes, rng.choice([1, 6]))
    _, arguments, _ = operator_call(case.call, *case.tensors)
    arguments = [list(a) if isinstance(a, tuple) else a for a in arguments]
    with PrivateCalls() as private:
        case.results(case.fused)
    public = [(getattr(ops, prefix + name).default, arguments) for prefix in ("", "_compiled_")]
    chunks, given = private.by_name["_loss_in_chunks"]
    defaults = [argument.default_value for argument in chunks._schema.arguments[len(given) :]]
    return public * 3 + [(chunks, [*given, *defaults])] * 6


def call_a_normalisation(rng):
    case = norms.random_case(rng, "cpu", FLOATS)
    case.chain.append(Call("dropout", p=0.5))
    case.x = case.x.contiguous().requires_grad_()
    case.fused().backward(torch.ones_like(case.x))


def tensors_in(arguments):
    flat = (item for a in arguments for item in (a if isinstance(a, list) else [a]))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def mutant(rng, arguments):
    tensors, arguments = tensors_in(arguments), list(arguments)
    if len(arguments) > 3 and isinstance(arguments[1], list) and rng.random() < 0.15:
        arguments = with_other_length(rng, arguments)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        position = rng.randrange(len(arguments))
        arguments[position] = damaged(rng, arguments[position], tensors)
    return arguments


def runs(op, arguments):
    """Whether the call is accepted. It may write only then, and only what its schema says."""
    named = {a.name: value for a, value in zip(op._schema.arguments, arguments, strict=True)}
    tensors = [t for t in tensors_in(arguments) if is_plain(t) and t.numel() > 0]
    buffers = [whole_buffer(t).view(torch.uint8) for t in tensors]
    before = [buffer.clone() for buffer in buffers]
    written = []
    try:
        results = op(**named)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        assert "INTERNAL ASSERT" not in str(error)
        results = None
    else:
        written = [named[a.name] for a in op._schema.arguments if a.is_write]
        written = [tensor for tensor in written if tensor is not None and is_plain(tensor)]
        if "backward" not in str(op) and "input" in named and "target" not in named:
            y, x = tree_leaves(results)[0], named["input"]
            assert (y.shape, y.device) == (x.shape, x.device)
            assert y.dtype == x.dtype or max(named["codes"][::5]) >= CODES["dequantize"]
    addresses = [t.untyped_storage().data_ptr() for t in written]
    for buffer, old in zip(buffers, before, strict=True):
        assert buffer.data_ptr() in addresses or torch.equal(buffer, old), f"{op} wrote an argument"
    return results is not None


def test_damaged_calls_run_or_raise(device, rng):
    calls = (converting_calls if rng.random() < 0.25 else valid_calls)(rng, device)
    calls *= MUTANTS_PER_CALL
    assert {runs(op, mutant(rng, arguments)) for op, arguments in calls} == {True, False}


def test_damaged_losses_run_or_raise(backend, device, rng):
    if backend == "cuda":
        pytest.skip("a target outside the classes would end the process, as in PyTorch")
    calls = loss_calls(rng, device) * MUTANTS_PER_CALL
    assert False in {runs(op, mutant(rng, arguments)) for op, arguments in calls}


@pytest.mark.share_of_cases(0.3)
@pytest.mark.usefixtures("own_losses_everywhere")
def test_a_hook_that_damages_what_a_loss_saved(backend, rng):
    if backend != "cpu":
        pytest.skip("a target outside the classes would end the process, as in PyTorch")
    case = LinearCase(rng, "cpu", torch.float32, (6,), 20, 3)
    x, weight, _, one, each = (t if t is None else t.requires_grad_() for t in case.tensors)
    options = case.options | {"reduction": "sum"}
    in_chunks = lambda: case.fused(x, weight, None, one, each).sum()  # noqa: E731
    whole = through_backend(lambda z: F.cross_entropy(z * one + each, case.target, **options))
    for forward in [in_chunks, lambda: whole(F.linear(x, weight).detach().requires_grad_())] * 5:

        def unpack(tensor):
            return damaged(rng, tensor.detach(), [x.detach()]) if rng.random() < 0.25 else tensor

        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
            loss = forward()
        try:
            loss.backward()
        # PyTorch's own checks of meta tensors are assertions.
        except (TypeError, ValueError, IndexError, RuntimeError, AssertionError) as error:
            assert "INTERNAL ASSERT" not in str(error)


@pytest.mark.parametrize("kept_bytes", [0, 16])
@pytest.mark.parametrize("role", ["input", "operand", "out", "masks", "gradient"])
def test_freed_storage_is_refused(device, role, kept_bytes):
    x, operand, out, grad = (torch.ones(1000, device=device) for _ in range(4))
    chain, saved = [steps.add(operand), steps.relu()], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = tp.fused_postops(x.clone().requires_grad_(), chain)
    tensors = {"input": x, "operand": operand, "out": out, "masks": saved[0], "gradient": grad}
    tensors[role].untyped_storage().resize_(kept_bytes)
    with pytest.raises(ValueError, match=rf"bytes of storage, got {kept_bytes}$"):
        tp.fused_postops(x, chain, out=out)
        y.backward(grad)


@pytest.mark.parametrize("role", ["input", "operand", "out"])
@pytest.mark.parametrize(
    ("dtype", "operand_dtype", "length"),
    [(torch.bfloat16, torch.bfloat16, 20), (torch.float32, torch.float64, 1)],
    ids=["several passes", "converted operand"],
)
def test_freed_storage_is_refused_before_any_copy(device, role, dtype, operand_dtype, length):
    x, out = (torch.ones(1000, dtype=dtype, device=device) for _ in range(2))
    operand = torch.ones(1000, dtype=operand_dtype, device=device)
    {"input": x, "operand": operand, "out": out}[role].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"bytes of storage, got 0$"):
        tp.fused_postops(x, [steps.add(operand)] * length, out=out)


def test_freed_storage_is_refused_in_a_recorded_write(device):
    x = torch.ones(1000, device=device, requires_grad=True).clone()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"bytes of storage, got 0$"):
        tp.fused_postops(x, [steps.relu()] * 20, inplace=True)


def test_sizes_near_the_limit_of_int64():
    x = torch.ones((), device="meta").expand(2**61).requires_grad_()
    _, (_, *encoded), _ = operator_call(tp.fused_postops, torch.ones(1), [steps.add(torch.ones(1))])
    with pytest.raises(RuntimeError, match="overflow"):
        ops._chain(x, *encoded[:2], [x])
