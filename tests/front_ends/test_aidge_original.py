"""The same code on Aidge's own Python package and on ours must see the same things."""

import pytest
import torch
from support import assert_same_bits, each_dtype

from torch_postops import aidge

original = pytest.importorskip("aidge_core")
pytest.importorskip("aidge_backend_cpu")
np = pytest.importorskip("numpy")

pytestmark = pytest.mark.usefixtures("own_aidge_registries")
each_kind = pytest.mark.parametrize("kind", ["LeakyReLU", "ReLU"])


def tensor(api, x):
    return x if api is aidge else original.Tensor(x.numpy())


def dims(t):
    return list(t.shape) if isinstance(t, torch.Tensor) else t.dims


def forward(api, op, x):
    op.associate_input(0, tensor(api, x))
    dtype = str(x.dtype).removeprefix("torch.")
    op.set_datatype(getattr(torch if api is aidge else original.dtype, dtype))
    op.set_backend("cpu")
    op.forward()
    y = op.get_output(0)
    return y if api is aidge else torch.from_numpy(np.array(y))


def on_both(script):
    return script(aidge), script(original)


@each_dtype([torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1,), (1000,), (2, 3, 5, 7)], ids=str)
@pytest.mark.parametrize("arguments", [(), (0.1,), (2.0,), (-0.3,)], ids=str)
def test_leaky_relu_values(dtype, shape, arguments):
    x = torch.randn(shape, dtype=dtype)
    assert_same_bits(
        *on_both(lambda api: forward(api, api.LeakyReLU(*arguments).get_operator(), x))
    )


@pytest.mark.parametrize("slope", [0.0, 0.1])
def test_leaky_relu_special_values(slope):
    x = torch.tensor([-torch.inf, -0.0, 0.0, torch.inf, torch.nan])
    assert_same_bits(*on_both(lambda api: forward(api, api.LeakyReLUOp(slope), x)))


@each_dtype([torch.float32, torch.float64, torch.int32])
def test_relu_values(dtype):
    x = (100 * torch.randn(3, 4, 5)).to(dtype)
    assert_same_bits(*on_both(lambda api: forward(api, api.ReLUOp(), x)))


@each_kind
def test_description_and_life_cycle(kind):
    def script(api):
        cls, node = getattr(api, f"{kind}Op"), getattr(api, kind)()
        op = node.get_operator()
        seen = [cls.Type, cls.get_inputs_name(), cls.get_outputs_name(), isinstance(op, cls)]
        seen += [node.name(), node.type(), op.type(), op.nb_inputs(), op.nb_outputs()]
        seen += [op.backend(), op.get_input(0), "cpu" in getattr(api, f"get_keys_{kind}Op")()]
        node.set_name("act")
        forward(api, op, torch.ones(2))
        twin = node.clone()
        twin_op = twin.get_operator()
        return [*seen, op.backend(), twin.name(), twin_op.backend(), twin_op.get_input(0)]

    ours, theirs = on_both(script)
    assert ours == theirs


def test_attributes():
    def script(api):
        op = api.LeakyReLU(negative_slope=0.1, name="act").get_operator()
        twin = op.clone()
        op.attr.negative_slope = 0.3
        seen = [op.attr.get_attr("negative_slope"), twin.attr.negative_slope]
        op.attr.set_attr("negative_slope", 0.7)
        return [*seen, op.attr.negative_slope, forward(api, op, -torch.ones(1)).item()]

    ours, theirs = on_both(script)
    assert ours == theirs


@pytest.mark.parametrize("api", [aidge, original], ids=["ours", "original"])
def test_errors_are_of_the_same_type(api):
    op = api.LeakyReLUOp(0.1)
    for error, call in [
        (TypeError, api.LeakyReLUOp),
        (AttributeError, lambda: op.attr.slope),
        (AttributeError, lambda: op.attr.get_attr("slope")),
        (RuntimeError, lambda: op.set_backend("unknown")),
        (RuntimeError, op.forward),
        (RuntimeError, op.forward_dims),
        (TypeError, lambda: op.forward_dims("no")),
        (TypeError, lambda: op.set_impl("cpu")),
        (TypeError, lambda: op.set_impl(api.OperatorImpl)),
    ]:
        with pytest.raises(error):
            call()


