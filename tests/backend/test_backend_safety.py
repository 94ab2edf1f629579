"""What the backend must leave alone, and where it may write in place."""

import cProfile
import functools
import math
import pstats
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import channels_last, on_gpu, randn, switches
from support.backend_support import check, count_fresh_buffers, logged, through_backend
from torch.utils.checkpoint import checkpoint

from torch_postops._compiler.backend import postops

pytestmark = pytest.mark.slow


def squares(device, count=2, grad=True, side=4):
    return [randn(side, side, device=device, dtype=torch.float64, grad=grad) for _ in range(count)]


def another_reader(x, y):
    v = x + y
    return v.relu(), v


def a_reader_inside_a_formula(x, y):
    gate = x.sigmoid()
    return x * gate, gate


def a_write_to_the_input_in_between(x, y):
    v = x + 1
    x.mul_(2)
    return v.relu()


def a_write_to_an_operand_through_a_view(x, y):
    v = x + y
    y[0] = 7
    return v.relu()


def a_write_inside_a_formula(x, y):
    gate = x.sigmoid()
    x.add_(1)
    return x * gate


def a_write_by_out(x, y):
    v = x.detach() + y.detach()
    torch.neg(x.detach(), out=y.detach())
    return v.relu()


def a_write_by_batch_norm(x, y):
    mean = y.detach()[0]
    v = x + mean
    other = F.batch_norm(x, mean, torch.ones_like(mean), training=True)
    return v.relu(), other


def a_write_by_an_embedding(x, y):
    table = y.detach()
    v = x + table
    rows = F.embedding(torch.arange(4, device=x.device), table, max_norm=0.1)
    return v.relu(), rows


def a_view_in_between(x, y):
    return (x + y).t().relu()


def in_place_on_an_argument(x, y):
    return x.add_(y).relu_()


def in_place_under_a_view(x, y):
    v = x @ y
    row = v[0]
    v.add_(1).relu_()
    return row


def in_place_on_what_may_be_the_argument(x, y):
    return x.contiguous().add_(1).relu_(), F.dropout(y, 0.5, False).mul_(2).abs_()


def in_place_on_the_operand(x, y):
    return y.add_(x * 2)


def a_broadcast_that_enlarges(x, y):
    return x[0].relu() + y


def a_promotion(x, y):
    return x.float().relu() + y


def an_operand_that_the_input_cannot_hold(x, y):
    return (x.float() * 2).add_(y)


def a_boolean_operand(x, y):
    return x.relu() * (y > 0)


def integers(x, y):
    return (x.long() + 1).relu() / 2


def complex_numbers(x, y):
    return torch.view_as_real((x * 1j + 1) * 2)


def an_unknown_argument(x, y):
    return x.relu().div(y, rounding_mode="floor"), torch.add(y, x.abs(), alpha=2).sum()


def a_tensor_for_a_bound(x, y):
    return x.relu().clamp(max=y)


def a_reduction_with_an_elementwise_name(x, y):
    return x.relu().max(), y.abs().min(1).values


def a_change_of_grad_mode(x, y):
    v = x + y
    with torch.no_grad():
        return v.relu()


def in_place_without_a_gradient(x, y):
    v = x @ y
    with torch.no_grad():
        v.add_(1).relu_()
    return v


def a_layout_from_the_other_side(x, y):
    return y.t() / x.relu()


def a_batch_norm_that_changes_the_layout(x, y):
    return F.batch_norm(x.t(), y.detach()[0], y.detach()[1].exp())


def a_later_transpose_in_place(x, y):
    v = x[:1].relu() + y
    v.unsqueeze_(0)
    return v


def dropout_of_everything(x, y):
    return F.dropout(x + y, 1.0, True).relu()


def reversed_bounds(x, y):
    return F.hardtanh_(x + 1, 2, -1)


def a_batch_norm_with_a_matrix_for_a_weight(x, y):
    x, y = x.detach(), y.detach()
    return F.batch_norm(x, y[0], y[1].exp(), y[2:3])


def a_bias_that_is_squeezed_later(x, y):
    bias = y[:1].clone()
    v = F.linear(x, y, bias).relu()
    bias.squeeze_(0)
    return v


def an_odd_stride_on_a_dimension_of_size_one(x, y):
    grey = x.view(1, 4, 4, 1).permute(0, 3, 1, 2)
    return grey.relu().tanh()


def a_cast_that_rounds(x, y):
    return (x + 1).float().relu()


def a_cast_that_copies(x, y):
    return (x + 1).to(x.dtype, copy=True).relu()


def buckets_as_in_t5(x, y):
    halves = torch.div(x.exp() * 3, 0.5, rounding_mode="floor")
    return (x.abs().log() / 2).to(torch.long), (y.exp() * 3).floor(), halves


