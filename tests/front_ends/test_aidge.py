"""`torch_postops.aidge`. The comparison with Aidge itself is in test_aidge_original.py."""

import copy
import pickle
import re
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, assert_relu_bits, assert_same_bits, randn, with_gradients
from support.saved_layers import DIRECTORY

from torch_postops import aidge

pytestmark = pytest.mark.usefixtures("own_aidge_registries")

each_node = pytest.mark.parametrize(
    ("make", "formula"),
    [(lambda: aidge.LeakyReLU(0.3), lambda x: F.leaky_relu(x, 0.3)), (aidge.ReLU, F.relu)],
    ids=["LeakyReLU", "ReLU"],
)


class Doubling(aidge.OperatorImpl):
    def forward(self):
        op = self.get_operator()
        op.set_output(0, 2 * op.get_input(0))


def register(op, key, cls):
    getattr(aidge, f"register_{op.type()}Op")(key, cls)


@each_node
def test_node_and_operator_train(backend, device, make, formula):
    x = randn(4, 9, device=device, grad=True)
    x.data[0, :3] = torch.tensor([float("nan"), -0.0, 0.0])
    expected = with_gradients(formula(x), [x])
    node = make()
    assert_equal(with_gradients(node(x), [x]), expected)
    op = node.get_operator()
    assert op.backend() == ""
    op.set_backend(device.type, device.index or 0)
    op.associate_input(0, x)
    op.forward()
    if formula is F.relu:
        assert_relu_bits(op.get_output(0), expected[0], backend)
    else:
        assert_same_bits(op.get_output(0), expected[0])
    assert_equal(with_gradients(op.get_output(0), [x]), expected)


@pytest.mark.parametrize("key", ["", "cpu", "doubling"])
def test_node_keeps_no_tensor(key):
    aidge.register_ReLUOp("doubling", Doubling)
    node, held = aidge.ReLU(), torch.ones(1)
    op = node.get_operator()
    if key:
        op.set_backend(key)
    op.set_input(0, held)
    x = torch.ones(3)
    y = node(x)
    references = [weakref.ref(x), weakref.ref(y)]
    del x, y
    assert [reference() for reference in references] == [None, None]
    assert op.get_input(0) is held
    assert op.get_output(0) is None


def test_node_is_a_module():
    node = aidge.LeakyReLU(0.1, "act")
    assert node.type(torch.float64) is node
    assert torch.nn.Sequential(node).type(torch.float64)[0].type() == "LeakyReLU"
    assert repr(node) == "Node(LeakyReLUOp(negative_slope=0.1), name='act')"
    assert repr(aidge.ReLU()) == "Node(ReLUOp())"
    assert node(torch.empty(2, 3, device="meta")).shape == (2, 3)


def test_names_from_the_cpp_api():
    op = aidge.LeakyReLU_Op(1)
    assert type(op) is aidge.LeakyReLUOp
    assert (op.nb_data(), op.nb_param()) == (1, 0)


@pytest.mark.parametrize(
    "key", [aidge.LeakyReLUAttr.NegativeSlope, "NegativeSlope", "negative_slope"]
)
def test_attribute_by_each_key(key):
    node = aidge.LeakyReLU()
    op = node.get_operator()
    for owner, slope in [(op, 0.1), (op.attr, -0.7)]:
        owner.set_attr(key, slope)
        rounded = torch.tensor(slope).item()
        assert owner.get_attr(key) == op.attr.negative_slope == rounded
        assert node(torch.tensor(-1.0, dtype=torch.float64)).item() == -rounded


def test_datatype_is_the_outputs():
    node, x = aidge.ReLU(), torch.tensor([-1, 2], dtype=torch.int8)
    op = node.get_operator()
    op.set_backend("cpu")
    op.set_input(0, x)
    op.forward()
    assert_equal(op.get_output(0), x.relu())
    op.set_datatype(torch.float16)
    assert_equal([op.get_output(0), node(x)], [x.relu().half()] * 2)
    assert op.get_input(0).dtype == torch.int8


