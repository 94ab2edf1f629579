#pragma once

#include "ops/chain/passes/saved_forward.h"

namespace postops {

// A plain addition of a tensor just like the input hands a gradient on unchanged. So the operand
// can share the tensor that holds it, as in eager PyTorch, and the pass writes one tensor less.
class SharedGradients {
 public:
  // A normalisation overwrites the gradient of the chain's input, which no operand can then share.
  SharedGradients(const SavedForward& forward, const at::Tensor& grad, Wanted wanted,
                  bool keeps_input_grad = true) {
    const Chain& chain = forward.chain;
    const auto keeps_bits = [&](const Step& step) {
      return step.rounding == Rounding::none || step.rounding == rounding_to(grad.scalar_type());
    };
    const auto adds = [&](const Step& step) {
      return step.code == Code::add && step.second.real == 1 && keeps_bits(step);
    };
    const uint64_t whole = place(grad, grad.dim()).varies;
    const auto bit_of = [&](const Step& step) -> int64_t {
      if (!wanted.operand(step.operand)) return 0;
      const auto& [placement, dtype] = forward.geometry.operands[step.operand];
      const bool alike =
          placement.varies == whole && placement.rank == grad.dim() && dtype == grad.scalar_type();
      return int64_t(alike) << (1 + step.operand);
    };
    const bool keeps_dtype =
        forward.geometry.input_dtype.value_or(grad.scalar_type()) == grad.scalar_type();
    auto last = chain.rbegin() + (gives_dtype(chain) && keeps_bits(chain.back()));
    for (; last != chain.rend() && adds(*last); ++last) with_result_ |= bit_of(*last);
    if (last == chain.rend()) {
      with_result_ |= wanted.input() && keeps_dtype;
    } else if (wanted.input() && keeps_input_grad && keeps_dtype) {
      for (auto step = chain.begin(); adds(*step); ++step) with_input_ |= bit_of(*step);
    }
    computed_ = {wanted.bits & ~with_result_ & ~with_input_};
  }

  Wanted computed() const { return computed_; }

  std::vector<at::Tensor> spread(const std::vector<at::Tensor>& computed, const at::Tensor& grad,
                                 size_t count) const {
    std::vector<at::Tensor> grads(count);
    auto next = computed.begin();
    for (size_t i = 0; i < count; ++i) {
      if (computed_.bits >> i & 1) grads[i] = *next++;
      if (with_result_ >> i & 1) grads[i] = grad;
      if (with_input_ >> i & 1) grads[i] = grads[0];
    }
    return grads;
  }

 private:
  int64_t with_result_ = 0, with_input_ = 0;
  Wanted computed_;
};

}  // namespace postops
