"""Rotary position embeddings, which a GPU runs in one kernel and with eager's bits."""

import pytest
import torch
from support import FLOATS, assert_equal, each_dtype, randn
from support.backend_support import logged, observe, through_backend
from torch.utils.checkpoint import checkpoint

from simulated_cuda.counting import counting


def by_slices(x, cos, sin):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return (x * cos) + (torch.cat((-second, first), dim=-1) * sin)


def by_chunks(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return cos * x + sin * torch.cat([-second, first], x.dim() - 1)


def tensors(device, dtype=torch.float32, table_dtype=None, shape=(2, 5, 3, 16)):
    """The input is (batch, tokens, heads, width), and the tables suit it with the heads second."""
    x = randn(*shape, device=device, dtype=dtype, grad=True)
    table = (1, 1, shape[1], shape[3])
    return [x, *(randn(*table, device=device, dtype=table_dtype or dtype) for _ in range(2))]


def operators_with_eagers_bits(function, leaves, **options):
    expected = observe(function, leaves, **options)
    with logged() as log:
        facts, values = observe(through_backend(function), leaves, **options)
    assert facts == expected[0]
    assert_equal(values, expected[1])
    return log.operators


@each_dtype(FLOATS)
@pytest.mark.parametrize("shape", [(2, 5, 9, 64), (1, 7, 2, 6), (3, 1, 1, 2)], ids=str)
@pytest.mark.parametrize("rotate", [by_slices, by_chunks])
def test_values_gradients_and_strides(gpu, rotate, dtype, shape):
    def function(x, cos, sin):
        return rotate(x.transpose(1, 2), cos, sin).transpose(1, 2).flatten()

    assert operators_with_eagers_bits(function, tensors(gpu, dtype, shape=shape)) == ["rotary"]


@pytest.mark.parametrize("start", [0, 1, 16])
def test_a_part_of_a_wider_projection(gpu, start):
    x, cos, sin = tensors(gpu, torch.bfloat16)

    def function(wide, cos, sin):
        return by_slices(wide[..., start : start + 16].transpose(1, 2), cos[0, 0], sin[0, 0])

    wide = randn(*x.shape[:-1], 48, device=gpu, dtype=x.dtype, grad=True)
    assert operators_with_eagers_bits(function, [wide, cos, sin]) == ["rotary"]


@pytest.mark.parametrize("products", [0, 1, 2])
def test_float32_tables_under_autocast(gpu, products):
    weight = torch.eye(16, device=gpu)

    def function(x, cos, sin):
        y = by_slices(x.transpose(1, 2), cos, sin)
        return [(y @ weight) for _ in range(products)] or y

    with torch.autocast(gpu.type, torch.bfloat16):
        leaves = tensors(gpu, torch.bfloat16, torch.float32)
        assert operators_with_eagers_bits(function, leaves) == ["rotary"]


def swapped(x):
    return torch.cat((-x[..., 8:], x[..., :8]), -1)


NEAR_MISSES = {
    "unequal halves": lambda x, c, s: x * c + torch.cat((-x[..., 4:], x[..., :4]), -1) * s,
    "the other sign": lambda x, c, s: x * c + torch.cat((x[..., 8:], -x[..., :8]), -1) * s,
    "no swap": lambda x, c, s: x * c + torch.cat((-x[..., :8], x[..., 8:]), -1) * s,
    "another input": lambda x, c, s: x.flip(0) * c + swapped(x) * s,
    "an alpha": lambda x, c, s: torch.add(x * c, swapped(x) * s, alpha=2),
    "a second reader": lambda x, c, s: (x * c + (other := swapped(x)) * s, other),
    "a larger table": lambda x, c, s: x[:1] * c.expand(2, -1, -1, -1) + swapped(x[:1]) * s,
    "a write between": lambda x, c, s: (y := swapped(x), x.mul_(2), x * c + y * s)[-1],
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_is_no_rotation(gpu, name):
    def function(x, cos, sin):
        return NEAR_MISSES[name](x.transpose(1, 2), cos, sin)

    assert "rotary" not in operators_with_eagers_bits(function, tensors(gpu))


def test_learned_tables_get_their_gradients(gpu):
    x, cos, sin = tensors(gpu, shape=(2, 3, 3, 16))
    leaves = [x, cos.requires_grad_(), sin.requires_grad_()]
    torch.testing.assert_close(
        *(observe(f, leaves)[1] for f in (through_backend(by_slices), by_slices))
    )


def test_higher_derivatives_and_a_checkpoint(gpu):
    x, cos, sin = tensors(gpu, torch.float64, shape=(2, 3, 3, 16))

    def derivatives(function):
        y = checkpoint(function, x, cos, sin, use_reentrant=False)
        (first,) = torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(derivatives(through_backend(by_slices)), derivatives(by_slices))


def test_an_expanded_gradient(gpu):
    x, cos, sin = tensors(gpu, shape=(2, 3, 3, 16))
    functions = through_backend(by_slices), by_slices
    assert_equal(*(torch.autograd.grad(f(x, cos, sin).sum(), x) for f in functions))


def test_it_is_one_launch_each_way(simulator):
    x, cos, sin = tensors("cpu", shape=(2, 3, 3, 16))
    function, grad = through_backend(by_slices), torch.ones_like(x)
    function(x, cos, sin)
    with counting() as counts:
        torch.autograd.grad(function(x, cos, sin), x, grad)
    assert counts.launches == 2
