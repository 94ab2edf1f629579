#include "ops/chain/plain/plain_backward.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/elu_backward.h>
#include <ATen/ops/hardswish_backward.h>

#include "compat/internals.h"
#include "ops/chain/plain/plain.h"
#include "ops/chain/plain/tensor_lanes.h"

namespace postops {
namespace {

// Gathers what each step's derivative reads.
class Reader {
 public:
  Reader(const SavedForward& forward, c10::SymIntArrayRef sizes, const at::TensorOptions& options)
      : forward_(forward),
        sizes_(sizes),
        options_(options.dtype(Dtypes(forward.chain, forward.geometry.input_dtype.value_or(
                                                         options.dtype().toScalarType()))
                                   .computed)),
        casts_(forward.saved.size()) {}

  at::Tensor computed(const at::Tensor& tensor) const {
    const at::Tensor cast = tensor.to(options_.dtype());
    // Adding takes a CPU scalar to the device with no copy to wait for.
    return cast.device() == options_.device() ? cast : at::scalar_tensor(-0.0, options_) + cast;
  }

  at::Tensor broadcastable(int operand, const at::Tensor& tensor) const {
    return computed(aligned(tensor, forward_.geometry.operands[operand].placement, sizes_.size()));
  }

  At<TensorLanes> at(int k, unsigned reads, const at::Tensor& grad) const {
    const Step& step = forward_.chain[k];
    At<TensorLanes> x;
    x.g = grad;
    x.o = x.a = step.first.real;
    x.b = step.second.real;
    if (reads & kOperand) {
      x.o = step.operand != kNone ? operand_of(step) : computed(x.a.tensor);
    }
    if (reads & kValue) x.v = value_for(k);
    const int bits = step.traits().mask_bits;
    if (bits > 0) x.bit0 = mask(forward_.plan.steps[k].mask);
    if (bits > 1) x.bit1 = mask(forward_.plan.steps[k].mask + 1);
    return x;
  }

  bool saved_output_of(int k) const {
    const int index = forward_.plan.steps[k].snapshot;
    return index != kNone && forward_.plan.snapshots[index] > k;
  }

 private:
  // One cast for all uses. Otherwise a later backward would add up their gradients in 16 bits.
  const at::Tensor& saved(size_t index) const {
    if (!casts_[index].defined()) casts_[index] = computed(forward_.saved[index]);
    return casts_[index];
  }

  at::Tensor operand_of(const Step& step) const {
    if (step.operand == kNone) return {};
    return broadcastable(step.operand, saved(forward_.plan.saved_operand(step.operand).value()));
  }

  at::Tensor value_for(int k) const {
    const int index = forward_.plan.steps[k].snapshot;
    at::Tensor value = saved(forward_.plan.saved_snapshot(index));
    for (int j = forward_.plan.snapshots[index]; j < k; ++j) {
      value = plain_step(forward_.chain[j], value, operand_of(forward_.chain[j]));
    }
    return saved_output_of(k) ? value : plain_rounding(forward_.chain[k], value);
  }

  at::Tensor mask(int plane) const {
    const at::Tensor bytes = forward_.saved[0].select(0, plane).unsqueeze(1);
    const at::Tensor bits =
        bytes.bitwise_right_shift(at::arange(8, bytes.options())).bitwise_and(1).ne(0);
    c10::SymDimVector strides(sizes_.size());
    c10::SymInt stride = 1;
    const at::DimVector& order = forward_.geometry.order;
    for (auto d = order.rbegin(); d != order.rend(); ++d) {
      strides[*d] = stride;
      stride *= sizes_[*d];
    }
    return bits.contiguous().as_strided_symint(sizes_, strides, forward_.first_mask_bit);
  }

