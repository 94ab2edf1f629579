#pragma once

#include "compat/autograd_internals.h"
#include "ops/chain/passes/private_calls.h"

namespace postops {

// A dimension of size 1 may have any stride, and DDP warns unless a gradient has its parameter's.
class OperandStrides {
 public:
  static void save(AutogradContext* ctx, at::TensorList operands) {
    if (std::none_of(operands.begin(), operands.end(), has_free_strides)) return;
    c10::List<std::vector<int64_t>> all;
    for (const at::Tensor& operand : operands) {
      all.push_back(has_free_strides(operand) ? operand.strides().vec() : std::vector<int64_t>());
    }
    ctx->saved_data[kKey] = std::move(all);
  }

  // `grads` lists the input's gradient, and then each operand's.
  static void restore(AutogradContext* ctx, variable_list& grads) {
    const auto found = ctx->saved_data.find(kKey);
    if (found == ctx->saved_data.end()) return;
    auto grad = grads.begin();
    for (const c10::IValue& entry : found->second.toListRef()) {
      const at::DimVector strides = entry.toDimVector();
      if (!(++grad)->defined() || strides.empty() || !is_ordinary(*grad)) continue;
      if (differ_only_where_free(*grad, strides)) *grad = grad->as_strided(grad->sizes(), strides);
    }
  }

 private:
  static constexpr const char* kKey = "strides";

  static bool has_free_strides(const at::Tensor& operand) {
    if (!operand.requires_grad() || operand.dim() < 2 || !is_ordinary(operand)) return false;
    return std::count(operand.sizes().begin(), operand.sizes().end(), 1) > 0;
  }

  static bool differ_only_where_free(const at::Tensor& grad, at::IntArrayRef strides) {
    for (int64_t d = 0; d < grad.dim(); ++d) {
      if (grad.size(d) != 1 && grad.stride(d) != strides[d]) return false;
    }
    return grad.strides() != strides;
  }
};

}  // namespace postops