def whole_numbers_further_on(x, y):
    return ((x.abs().sqrt() / 2).view(-1)[1:].cumsum(0) + 1).long()


def whole_numbers_by_assignment(x, y):
    index = torch.zeros(4, 4, dtype=torch.long, device=x.device)
    index[:] = x.detach().exp() * 3
    return index


def whole_numbers_from_a_buffer(x, y):
    buffer = torch.zeros_like(x)
    buffer[0].copy_(y[0].exp() * 3)
    return buffer.floor()


def whole_numbers_across_checkpoints(x, y):
    inside = checkpoint(lambda v: v.exp() * 3, x, use_reentrant=False)
    return inside.floor(), checkpoint(lambda v: v.floor(), y.exp() * 3, use_reentrant=False)


def comparisons_and_buckets(x, y):
    bounds = torch.arange(4.0, device=x.device)
    return x.exp() * 3 >= 2, torch.bucketize(y.exp() * 3, bounds), (y.tanh() * 5) % 2


def other_ways_to_round(x, y):
    x, y, total = x.detach().float(), y.detach(), torch.zeros_like(y)
    torch._foreach_add_([total], [y.exp() * 3])
    return total.long(), *torch._foreach_floor([y.tanh() * 5]), F.hardshrink(x.abs() / 3)


def elu_in_place(x, y):
    return F.elu(x @ y, inplace=True)


def a_write_after_set(x, y):
    v = y.detach() @ y.detach()
    v.set_(x.detach())
    return v.view(16).add_(1).relu_().sum()


def a_number_past_int64(x, y):
    return (x + 2**63).relu()


def a_hook(x, y):
    v = x + y
    v.register_hook(lambda grad: grad * 2)
    return v.relu()


# Each with a part of the reason that the report must give.
LEFT_ALONE = {
    another_reader: "another reader",
    a_write_to_the_input_in_between: "something in between may write",
    a_write_to_an_operand_through_a_view: "something in between may write",
    a_write_by_out: "something in between may write",
    a_write_by_batch_norm: "something in between may write",
    a_write_by_an_embedding: "something in between may write",
    a_view_in_between: "alone, it would gain nothing",
    in_place_on_an_argument: "writes a tensor that something else can reach",
    in_place_under_a_view: "writes a tensor that something else can reach",
    in_place_on_what_may_be_the_argument: "writes a tensor that something else can reach",
    in_place_on_the_operand: "writes a tensor that something else can reach",
    a_broadcast_that_enlarges: "broadcasts its input",
    a_promotion: "it promotes",
    an_operand_that_the_input_cannot_hold: "cannot hold",
    a_boolean_operand: "dense floating tensor",
    integers: "dense floating tensor",
    complex_numbers: "dense floating tensor",
    an_unknown_argument: "it rounds to whole numbers",
    a_tensor_for_a_bound: "not a real number",
    a_reduction_with_an_elementwise_name: "alone, it would gain nothing",
    a_change_of_grad_mode: "change a mode",
    in_place_without_a_gradient: "writes a tensor that something else can reach",
    a_layout_from_the_other_side: "other strides",
    a_batch_norm_that_changes_the_layout: "other strides",
    a_later_transpose_in_place: "changes the shape",
    dropout_of_everything: "drop",
    reversed_bounds: "bounds are reversed",
    a_batch_norm_with_a_matrix_for_a_weight: "not all vectors",
    a_bias_that_is_squeezed_later: "alone, it would gain nothing",
    an_odd_stride_on_a_dimension_of_size_one: "other strides",
    a_cast_that_rounds: "alone, it would gain nothing",
    a_cast_that_copies: "alone, it would gain nothing",
    buckets_as_in_t5: "a later `to`",
    whole_numbers_further_on: "a later `long`",
    whole_numbers_by_assignment: "a later `setitem`",
    whole_numbers_from_a_buffer: "a later `floor`",
    whole_numbers_across_checkpoints: "a later `floor`",
    comparisons_and_buckets: "a later `bucketize`",
    other_ways_to_round: "a later `_foreach_floor`",
    elu_in_place: "eager keeps only its result",
    a_write_after_set: "writes a tensor that something else can reach",
    a_number_past_int64: "does not fit 64 bits",
}


@pytest.mark.parametrize("function", LEFT_ALONE, ids=lambda function: function.__name__)
def test_left_alone(device, function):
    if function is reversed_bounds and torch.__version__ < "2.13":
        pytest.skip("Dynamo refuses these bounds before any backend runs")
    log = check(function, squares(device))
    # The normalisation that writes is taken by itself.
    takes_the_writer = function is a_write_by_batch_norm
    assert log.operators == ["batch_norm"] * takes_the_writer
    assert [reason for reason in log.reasons if LEFT_ALONE[function] in reason], log.reasons