def test_users_backend():
    def script(api):
        class Identity(api.OperatorImpl):
            def forward(self):
                op = self.get_operator()
                op.set_output(0, op.get_input(0))

        api.register_LeakyReLUOp(key, Identity)
        op = api.LeakyReLUOp(0.5)
        op.associate_input(0, tensor(api, x))
        op.set_backend(key)
        op.forward()
        return key in api.get_keys_LeakyReLUOp(), np.asarray(op.get_output(0)).tolist()

    # Aidge takes only a key that its tensors have a backend for.
    key, x = "export_serialize", torch.tensor([-2.0, 3.0])
    assert on_both(script) == ((True, [-2, 3]),) * 2


@each_kind
def test_lists_of_inputs_and_outputs(kind):
    def script(api):
        op = getattr(api, kind)().get_operator()
        seen = [op.get_inputs(), len(op.get_outputs())]
        forward(api, op, torch.tensor([-2.0, 3.0]))
        for get_all, get_one in [(op.get_inputs, op.get_input), (op.get_outputs, op.get_output)]:
            get_all().clear()
            seen.append([(t is get_one(0), np.asarray(t).tolist()) for t in get_all()])
        return seen

    ours, theirs = on_both(script)
    assert ours == theirs


@each_kind
@pytest.mark.parametrize("options", [{}, {"allow_data_dependency": True}], ids=str)
def test_forward_dims(kind, options):
    def script(api):
        op = getattr(api, kind)().get_operator()
        seen = [op.dims_forwarded()]
        for shape in [(2, 3), (4,), (), (1, 2, 3, 4)]:
            op.associate_input(0, tensor(api, torch.ones(shape)))
            seen += [op.dims_forwarded(), op.forward_dims(**options), op.dims_forwarded()]
            seen.append(dims(op.get_output(0)))
        return [*seen, op.clone().dims_forwarded(), dims(op.clone().get_output(0))]

    ours, theirs = on_both(script)
    assert ours == theirs


@each_kind
def test_forward_dims_keeps_an_output_of_the_right_shape(kind):
    def script(api):
        op = getattr(api, kind)().get_operator()
        op.set_output(0, tensor(api, torch.tensor([7.0, 8.0])))
        seen = [op.dims_forwarded()]
        op.associate_input(0, tensor(api, torch.ones(2)))
        seen += [op.dims_forwarded(), op.forward_dims()]
        return [*seen, np.asarray(op.get_output(0)).tolist()]

    assert on_both(script) == ([False, True, True, [7, 8]],) * 2


@each_kind
def test_forward_also_forwards_the_dims(kind):
    def script(api):
        op = getattr(api, kind)().get_operator()
        forward(api, op, torch.ones(2, 3))
        return op.dims_forwarded(), dims(op.get_output(0))

    assert on_both(script) == ((True, [2, 3]),) * 2


@each_kind
def test_get_impl_and_set_impl(kind):
    def script(api):
        class Constant(api.OperatorImpl):
            def forward(self):
                self.get_operator().set_output(0, tensor(api, torch.tensor([7.0, 8.0])))

        op = getattr(api, kind)().get_operator()
        seen = [op.get_impl()]
        forward(api, op, torch.tensor([-2.0, 3.0]))
        built_in = op.get_impl()
        seen += [isinstance(built_in, api.OperatorImpl), built_in.get_operator() is op]
        for impl in (built_in, Constant(op), built_in):
            op.set_impl(implementation=impl)
            op.forward()
            seen += [op.get_impl() is impl, op.backend(), np.asarray(op.get_output(0)).tolist()]
            twin = op.clone()
            seen += [twin.backend(), twin.get_impl() is None, twin.get_impl() is impl]
        op.set_impl(None)
        with pytest.raises(RuntimeError):
            op.forward()
        return [*seen, op.get_impl(), op.backend()]

    ours, theirs = on_both(script)
    assert ours == theirs
