"""What the backend must leave alone, and where it may write in place."""

import pytest
import torch
import torch.nn.functional as F
from backend_support import check
from support import randn

pytestmark = pytest.mark.slow


def squares(device, count=2, grad=True):
    return [randn(4, 4, device=device, dtype=torch.float64, grad=grad) for _ in range(count)]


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


def dropout_in_training(x, y):
    return F.dropout(x + y, 0.5, True).relu()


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


def a_hook(x, y):
    v = x + y
    v.register_hook(lambda grad: grad * 2)
    return v.relu()


LEFT_ALONE = [
    another_reader,
    a_write_to_the_input_in_between,
    a_write_to_an_operand_through_a_view,
    a_write_by_out,
    a_write_by_batch_norm,
    a_write_by_an_embedding,
    a_view_in_between,
    in_place_on_an_argument,
    in_place_under_a_view,
    in_place_on_what_may_be_the_argument,
    in_place_on_the_operand,
    a_broadcast_that_enlarges,
    a_promotion,
    an_operand_that_the_input_cannot_hold,
    a_boolean_operand,
    integers,
    complex_numbers,
    an_unknown_argument,
    a_tensor_for_a_bound,
    a_reduction_with_an_elementwise_name,
    a_change_of_grad_mode,
    in_place_without_a_gradient,
    a_layout_from_the_other_side,
    a_batch_norm_that_changes_the_layout,
    a_later_transpose_in_place,
    dropout_in_training,
    reversed_bounds,
    a_batch_norm_with_a_matrix_for_a_weight,
    a_bias_that_is_squeezed_later,
    an_odd_stride_on_a_dimension_of_size_one,
    a_cast_that_rounds,
    a_cast_that_copies,
    buckets_as_in_t5,
]


@pytest.mark.parametrize("function", LEFT_ALONE, ids=lambda function: function.__name__)
def test_left_alone(device, function):
    if function is reversed_bounds and torch.__version__ < "2.13":
        pytest.skip("Dynamo refuses these bounds before any backend runs")
    log = check(function, squares(device))
    assert log.chains == []
    assert log.reasons


def test_a_hook_on_a_value_still_runs(device):
    assert check(a_hook, squares(device), fullgraph=False).chains == []


def test_a_reader_inside_a_formula(device):
    assert check(a_reader_inside_a_formula, squares(device)).chains == ["sigmoid"]


def test_a_write_inside_a_formula(device):
    assert "silu" not in check(a_write_inside_a_formula, squares(device, grad=False)).chains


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

    assert check(function, squares(device), afterwards=overwrite).chains == [chain]


@pytest.mark.parametrize(
    ("function", "grad", "fused"),
    [
        (lambda x, y: F.gelu(x @ y + 1), False, "add, gelu in place"),
        (lambda x, y: F.gelu(x @ y + 1), True, "add, gelu"),
        (lambda x, y: (x @ y + y).relu(), True, "add, relu in place"),
        (lambda x, y: (x @ y + y).tanh(), True, "add, tanh in place"),
        (lambda x, y: (x @ y + 1).tanh().exp(), True, "add, tanh, exp"),
        (lambda x, y: (torch.reshape(a=x, shape=(16,)) + 1).relu(), False, "add, relu"),
        (lambda x, y: (x + y).relu(), False, "add, relu"),
        (lambda x, y: (x.t() + 1).relu(), False, "add, relu"),
        (lambda x, y: ((v := x @ y) + 1).relu() @ v, False, "add, relu"),
        (lambda x, y: (x.softmax(0) + 1).relu(), True, "add, relu"),
    ],
)
def test_in_place_only_on_a_dead_buffer(device, function, grad, fused):
    assert check(function, squares(device, grad=grad)).fused == [fused]


def test_an_input_without_a_gradient_may_be_overwritten(device):
    def function(x, y):
        v = F.gelu(x) * y
        x.add_(y.sum())  # From here on, Dynamo's example of x needs a gradient.
        return v

    inputs = [*squares(device, 1, grad=False), *squares(device, 1)]
    assert check(function, inputs).chains == ["gelu, mul"]


def test_an_input_that_eager_keeps_is_not_copied(device):
    x, y = squares(device)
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

    assert check(function, squares(device)).fused == ["add, add, relu in place"]


def test_the_bias_stays_in_a_product_that_has_another_reader(device):
    def function(x, y):
        v = F.linear(x, y, y[0])
        return F.gelu(v), v

    assert check(function, squares(device)).chains == ["gelu"]


def test_a_result_from_no_grad_can_be_trained_in_place(device):
    x, weight = randn(2, 3, 4, device=device), randn(4, 4, device=device, grad=True)
    function = torch.compile(lambda x: F.gelu((x @ weight).view(6, 4)), backend="postops")
    with torch.no_grad():
        y = function(x)
    y += weight[0]
    assert y.requires_grad


@pytest.mark.xfail(
    torch.__version__ < "2.13", reason="Dynamo applies the override twice, with any backend"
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
