"""The front ends in one graph. Layers and products are compiled in test_twin_networks.py."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, freshly_compiled, randn, small_integers, with_gradients
from support.arm_formulas import FORMULAS, act

import torch_postops as tp
from torch_postops import aidge, arm, infini, steps

pytestmark = pytest.mark.slow


def test_arm_lists_compile(device):
    plan = arm.PostOpList()
    plan.push_back_op(arm.PostOpEltwiseAdd, "skip", 1, arm.ConvertPolicy.SATURATE)
    plan.get_list().append(act("LINEAR", 2, 1))
    layer = tp.nn.FusedPostOps(arm.transform_post_op_list_arguments(plan, lambda _: steps.INPUT))

    def function(x):
        bound = arm.transform_post_op_list_arguments(plan, lambda _: x)
        each = [tp.fused_postops(x, [act(name, 2.0, 0.5)]) for name in FORMULAS]
        return [tp.fused_postops(x, bound), layer(x, x), *each]

    x = randn(9, device=device).abs()
    expected = [4 * x + 1, 4 * x + 1, *(formula(x, 2.0, 0.5) for formula in FORMULAS.values())]
    torch.testing.assert_close(freshly_compiled(function, "eager")(x), expected)


@pytest.mark.usefixtures("own_aidge_registries")
def test_compiled_node_follows_its_operator(device):
    class Cubing(aidge.OperatorImpl):
        def forward(self):
            self.get_operator().set_output(0, self.get_operator().get_input(0) ** 3)

    aidge.register_LeakyReLUOp("cubing", Cubing)
    node, x = aidge.LeakyReLU(0.5), small_integers(9, device=device, grad=True)
    op, function = node.get_operator(), freshly_compiled(node)
    for backend, slope, expected in [
        (device.type, 0.5, F.leaky_relu(x, 0.5)),
        (device.type, 0.25, F.leaky_relu(x, 0.25)),
        ("cubing", 0.25, x**3),
    ]:
        op.set_backend(backend, device.index or 0)
        op.attr.negative_slope = slope
        assert_equal(with_gradients(function(x), [x]), with_gradients(expected, [x]))
    assert (op.get_input(0), op.get_output(0)) == (None, None)


def test_infini_relu_compiles(device):
    x = randn(5, 5, device=device)
    expected, op = x.relu().t(), infini.Relu(x, x.t())
    freshly_compiled(lambda x: op(x, x.t()))(x)
    assert_equal(x, expected)
    y = randn(5, 5, device=device)
    freshly_compiled(lambda y, x: infini.relu(y, x, stream=0, implementation_index=0))(y, x)
    assert_equal(x, y.relu())