def test_the_bucket_of_a_power_of_two(device):
    def bucket(x):
        return (x.log() / math.log(2)).view(-1).long()

    check(bucket, [2.0 ** torch.arange(31, device=device)])


def test_whole_numbers_after_a_product_stop_no_chain_before_it(device):
    def function(x, y):
        h = (x + 1).relu()
        return (h @ y).argmax(1), h.isnan(), torch.ones_like(h, dtype=torch.bool)

    assert check(function, squares(device)).operators == ["add, relu"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_real_strides_that_differ_from_dynamos(device, dynamic):
    def function(a, b):
        return (a + b.roll(1, 3).relu()).view(2, -1)

    a, b = (randn(2, 3, 4, 5, device=device, grad=True) for _ in range(2))
    log = check(function, [a, channels_last(b)], dynamic=dynamic)
    assert log.operators or "other strides than Dynamo predicted" in log.reasons[0]


def doubled(function):
    @functools.wraps(function)
    def replacement(*args, **kwargs):
        return function(*args, **kwargs).mul(2)

    return replacement


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name", "function"),
    [
        (F, "silu", lambda x, w: F.silu(F.linear(x, w, w[0])) + 1),
        (torch, "relu", lambda x, w: F.relu(F.linear(x, w, w[0])) + 1),
        (torch.Tensor, "sigmoid", lambda x, w: F.linear(x, w, w[0]).sigmoid() + 1),
        (torch.Tensor, "sigmoid", lambda x, w: x * x.sigmoid()),
        (torch.Tensor, "reciprocal", lambda x, w: 2 / x.exp()),
        (torch.Tensor, "__add__", lambda x, w: (x + w).relu()),
    ],
)
def test_a_replaced_function_still_runs(device, owner, name, function, when):
    compiled, inputs = through_backend(function, fullgraph=False), squares(device)
    if when == "after":
        with logged() as log:
            compiled(*inputs)
        assert log.operators
    try:
        with mock.patch.object(owner, name, doubled(getattr(owner, name))):
            # Dynamo lists PyTorch's functions once, and takes the replacement for one of them.
            torch._dynamo.trace_rules.get_torch_obj_rule_map.cache_clear()
            torch.testing.assert_close(compiled(*inputs), function(*inputs))
    finally:
        torch._dynamo.trace_rules.get_torch_obj_rule_map.cache_clear()


def test_a_run_of_writes_takes_linear_work():
    def calls_in_the_backend(writes):
        def function(x):
            v = x * 2
            for _ in range(writes):
                v.add_(1)
            return v

        def backend(module, inputs):
            return profile.runcall(postops, module, inputs)

        torch.compiler.reset()
        profile = cProfile.Profile()
        assert torch.compile(function, backend=backend)(torch.zeros(1)) == writes
        return pstats.Stats(profile).total_calls

    assert calls_in_the_backend(400) < 4.4 * calls_in_the_backend(100)


def test_a_hook_on_a_value_still_runs(device):
    assert check(a_hook, squares(device), fullgraph=False).operators == []


def test_a_reader_inside_a_formula(device):
    inputs = [x.float() for x in squares(device)]
    assert check(a_reader_inside_a_formula, inputs).operators == ["sigmoid"] * (not on_gpu(device))


def test_a_write_inside_a_formula(device):
    assert "silu" not in check(a_write_inside_a_formula, squares(device, grad=False)).operators


def test_arguments_may_share_memory_on_a_later_call(device):
    def function(x, y):
        v = x + 1
        y.zero_()
        return v.relu()

    compiled = torch.compile(function, backend="postops")
    compiled(*squares(device, grad=False))
    x = torch.ones(4, 4, dtype=torch.float64, device=device)
    assert compiled(x, x.view(4, 4)).eq(2).all()


@pytest.mark.parametrize(
    ("function", "chain"),
    [
        (lambda x, y: F.gelu(x + y[0]), "add, gelu"),
        (lambda x, y: F.silu((x @ x).add(y[0])), "add, silu"),
        (lambda x, y: x.sigmoid() * 2, "sigmoid, mul"),
        (lambda x, y: (x + 1) * y.sum(), "add, mul"),
        (lambda x, y: x / 2 * (1 + torch.erf(x * 0.5**0.5)), "gelu"),
    ],
)
def test_the_caller_may_overwrite_what_eager_does_not_keep(device, function, chain):
    def overwrite(tensors):
        for tensor in tensors[2:] if "silu" in chain else tensors:
            tensor.zero_()

    assert check(function, squares(device), afterwards=overwrite).operators == [chain]