def test_backend_puts_the_output_on_its_device(cuda):
    op, x = aidge.ReLUOp(), torch.tensor([-1.0, 2.0])
    op.set_input(0, x)
    op.set_backend("cuda", cuda.index)
    op.forward()
    assert_equal(op.get_output(0), x.relu().to(cuda))
    op.set_backend("cpu")
    assert_equal(op.get_output(0), x.relu())
    with pytest.raises(ValueError, match="device"):
        op.set_backend("cuda", torch.cuda.device_count())


@pytest.mark.parametrize("clone", [copy.copy, lambda op: op.clone()])
def test_clone(clone):
    aidge.register_LeakyReLUOp("doubling", Doubling)
    op = aidge.LeakyReLUOp(0.5)
    op.set_backend("doubling")
    op.set_input(0, torch.ones(2, requires_grad=True))
    op.forward()
    twin = clone(op)
    assert (twin.backend(), twin.get_input(0)) == ("doubling", None)
    assert not twin.get_output(0).requires_grad
    assert twin.get_output(0).add_(1).tolist() == [3, 3]
    twin.set_input(0, torch.full((2,), 5.0))
    twin.forward()
    assert (op.get_output(0).tolist(), twin.get_output(0).tolist()) == ([2, 2], [10, 10])


@each_node
def test_users_backend(device, make, formula):
    node, x = make(), randn(5, device=device, grad=True)
    op = node.get_operator()
    register(op, "doubling", Doubling)
    built_in = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    keys = sorted([aidge.get_keys_LeakyReLUOp(), aidge.get_keys_ReLUOp()])
    assert keys == [built_in, [*built_in, "doubling"]]
    op.set_backend("doubling")
    assert_equal(with_gradients(node(x), [x]), with_gradients(2 * x, [x]))
    op.set_backend(device.type, device.index or 0)
    assert_equal(node(x), formula(x))
    # With no backend set, a node follows the registry's entry for the input's device.
    register(op, device.type, Doubling)
    assert_equal(make()(x), 2 * x)


@each_node
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)], ids=str)
def test_forward_dims_describes_what_forward_gives(device, make, formula, shape):
    op, x = make().get_operator(), torch.randn(shape, device=device, requires_grad=True)
    op.set_input(0, x)
    assert op.get_inputs()[0] is x
    assert op.get_outputs() == [None]
    assert op.forward_dims()
    assert_equal(op.get_outputs(), [torch.zeros_like(x)])
    op.set_backend(device.type, device.index or 0)
    op.forward()
    assert op.forward_dims()
    assert_equal(with_gradients(op.get_output(0), [x]), with_gradients(formula(x), [x]))


def test_forward_dims_follows_the_datatype_and_the_backend():
    op, old = aidge.ReLUOp(), torch.ones(5)
    op.set_output(0, old)
    op.set_input(0, torch.empty(2, 3, device="meta"))
    op.set_backend("cpu")
    op.set_datatype(torch.float16)
    op.forward_dims()
    assert_equal(op.get_output(0), torch.zeros(2, 3, dtype=torch.float16))
    assert_equal(old, torch.ones(5))


@each_node
def test_a_node_runs_the_implementation_that_was_set(device, make, formula):
    node, x = make(), randn(5, device=device, grad=True)
    op = node.get_operator()
    op.set_backend("cpu")
    op.set_impl(Doubling(op))
    for twin in (node, copy.deepcopy(node), pickle.loads(pickle.dumps(node))):
        assert_equal(with_gradients(twin(x), [x]), with_gradients(2 * x, [x]))
    op.set_impl(None)
    assert_equal(node(x), formula(x))


def test_an_implementation_brings_its_device_back(cuda):
    node, x = aidge.ReLU(), torch.tensor([-1.0, 2.0])
    op = node.get_operator()
    op.set_backend("cuda", cuda.index)
    on_gpu = op.get_impl()
    op.set_backend("cpu")
    op.set_impl(on_gpu)
    assert op.backend() == "cuda"
    assert_equal(node(x), x.relu().to(cuda))


