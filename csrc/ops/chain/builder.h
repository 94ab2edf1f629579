// Writes the encoding of chain.h.
#pragma once

#include "ops/chain/chain.h"

namespace postops {

struct ChainBuilder {
  c10::SmallVector<int64_t, kCodesPerStep * kMaxPassSteps> codes;
  c10::SmallVector<double, kNumbersPerStep * kMaxPassSteps> numbers;
  c10::SmallVector<at::Tensor, kMaxPassOperands> operands;

  // A step of a floating chain.
  void append(Code code, double first, double second, const at::Tensor& operand = {},
              std::optional<int64_t> dim = {}) {
    append(int64_t(code), {first, {}}, {second, {}}, operand, dim, /*saturate=*/false);
  }

  // Any step. A whole number stays exact, and `operand` stands for `first` if it is defined.
  void append(int64_t code, Number first, Number second, const at::Tensor& operand,
              std::optional<int64_t> dim, bool saturate) {
    const int64_t flags = operand.defined() * kTensorOperand | dim.has_value() * kHasDim |
                          saturate * kSaturate | first.whole.has_value() * kFirstIsInteger |
                          second.whole.has_value() * kSecondIsInteger;
    codes.append({code, flags, dim.value_or(0), first.whole.value_or(0), second.whole.value_or(0)});
    numbers.append({first.real, second.real});
    if (operand.defined()) operands.push_back(operand);
  }

  void append(Encoded more, at::TensorList tensors) {
    codes.append(more.codes.begin(), more.codes.end());
    numbers.append(more.numbers.begin(), more.numbers.end());
    operands.append(tensors.begin(), tensors.end());
  }

  void set_dim(size_t step, std::optional<int64_t> dim) {
    int64_t& flags = codes[step * kCodesPerStep + 1];
    flags = (flags & ~kHasDim) | dim.has_value() * kHasDim;
    codes[step * kCodesPerStep + 2] = dim.value_or(0);
  }

  Encoded encoded() const { return {codes, numbers}; }
  Chain decoded() const { return decode_one_pass(encoded(), operands.size()); }
};

}  // namespace postops