  const SavedForward& forward_;
  c10::SymIntArrayRef sizes_;
  at::TensorOptions options_;
  mutable std::vector<at::Tensor> casts_;
};

at::Tensor value_grad(const Step& step, const At<TensorLanes>& x, bool from_output) {
  // On whole tensors, these formulas' selections take twice the time of PyTorch's kernels.
  if (step.code == Code::elu)
    return at::elu_backward(x.g.tensor, step.first.real, 1, 1, /*is_result=*/false, x.v.tensor);
  if (step.code == Code::hardswish) return at::hardswish_backward(x.g.tensor, x.v.tensor);
  TensorLanes grad;
  visit(step.code, [&](auto formula) {
    if constexpr (formula.kFromOutput) {
      grad = from_output ? formula.output_grad(x) : formula.grad(x);
    } else {
      grad = formula.grad(x);
    }
  });
  return grad.tensor;
}

at::Tensor operand_grad(Code code, const At<TensorLanes>& x) {
  TensorLanes grad;
  visit(code, [&](auto formula) {
    if constexpr (formula.kBinary) grad = formula.operand_grad(x);
  });
  return grad.tensor;
}

}  // namespace

at::Tensor sum_to_operand(const at::Tensor& grad, const Geometry& geometry, int operand) {
  const auto& [placement, dtype] = geometry.operands[operand];
  at::DimVector dims;
  for (int64_t d = 0; d < grad.dim(); ++d) {
    if (!placement.varies_along(d)) dims.push_back(d);
  }
  const at::Tensor sum = dims.empty() ? grad : grad.sum(dims);
  return sum.reshape_symint(geometry.shape_of(operand, grad.sym_sizes())).to(dtype);
}

std::vector<at::Tensor> plain_backward(const SavedForward& forward, at::TensorList arriving,
                                       Wanted wanted) {
  const NoAutocast no_autocast;
  const Chain& chain = forward.chain;
  const at::Tensor& model = *std::find_if(arriving.begin(), arriving.end(),
                                          [](const at::Tensor& grad) { return grad.defined(); });
  const Reader reader(forward, model.sym_sizes(), model.options());
  std::vector<at::Tensor> grads(1 + forward.geometry.operands.size());

  at::Tensor grad;
  const auto collect = [&](int position) {
    if (!arriving[position].defined()) return;
    const at::Tensor more = reader.computed(arriving[position]);
    grad = grad.defined() ? grad + more : more;
  };
  const int first = wanted.first_step(chain);
  for (int k = int(chain.size()) - 1; k >= first; --k) {
    collect(k + 1);
    if (!grad.defined()) continue;
    const Step& step = chain[k];
    const At<TensorLanes> x = reader.at(k, wanted.reads(chain, k), grad);
    if (wanted.operand(step.operand)) {
      grads[1 + step.operand] =
          sum_to_operand(operand_grad(step.code, x), forward.geometry, step.operand);
    }
    if (k > first || wanted.input())
      grad = plain_rounding(step, value_grad(step, x, reader.saved_output_of(k)));
  }
  if (wanted.input()) {
    collect(0);
    grads[0] = grad.to(forward.geometry.input_dtype.value_or(model.scalar_type()));
  }
  return grads;
}

at::Tensor plain_operand_tangent(const SavedForward& forward, int operand,
                                 const at::Tensor& direction, c10::SymIntArrayRef sizes,
                                 const at::TensorOptions& options) {
  const Chain& chain = forward.chain;
  const Reader reader(forward, sizes, options);
  const Wanted wanted{int64_t(2) << operand};
  const int first = wanted.first_step(chain);
  at::Tensor tangent = reader.broadcastable(operand, direction);
  // Each step multiplies by a factor of its own, so the order of the steps does not matter.
  for (int k = first; k < int(chain.size()); ++k) {
    const At<TensorLanes> x = reader.at(k, wanted.reads(chain, k), tangent);
    tangent = k == first ? operand_grad(chain[k].code, x) : value_grad(chain[k], x, false);
  }
  return tangent.expand_symint(sizes);
}

}  // namespace postops