def test_the_implementation_of_an_old_pickle_can_be_put_back():
    node = pickle.loads((DIRECTORY / "aidge_leaky_relu.pickle").read_bytes())
    op, x = node.get_operator(), torch.tensor([-4.0, 4.0])
    built_in = op.get_impl()
    op.set_impl(Doubling(op))
    assert (op.backend(), node(x).tolist()) == ("", [-8, 8])
    op.set_impl(built_in)
    assert (op.backend(), node(x).tolist()) == ("cpu", [-1, 4])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_has_no_dims_to_forward():
    op = aidge.ReLUOp()
    op.set_input(0, torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))
    with pytest.raises(TypeError, match="forward_dims needs one shape"):
        op.forward_dims()
    assert not op.dims_forwarded()


def test_implementation_that_sets_no_output():
    aidge.register_ReLUOp("idle", type("Idle", (aidge.OperatorImpl,), {"forward": lambda _: None}))
    node = aidge.ReLU()
    node.get_operator().set_backend("idle")
    with pytest.raises(RuntimeError, match=r"Idle\.forward did not call set_output"):
        node(torch.ones(1))
    assert node.get_operator().get_input(0) is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda op: op.set_backend("npu"), RuntimeError, r"\['cpu'.*got 'npu'"),
        (lambda op: op.set_backend(None), TypeError, "backend must be a string"),
        (lambda op: op.set_backend("cpu", -1), ValueError, "device .*got -1"),
        (lambda op: op.set_backend("cpu", "0"), TypeError, "device must be an int"),
        (lambda op: op.forward(), RuntimeError, "needs an input"),
        (lambda op: (op.set_input(0, torch.ones(1)), op.forward()), RuntimeError, "a backend"),
        (lambda op: op.forward_dims(), RuntimeError, "forward_dims needs an input"),
        (lambda op: op.forward_dims("no"), TypeError, "allow_data_dependency must be a bool"),
        (lambda op: op.set_impl(Doubling), TypeError, "instance of OperatorImpl .*got type"),
        (lambda op: op.set_impl(Doubling(op.clone())), ValueError, "made for this operator"),
        (lambda op: op.get_attr("slope"), AttributeError, "got 'slope'"),
        (lambda op: op.attr.set_attr("slope", 1), AttributeError, "got 'slope'"),
        (lambda op: setattr(op.attr, "slope", 1), AttributeError, "'slope'"),
        (lambda op: aidge.ReLUOp().get_attr("negative_slope"), AttributeError, "negative_slope"),
        (lambda op: op.set_attr("negative_slope", "1"), TypeError, "negative_slope .*got str"),
        (lambda op: op.set_attr("negative_slope", 1e39), ValueError, "must fit float32"),
        (lambda op: op.get_input(1), IndexError, "input .*got 1"),
        (lambda op: op.set_output(-1, torch.ones(1)), IndexError, "output .*got -1"),
        (lambda op: op.associate_input(0, [1.0]), TypeError, "input must be a tensor"),
        (lambda op: op.set_datatype("float32"), TypeError, "dtype must be a torch.dtype"),
        (lambda op: aidge.ReLU(0.1), TypeError, "name must be a string"),
        (lambda op: aidge.Node("ReLU"), TypeError, "op must be"),
        (lambda op: aidge.register_ReLUOp("mine", object), TypeError, "subclass of OperatorImpl"),
        (lambda op: aidge.register_ReLUOp(Doubling, "mine"), TypeError, "key must be a string"),
        (lambda op: aidge.register_ReLUOp("", Doubling), ValueError, "key must not be empty"),
    ],
)
def test_wrong_argument_is_named_and_changes_nothing(call, error, message):
    op = aidge.LeakyReLUOp(0.5)
    with pytest.raises(error, match=message):
        call(op)
    assert (op.backend(), op.attr.negative_slope, op.get_output(0)) == ("", 0.5, None)
    assert op.get_impl() is None


def test_imports_point_one_way():
    """Each module may import those before it."""
    order = ["_attributes", "_tensors", "_registry", "_operators", "_node", "__init__"]
    for path in Path(aidge.__file__).parent.glob("*.py"):
        used = re.findall(r"from torch_postops\.aidge\.(\w+)", path.read_text())
        assert set(used) <= set(order[: order.index(path.stem)]), path
