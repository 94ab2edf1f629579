"""`torch_postops.arm`, against the formulas of Arm's documentation."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import INTEGERS, assert_equal, each_dtype, oracle, randn, with_gradients
from support.arm_formulas import FORMULAS, act
from support.formulas import Call, build

import torch_postops as tp
from torch_postops import arm, steps
from torch_postops.arm import ActivationFunction as Function
from torch_postops.arm import (
    ActivationLayerInfo,
    PostOpAct,
    PostOpEltwiseAdd,
    PostOpEltwisePRelu,
    PostOpList,
    PostOpType,
)

WRAP, SATURATE = arm.ConvertPolicy.WRAP, arm.ConvertPolicy.SATURATE


def prelu(x, alpha):
    return torch.where(x > 0, x, alpha * x)


def list_of(*post_ops):
    result = PostOpList()
    result.get_list().extend(post_ops)
    return result


def test_enums():
    assert [(f.name, f.value) for f in Function] == [(name, n) for n, name in enumerate(FORMULAS)]
    assert ActivationLayerInfo.ActivationFunction is Function
    assert [kind.name for kind in PostOpType] == ["Activation", "Eltwise_Add", "Eltwise_PRelu"]


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("parameters", [(2.1, -1.3), (-0.5, 0.7), ()], ids=str)
def test_activation(device, name, parameters):
    x = torch.cat([3 * torch.randn(200), torch.tensor([21.0, -21.0, 45.0])]).double().to(device)
    x = (x.abs() if name == "SQRT" else x).requires_grad_()
    torch.testing.assert_close(
        with_gradients(tp.fused_postops(x, [act(name, *parameters)]), [x]),
        with_gradients(FORMULAS[name](x, *(parameters or (0, 0))), [x]),
        rtol=1e-12,
        atol=1e-12,
    )


def test_activation_layer_info():
    def read(info):
        return info.activation(), info.a(), info.b(), info.enabled()

    assert read(ActivationLayerInfo()) == (Function.IDENTITY, 0, 0, False)
    assert read(ActivationLayerInfo(Function.LOGISTIC)) == (Function.LOGISTIC, 0, 0, True)
    assert read(ActivationLayerInfo(Function.TANH, b=2.0)) == (Function.TANH, 0, 2, True)
    x = torch.randn(5)
    assert_equal(tp.fused_postops(x, [PostOpAct(ActivationLayerInfo())]), x)


B, M, N, K = 2, 37, 51, 23


@pytest.mark.parametrize(
    ("scaled", "cls", "shape", "position", "formula"),
    [
        (True, PostOpEltwiseAdd, (B, 1, 1), 0, torch.add),
        (False, PostOpEltwiseAdd, (1, 1, N), 1, torch.add),
        (True, PostOpEltwisePRelu, (1, M, N), 0, prelu),
        (True, PostOpEltwisePRelu, (B, M, N), 1, lambda v, t: prelu(t, v)),
    ],
    ids=["act_add_act", "add_act", "act_prelu_act", "act_swapped_prelu_act"],
)
@each_dtype([torch.float32, torch.float16])
def test_arms_validation_chains(device, dtype, scaled, cls, shape, position, formula):
    shapes = [(B, M, K), (N, K), (N,), shape]
    leaves = [randn(*s, device=device, dtype=dtype, grad=True) for s in shapes]
    x, weight, bias, argument = leaves
    post_ops = PostOpList()
    if scaled:
        post_ops.push_back_op(PostOpAct, ActivationLayerInfo(Function.LINEAR, 0.5, 0.0))
    post_ops.push_back_op(cls, argument, position, SATURATE)
    post_ops.push_back_op(PostOpAct, ActivationLayerInfo(Function.RELU, 2.1, 1.3))

    v = F.linear(x, weight, bias).double()
    expected = formula(v * (0.5 if scaled else 1), argument.double()).relu().to(dtype)
    found = tp.linear(x, weight, bias, post_ops=post_ops)
    torch.testing.assert_close(found, expected)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(
        *(with_gradients(y, leaves) for y in (found, expected)), rtol=tolerance, atol=tolerance
    )


def test_meta_tensors_validate():
    def validate(*shape):
        x, weight, addend = (torch.empty(s, device="meta") for s in [(2, 1, 5), (18, 5), shape])
        post_ops = list_of(act("LINEAR", 0.5), PostOpEltwiseAdd(addend, 1, WRAP))
        return tp.linear(x, weight, post_ops=post_ops)

    assert validate(2, 1, 18).shape == (2, 1, 18)
    with pytest.raises(ValueError, match=r"^linear: step 1 .*enlarging.*got \(2, 2, 18\)"):
        validate(2, 2, 18)


@each_dtype(INTEGERS)
@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(
    ("cls", "policy"),
    [
        (PostOpEltwiseAdd, WRAP),
        (PostOpEltwiseAdd, SATURATE),
        (PostOpEltwisePRelu, WRAP),
        (PostOpEltwisePRelu, SATURATE),
    ],
    ids=["add_wrap", "add_saturate", "prelu_wrap", "prelu_saturate"],
)
def test_policy_on_integers(device, dtype, position, cls, policy):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = [n for n in (low, low + 1, low // 2, -3, -1, 0, 1, 3, high) if n >= low]

    def exact(*pair):
        first, second = pair[::-1] if position else pair
        n = first + second if cls is PostOpEltwiseAdd else first if first > 0 else first * second
        return min(max(n, low), high) if policy is SATURATE else (n - low) % (high - low + 1) + low

    argument = torch.tensor(values, dtype=dtype, device=device)
    x = argument[:, None].repeat(1, len(values))
    found = tp.fused_postops(x, [cls(argument, position, policy)])
    assert found.tolist() == [[exact(v, t) for t in values] for v in values]


def test_prelu_argument_lies_along_the_last_dimension(device):
    x, alpha = randn(3, 3, 3, device=device), randn(3, device=device)
    assert_equal(tp.fused_postops(x, [PostOpEltwisePRelu(alpha, 0, WRAP)]), prelu(x, alpha))


def test_post_ops_mix_with_steps_in_every_form(device):
    x = torch.arange(-3.0, 3.0, device=device)
    chain = (steps.add(1), act("LINEAR", 2, 3), PostOpEltwiseAdd(x, 0, WRAP), steps.abs())
    expected, out = ((x + 1) * 2 + 3 + x).abs(), torch.empty_like(x)
    assert tp.fused_postops(x, chain, out=out) is out
    assert tp.fused_postops(x, chain, inplace=True) is x
    assert_equal([out, x], [expected, expected])


def test_limit_and_positions_count_entries():
    x = torch.zeros(3)
    assert tp.fused_postops(x, list_of(*[act("LINEAR", 1, 1)] * 32)).tolist() == [32] * 3
    with pytest.raises(ValueError, match="at most 32 entries, got 33"):
        tp.fused_postops(x, list_of(*[act("IDENTITY")] * 33))
    lead = [act("TANH", 1, 1), act("IDENTITY"), act("LINEAR")]
    with pytest.raises(ValueError, match=r"^fused_postops: step 3 \(mul\): "):
        tp.fused_postops(x, [*lead, steps.mul(torch.ones(4))], inplace=True)
    with pytest.raises(TypeError, match=r"step 3 \(PostOpEltwiseAdd\('skip', 0, WRAP\)\): .*str"):
        tp.fused_postops(x, [*lead, PostOpEltwiseAdd("skip", 0, WRAP)], inplace=True)
    with pytest.raises(TypeError, match=r"step 1 \(PostOpAct.*TANH.*must be floating"):
        tp.fused_postops(x.int(), [act("LINEAR", 2, 1), act("TANH", 1, 1)])
    assert x._version == 0


@pytest.mark.parametrize(
    ("cls", "kind"),
    [(PostOpEltwiseAdd, PostOpType.Eltwise_Add), (PostOpEltwisePRelu, PostOpType.Eltwise_PRelu)],
)
@pytest.mark.parametrize("clone", [copy.copy, lambda post_op: post_op.clone()])
def test_clone_is_shallow(cls, kind, clone):
    argument = object()
    post_op = cls(argument, 1, SATURATE)
    twin = clone(post_op)
    assert twin is not post_op
    assert (type(twin), twin.type(), twin.prev_dst_pos(), twin.policy()) == (cls, kind, 1, SATURATE)
    assert (twin.arguments(), twin.arity()) == ([argument], 1)


def test_list_and_its_helpers():
    info = ActivationLayerInfo(Function.RELU)
    post_ops = PostOpList()
    assert post_ops.size() == post_ops.total_num_arguments() == 0
    post_ops.push_back_op(PostOpEltwisePRelu[str], "alpha", 1, SATURATE)
    post_ops.push_back_op(PostOpAct, info)
    post_ops.push_back_op(PostOpEltwiseAdd, "addend", 0, WRAP)
    assert (post_ops.size(), len(post_ops), post_ops.total_num_arguments()) == (3, 3, 2)
    assert list(post_ops) == post_ops.get_list()

    transformed = arm.transform_post_op_list_arguments(post_ops, len)
    for twin, arguments in [(copy.copy(post_ops), ["alpha", "addend"]), (transformed, [5, 6])]:
        first, second, third = twin
        assert not set(twin) & set(post_ops)
        assert [op.arguments() for op in twin] == [arguments[:1], [], arguments[1:]]
        assert [op.prev_dst_pos() for op in twin] == [1, 0, 0]
        assert (first.policy(), second.act_info(), third.policy()) == (SATURATE, info, WRAP)
        assert arm.get_post_op_sequence(twin) == [
            PostOpType.Eltwise_PRelu,
            PostOpType.Activation,
            PostOpType.Eltwise_Add,
        ]


class Foreign(arm.IPostOp):
    def prev_dst_pos(self):
        return 0

    def type(self):
        return PostOpType.Activation

    def arguments(self):
        return []


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: PostOpEltwiseAdd(0, 2, WRAP), ValueError, "prev_dst_pos must be 0 or 1, got 2"),
        (lambda: PostOpEltwisePRelu(0, -1, WRAP), ValueError, "^PostOpEltwisePRelu: prev_dst_pos"),
        (lambda: PostOpEltwiseAdd(0, WRAP, 0), TypeError, "prev_dst_pos must be an int"),
        (lambda: PostOpEltwiseAdd(0, 0, "WRAP"), TypeError, "policy .*ConvertPolicy.*'WRAP'"),
        (lambda: PostOpAct(Function.RELU), TypeError, "act_info .*ActivationLayerInfo"),
        (lambda: ActivationLayerInfo("RELU"), TypeError, "f .*ActivationFunction"),
        (lambda: ActivationLayerInfo(a=1.0), TypeError, "f .*got None"),
        (lambda: act("LINEAR", 1, torch.ones(1)), TypeError, "b must be a real number"),
        (lambda: PostOpList().push_back_op(act("RELU")), TypeError, "cls must be a subclass"),
        (lambda: arm.get_post_op_sequence([steps.relu()]), TypeError, "post-op 0 .*IPostOp"),
        (lambda: arm.get_post_op_sequence(None), TypeError, "post_ops .*got None"),
        (arm.IPostOp, TypeError, "abstract"),
        (lambda: tp.fused_postops(torch.ones(1), [Foreign()]), TypeError, "got Foreign"),
        (lambda: arm.transform_post_op_list_arguments([Foreign()], id), TypeError, "got Foreign"),
    ],
)
def test_wrong_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("cls", [PostOpEltwiseAdd, PostOpEltwisePRelu])
def test_assigning_to_an_argument_rebinds_that_post_op_alone(cls):
    x, post_op = -torch.ones(2), cls("later", 0, SATURATE)
    twin = post_op.clone()
    post_op.arguments()[0] = torch.full((2,), 3.0)
    assert tp.fused_postops(x, [post_op]).tolist() == [2 if cls is PostOpEltwiseAdd else -3] * 2
    assert twin.arguments() == ["later"]
    post_op.arguments().clear()
    with pytest.raises(ValueError, match=r"arguments\(\) must keep its one item, got 0"):
        tp.fused_postops(x, [post_op])


@pytest.mark.kernel
@each_dtype([torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("name", "shape", "reverse"),
    [
        ("add", (2, 1, 1), False),
        ("add", (1, 1, 51), False),
        ("prelu", (1, 37, 51), False),
        ("prelu", (2, 37, 51), True),
    ],
    ids=str,
)
def test_chains_that_arm_compute_library_validated(device, dtype, name, shape, reverse):
    x, operand = (randn(*s, device=device, dtype=dtype) for s in [(2, 37, 51), shape])
    options = {"reverse": True} if reverse else {}
    chain = [Call("mul", 0.5), Call(name, operand, dim=None, **options), Call("relu")]
    oracle.value(x, chain).check(tp.fused_postops(x, build(chain)))
