"""`torch_postops.infini`."""

import weakref

import pytest
import torch
from support import FLOATS, INTEGERS, assert_equal, each_dtype, small_integers
from support.gpu import captured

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


def test_the_arguments_that_infiniops_own_tests_pass(device):
    x, out = small_integers(2, 5, 5, device=device)
    stream = torch.cuda.current_stream().cuda_stream if device.type == "cuda" else 0
    for name in (device, device.type):
        assert infini.Relu.active_implementation_indices(name) == [0]
    assert infini.relu(x, out, stream=stream, implementation_index=0) is out
    assert_equal(out, x.relu())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"implementation_index": 1}, ValueError, "implementation_index must be 0, got 1"),
        ({"implementation_index": -1}, ValueError, "implementation_index must be 0, got -1"),
        ({"implementation_index": 0.0}, TypeError, "implementation_index must be an int"),
        ({"stream": None}, TypeError, "stream must be an int, got None"),
        ({"stream": False}, TypeError, "stream must be an int, got bool"),
        ({"stream": torch.Stream("cpu")}, TypeError, "stream must be an int, got Stream"),
        ({"stream": -8}, ValueError, "stream must be 0 or the address of a CUDA stream"),
        ({"stream": 1 << 64}, ValueError, "stream must be 0 or the address of a CUDA stream"),
    ],
)
def test_a_bad_option_writes_nothing(device, options, error, message):
    x = -torch.ones(3, device=device)
    with pytest.raises(error, match=f"^relu: {message}"):
        infini.relu(x, x, **options)
    assert x.tolist() == [-1] * 3


def test_a_cpu_tensor_has_no_stream():
    x = -torch.ones(3)
    with pytest.raises(ValueError, match="stream must be 0 for tensors on cpu, got 4096"):
        infini.relu(x, x, stream=4096)
    assert x.tolist() == [-1] * 3


def test_a_device_that_is_not_a_name():
    with pytest.raises(TypeError, match=r"device must be a string or a torch\.device, got None"):
        infini.Relu.active_implementation_indices(None)


@pytest.mark.parametrize("views", ["in_place", "transposed"])
@pytest.mark.parametrize("way", ["argument", "current", "argument when compiled"])
def test_it_runs_on_the_chosen_stream(cuda, views, way):
    """The input arrives late on that stream, so a kernel on any other would read zeros."""
    values, buffer = small_integers(33, 33, device=cuda), torch.zeros(33, 33, device=cuda)
    (x, out), side, current = VIEWS[views](buffer), torch.cuda.Stream(), torch.cuda.current_stream()

    def on_side(x, out, stream):
        return infini.relu(x, out, stream=stream)

    def on_current(x, out, stream):
        with torch.cuda.stream(side):
            return infini.relu(x, out)

    call = on_current if way == "current" else on_side
    if way == "argument when compiled":
        torch.compiler.reset()
        call = torch.compile(call, backend="aot_eager")
    torch.cuda.synchronize()
    # Loading a kernel or growing the memory pool would wait for the stream, and hide a race.
    call(x, out, side.cuda_stream)
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        buffer.copy_(values)
    assert call(x, out, side.cuda_stream) is out
    assert torch.cuda.current_stream() == current
    torch.cuda.synchronize()
    assert_equal(out, values.relu())


def test_a_graph_captures_a_call_on_its_stream(cuda):
    x, out = torch.zeros(2, 33, device=cuda)
    replay = captured(lambda: [infini.relu(x, out, stream=torch.cuda.current_stream().cuda_stream)])
    x.copy_(small_integers(33, device=cuda))
    assert_equal(replay(), [x.relu()])


def test_an_error_leaves_the_current_stream_as_it_was(cuda):
    x, side, current = -torch.ones(3, device=cuda), torch.cuda.Stream(), torch.cuda.current_stream()
    with pytest.raises(ValueError, match="shape"):
        infini.relu(x, x[:1], stream=side.cuda_stream)
    assert torch.cuda.current_stream() == current
    torch.cuda.synchronize()
    assert x.tolist() == [-1] * 3