@pytest.mark.parametrize(
    ("function", "grad", "chain", "fresh_buffers"),
    [
        (lambda x, y: F.gelu(x @ y + 1), False, "add, gelu", 0),
        (lambda x, y: F.gelu(x @ y + 1), True, "add, gelu", 1),
        (lambda x, y: (x @ y + y).relu(), True, "add, relu", 0),
        (lambda x, y: (x @ y + y).tanh(), True, "add, tanh", 0),
        (lambda x, y: (x @ y + 1).tanh().exp(), True, "add, tanh, exp", 1),
        (lambda x, y: (torch.reshape(a=x, shape=(-1,)) + 1).relu(), False, "add, relu", 1),
        (lambda x, y: (x + y).relu(), False, "add, relu", 1),
        (lambda x, y: (x.t() + 1).relu(), False, "add, relu", 1),
        (lambda x, y: ((v := x @ y) + 1).relu() @ v, False, "add, relu", 1),
        (lambda x, y: (x.softmax(0) + 1).relu(), True, "add, relu", 1),
    ],
)
def test_in_place_only_on_a_dead_buffer(device, function, grad, chain, fresh_buffers):
    # Large enough to tell a buffer from a mask, after CUDA's allocator has rounded both up.
    inputs = squares(device, grad=grad, side=16)
    assert check(function, inputs).operators == [chain]
    assert count_fresh_buffers(function, inputs, inputs[0].nbytes) == fresh_buffers


def test_an_input_without_a_gradient_may_be_overwritten(device):
    def function(x, y):
        v = F.gelu(x) * y
        x.add_(y.sum())  # From here on, Dynamo's example of x needs a gradient.
        return v

    inputs = [*squares(device, 1, grad=False), *squares(device, 1)]
    assert check(function, inputs).operators == ["gelu, mul"]


def test_an_input_that_eager_keeps_is_not_copied(device):
    # A trainable leaf would be copied, since it can be written through `.data`.
    x, y = (leaf.clone() for leaf in squares(device))
    saved = []
    function = torch.compile(lambda x, y: F.gelu(x) * y, backend="postops")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        result = function(x, y)
    assert "FusedPostops" in result.grad_fn.name()
    assert sorted(saved) == sorted([x.data_ptr(), y.data_ptr()])


def test_a_write_to_another_branchs_own_buffer_does_not_cut_a_chain(device):
    def function(x, y):
        v = x @ y + 1
        skip = (y @ y).relu_()
        v += skip
        return v.relu_()

    inputs = squares(device, side=16)
    assert check(function, inputs).operators == ["add, add, relu"]
    assert count_fresh_buffers(function, inputs, inputs[0].nbytes) == 0


def test_the_bias_stays_in_a_product_that_has_another_reader(device):
    def function(x, y):
        v = F.linear(x, y, y[0])
        return F.leaky_relu(v), v

    assert check(function, squares(device)).operators == ["leaky_relu"]


@pytest.mark.parametrize(
    "reader",
    [
        lambda v: F.gelu(v * 2 + 1),
        lambda v: F.silu(F.rms_norm(v, v.shape[-1:])),
        lambda v: v.logsumexp(-1),
        lambda v: F.cross_entropy(v, v.new_zeros(len(v), dtype=torch.int64)),
    ],
)
def test_a_reader_of_a_view_from_no_grad_requires_a_gradient(device, reader):
    def function(x):
        with torch.no_grad():
            view = x[:, :]
        return reader(view)

    with switches.own_losses_everywhere():
        assert check(function, [randn(64, 320, device=device, grad=True)]).operators


def test_a_result_from_no_grad_can_be_trained_in_place(device):
    x, weight = randn(2, 3, 4, device=device), randn(4, 4, device=device, grad=True)
    function = torch.compile(lambda x: F.gelu((x @ weight).view(6, 4)), backend="postops")
    with torch.no_grad():
        y = function(x)
    y += weight[0]
    assert y.requires_grad


@pytest.mark.filterwarnings("ignore:.*whole graph")
@pytest.mark.xfail(
    torch.__version__ < "2.12", reason="Dynamo applies the override twice, with any backend"
)
def test_a_tensor_subclass_keeps_its_own_operators(device):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return result * 2 if function is torch.relu else result

    def function(x):
        return torch.relu(x + 1)

    x = randn(5, device=device).as_subclass(Doubling)
    assert torch.equal(torch.compile(function, backend="postops")(x), function(x))


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_global_hook_sees_no_graph():
    def function(x):
        return torch.utils.checkpoint.checkpoint(lambda x: F.gelu(x) * 2, x, use_reentrant=False)

    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        check(function, [torch.randn(8, 8, requires_grad=True)])
    assert not seen
