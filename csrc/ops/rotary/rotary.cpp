#include "ops/rotary/rotary.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/record_function.h>

#include "compat/autograd_internals.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/planner.h"
#include "ops/chain/passes/private_calls.h"

namespace postops {
namespace {

bool kernel_takes(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const auto suits = [&](const at::Tensor& t) {
    return is_ordinary(t) && is_strided(t) && t.dim() > 0 && t.numel() > 0 &&
           t.device() == x.device() && t.size(-1) == x.size(-1) && t.stride(-1) == 1 &&
           is_floating(t.scalar_type()) &&
           computed_type(t.scalar_type()) == computed_type(x.scalar_type()) &&
           at::is_expandable_to(t.sizes(), x.sizes());
  };
  return suits(x) && suits(cos) && suits(sin) && on_gpu(x.device()) &&
         x.dim() <= Rotation::kDims + 1 && x.size(-1) % 2 == 0 &&
         cos.scalar_type() == sin.scalar_type() && !operators_are_watched() && !in_func_transform();
}

// The result has its dimensions in this `order`, and its products are rounded to `products`.
at::Tensor run_kernel(bool is_backward, const at::Tensor& input, const at::Tensor& cos,
                      const at::Tensor& sin, at::IntArrayRef order, at::ScalarType products,
                      at::ScalarType dtype) {
  RECORD_USER_SCOPE("torch_postops::rotary");
  const at::Tensor result =
      fresh_in_order(input.sym_sizes(), 0, order, input.options().dtype(dtype));
  Rotation work{is_backward, rounding_to(products), {1, 1, 1}, input.size(-1) / 2, {}, {}, {}, {}};
  const auto describe = [&](Rotation::Strided& described, const at::Tensor& tensor) {
    check_backed("rotary", tensor);
    described.array = {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor.scalar_type())};
    int place = Rotation::kDims;
    for (auto d = order.rbegin(); d != order.rend(); ++d) {
      if (*d == input.dim() - 1 || input.size(*d) == 1) continue;
      const int64_t own = *d - input.dim() + tensor.dim();
      work.sizes[--place] = input.size(*d);
      described.strides[place] = own >= 0 && tensor.size(own) > 1 ? tensor.stride(own) : 0;
    }
  };
  describe(work.input, input), describe(work.cos, cos), describe(work.sin, sin);
  describe(work.result, result);
  run_on_gpu(input.device(), work);
  return result;
}

// As eager's nodes do, it keeps only `cos` and `sin`.
struct Rotate : torch::autograd::Function<Rotate> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const at::Tensor& cos,
                            const at::Tensor& sin, std::vector<int64_t> order,
                            std::optional<at::ScalarType> lowered) {
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({cos, sin});
    const at::ScalarType promoted = c10::promoteTypes(x.scalar_type(), cos.scalar_type());
    at::Tensor result = run_kernel(false, x, cos, sin, order, promoted, lowered.value_or(promoted));
    order.push_back(int64_t(x.scalar_type()));
    ctx->saved_data["order and dtype"] = std::move(order);
    return result;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    const variable_list saved = ctx->get_saved_variables();
    const at::Tensor &grad = output_grads[0], &cos = saved[0], &sin = saved[1];
    at::DimVector order = ctx->saved_data["order and dtype"].toDimVector();
    const auto dtype = at::ScalarType(order.pop_back_val());
    variable_list grads(5);
    if (!grad.defined()) return grads;
    if (!at::GradMode::is_enabled() && kernel_takes(grad, cos, sin)) {
      grads[0] = run_kernel(true, grad, cos, sin, order, dtype, dtype);
      return grads;
    }
    const at::Tensor dense = grad.is_sparse() ? grad.to_dense() : grad;
    const std::vector<at::Tensor> halves = (dense * sin).to(dtype).chunk(2, -1);
    grads[0] = (dense * cos).to(dtype) + at::cat({halves[1], -halves[0]}, -1);
    return grads;
  }
};

}  // namespace

at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                  std::optional<at::ScalarType> lowered) {
  if (!kernel_takes(x, cos, sin) || cos.requires_grad() || sin.requires_grad()) return {};
  const at::DimVector order = fresh_order(x);
  // Only dimensions of size 1 may lie inside a row. An expanded one would.
  const auto row = std::find(order.begin(), order.end(), x.dim() - 1);
  if (std::any_of(row + 1, order.end(), [&](int64_t d) { return x.size(d) > 1; })) return {};
  return Rotate::apply(x, cos, sin, std::vector(order.begin(), order.end()), lowered);
}

}  // namespace postops
