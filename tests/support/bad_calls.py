"""Calls that must be refused, for the tests of their exceptions and of their messages."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_postops import steps


class BadStep(NamedTuple):
    """`make` takes the input, of shape (2, 3, 4), and returns a step that cannot run on it."""

    error: type[Exception]
    make: Callable
    dtype: torch.dtype = torch.float32

    def input(self, device):
        return torch.full((2, 3, 4), 3, dtype=self.dtype, device=device)

    def chain(self, x):
        # The good step in front would show if anything were written early.
        return [steps.mul(2), self.make(x)]


BAD_SHAPES = {
    "no_broadcast": BadStep(ValueError, lambda x: steps.add(x.new_ones(3))),
    "higher_rank": BadStep(ValueError, lambda x: steps.add(x.new_ones(1, 2, 3, 4))),
    "empty_operand": BadStep(ValueError, lambda x: steps.mul(x.new_ones(0))),
    "wrong_length": BadStep(ValueError, lambda x: steps.add(x.new_ones(4), dim=1)),
    "dim_too_high": BadStep(ValueError, lambda x: steps.sub(x.new_ones(4), dim=3)),
    "dim_too_low": BadStep(ValueError, lambda x: steps.sub(x.new_ones(2), dim=-4)),
    "dim_on_a_matrix": BadStep(ValueError, lambda x: steps.add(x.new_ones(3, 4), dim=1)),
    "prelu_matrix": BadStep(ValueError, lambda x: steps.prelu(x.new_ones(3, 4))),
}

BAD_DTYPES = {
    "wider_matrix": BadStep(TypeError, lambda x: steps.add(x.float()), torch.bfloat16),
    "other_16_bits": BadStep(TypeError, lambda x: steps.add(x.half()), torch.bfloat16),
    "float64_matrix": BadStep(TypeError, lambda x: steps.mul(x[0].double())),
    "integer_operand": BadStep(TypeError, lambda x: steps.add(x.int())),
    "bool_operand": BadStep(TypeError, lambda x: steps.mul(x.bool())),
    "complex_operand": BadStep(TypeError, lambda x: steps.add(x[0, 0].cfloat())),
    "float_on_integers": BadStep(TypeError, lambda x: steps.add(x[0, 0].float()), torch.int32),
    "other_integers": BadStep(TypeError, lambda x: steps.add(x.short()), torch.int32),
    "gelu_on_integers": BadStep(TypeError, lambda x: steps.gelu(), torch.int32),
    "div_on_integers": BadStep(TypeError, lambda x: steps.div(2), torch.int64),
}

BAD_NUMBERS = {
    "fraction": BadStep(ValueError, lambda x: steps.mul(0.5), torch.int32),
    "fractional_alpha": BadStep(ValueError, lambda x: steps.add(x, alpha=1.5), torch.int32),
    "fractional_bound": BadStep(ValueError, lambda x: steps.clamp(max=2.5), torch.int16),
    "nan": BadStep(ValueError, lambda x: steps.add(torch.nan), torch.int32),
    "above_int8": BadStep(ValueError, lambda x: steps.add(128), torch.int8),
    "below_uint8": BadStep(ValueError, lambda x: steps.sub(-1), torch.uint8),
    "above_int64": BadStep(ValueError, lambda x: steps.add(2**63), torch.int64),
    "below_int64": BadStep(ValueError, lambda x: steps.add(-(2**63) - 1), torch.int64),
    "crossed_bounds": BadStep(ValueError, lambda x: steps.hardtanh(1.0, -1.0)),
}

BAD_TYPES = {
    "string_operand": BadStep(TypeError, lambda x: steps.add("1")),
    "list_operand": BadStep(TypeError, lambda x: steps.add([1.0])),
    "complex_number": BadStep(TypeError, lambda x: steps.mul(1j)),
    "tensor_bound": BadStep(TypeError, lambda x: steps.clamp(min=x)),
    "no_slope": BadStep(TypeError, lambda x: steps.leaky_relu(None)),
    "fractional_dim": BadStep(TypeError, lambda x: steps.add(x[0, 0], dim=2.0)),
    "name_of_a_step": BadStep(TypeError, lambda x: "relu"),
}

BAD_STEPS = BAD_SHAPES | BAD_DTYPES | BAD_NUMBERS | BAD_TYPES


def _leaf(x):
    return x.clone().requires_grad_()


def _inference_tensor(x):
    with torch.inference_mode():
        return x.clone()


def _view_made_without_grad(x):
    base = _leaf(x).clone()
    with torch.no_grad():
        return base[0]


def _in_place(x):
    return {"input": x, "inplace": True}


# From a float32 tensor of shape (4, 6), the arguments that each of the three functions refuses.
BAD_WRITES = {
    "inplace_and_out": (ValueError, lambda x: _in_place(x) | {"out": x + 1}),
    "out_shape": (ValueError, lambda x: {"input": x, "out": x.new_ones(6, 4)}),
    "out_broadcasts": (ValueError, lambda x: {"input": x[:1], "out": x + 1}),
    "out_empty": (ValueError, lambda x: {"input": x, "out": x.new_ones(0)}),
    "out_dtype": (TypeError, lambda x: {"input": x, "out": x.double()}),
    "out_expanded": (ValueError, lambda x: {"input": x, "out": x.new_ones(6).expand(4, 6)}),
    "out_windows": (ValueError, lambda x: {"input": x, "out": x.new_ones(9).unfold(0, 6, 1)}),
    "input_expanded": (ValueError, lambda x: _in_place(x[:1].expand(4, 6))),
    "input_windows": (ValueError, lambda x: _in_place(x.view(-1).unfold(0, 6, 2))),
    "out_with_trained_input": (RuntimeError, lambda x: {"input": _leaf(x), "out": x + 1}),
    "trained_out": (RuntimeError, lambda x: {"input": x, "out": _leaf(x) + 1}),
    "leaf": (RuntimeError, lambda x: _in_place(_leaf(x))),
    "view_of_a_leaf": (RuntimeError, lambda x: _in_place(_leaf(x)[1:])),
    "chunk": (RuntimeError, lambda x: _in_place(_leaf(x).clone().chunk(2)[0])),
    "view_made_without_grad": (RuntimeError, lambda x: _in_place(_view_made_without_grad(x))),
    "inference_tensor": (RuntimeError, lambda x: _in_place(_inference_tensor(x))),
}
