"""`torch_postops.infini`."""

import weakref

import pytest
import torch
from support import FLOATS, INTEGERS, assert_equal, each_dtype, small_integers

from torch_postops import infini

# Views of one buffer of 33 x 33 elements: the input and `out`.
VIEWS = {
    "scalar": lambda b: (b[0, 0], b[0, 1]),
    "empty": lambda b: (b[:0], b[1:1]),
    "strided": lambda b: (b[:6:2, ::3], b[10:21, :3].t()),
    "expanded_input": lambda b: (b[0].expand(4, 33), b[1:5]),
    "in_place": lambda b: (b, b),
    "transposed": lambda b: (b, b.t()),
    "shifted": lambda b: (b.view(-1)[:-1], b.view(-1)[1:]),
}


@each_dtype(FLOATS + INTEGERS)
@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_result_is_as_if_the_input_were_read_first(device, dtype, views):
    recorded = infini.Relu(*views(torch.empty(33, 33, device=device, dtype=dtype)))
    for relu in (recorded, infini.relu):
        buffer = small_integers(33, 33, device=device, dtype=dtype)
        expected = buffer.clone()
        x, out = views(buffer)
        views(expected)[1].copy_(x.relu())
        assert relu(x, out) is out
        assert_equal(buffer, expected)


def test_recording_writes_and_keeps_nothing(device):
    x = -torch.ones(3, device=device)
    op = infini.Relu(x, x)
    assert (x.tolist(), x._version) == ([-1] * 3, 0)
    reference = weakref.ref(x)
    del x
    assert reference() is None
    assert op(*torch.ones(2, 3, device=device)).tolist() == [1] * 3


@pytest.mark.parametrize("role", ["input", "out"])
@pytest.mark.parametrize(
    ("field", "error", "change"),
    [
        ("shape", ValueError, lambda t: t[:2]),
        ("strides", ValueError, torch.t),
        ("dtype", TypeError, torch.Tensor.double),
        ("device", ValueError, lambda t: t.to("meta")),
    ],
)
def test_tensor_that_does_not_match_the_record(device, role, field, error, change):
    tensors = {name: torch.ones(3, 3, device=device) for name in ("input", "out")}
    op = infini.Relu(**tensors)
    tensors[role] = change(tensors[role])
    with pytest.raises(error, match=f"^Relu: {role} must have the recorded {field}, .*, got "):
        op(**tensors)
    assert tensors["out"]._version == 0


@pytest.mark.parametrize("function", [infini.Relu, infini.relu])
@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "shape", lambda x: (x, x[:1])),
        (TypeError, "dtype", lambda x: (x, x.double())),
        (ValueError, "device", lambda x: (x, x.to("meta"))),
        (TypeError, "torch.bool", lambda x: (x.bool(), x.bool())),
        (ValueError, "share an address", lambda x: (x, x[0].expand(3, 3))),
        (TypeError, "dense", lambda x: (x.to_sparse(), x)),
        (TypeError, "input must be a tensor", lambda x: ([1.0], x)),
        (TypeError, "out must be a tensor", lambda x: (x, None)),
    ],
)
def test_what_infiniops_asserts_raises(function, error, message, arguments):
    with pytest.raises(error, match=message):
        function(*arguments(torch.ones(3, 3)))


def test_there_is_no_gradient():
    x, out = torch.ones(3, requires_grad=True), torch.zeros(3)
    op = infini.Relu(x, out)
    with pytest.raises(RuntimeError, match="autograd"):
        op(x, out)
    with torch.no_grad():
        assert op(x, out).tolist() == [1] * 3
