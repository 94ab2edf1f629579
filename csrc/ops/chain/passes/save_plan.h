// Decides what forward saves for backward.
#pragma once

#include <algorithm>

#include "ops/chain/chain.h"

namespace postops {

inline bool any_requires_grad(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(), std::mem_fn(&at::Tensor::requires_grad));
}

// A set of gradients: bit 0 is the input's, and bit 1 + i is operand i's.
struct Wanted {
  static constexpr size_t kMaxOperands = 62;

  int64_t bits;

  // The tensors that need a gradient.
  static Wanted of(const at::Tensor& input, at::TensorList operands);

  bool input() const { return bits & 1; }
  bool operand(int index) const { return index != kNone && bits >> (1 + index) & 1; }
  // The step where backward can stop, or the chain's length where it has no step to visit.
  int first_step(const Chain& chain) const;
  // What backward reads at step k: a combination of Reads.
  unsigned reads(const Chain& chain, int k) const;
  // The tensors, as bits, that a derivative reads as they are. Unfused steps would save them too.
  int64_t tensors_read(const Chain& chain) const;
};

// All that the decision depends on, besides the chain. It crosses the dispatcher as one integer,
// and every integer is valid.
struct SaveCriteria {
  Wanted wanted;
  int64_t large_operands;  // a bit for each operand that is a good part of the input's size
  bool inplace;
  bool is_float64 = false, is_float16 = false;  // the input
  int64_t barred_operands = 0;                  // Backward computes no value again from these.

  static SaveCriteria of(const at::Tensor& input, at::TensorList operands, bool inplace);
  // For a chain after a normalisation, whose backward always needs the chain's input's gradient.
  static SaveCriteria behind_head(const at::Tensor& input, at::TensorList operands);
  static SaveCriteria unpack(int64_t packed);
  int64_t pack() const;
};

// That of a snapshot which forward writes. A value that is not rounded on its way can lie outside
// float16's range, and beside a cast the program had it in 32 bits.
inline at::ScalarType hidden_snapshot_dtype(const Chain& chain, int position,
                                            at::ScalarType input) {
  if (position == 0) return input;
  if (chain[position].rounding != Rounding::none) return scalar_type_of(chain[position].rounding);
  return gives_dtype(chain) || input == at::kHalf ? Dtypes(chain, input).computed : input;
}

// Saved tensors come in this order: the masks if there are any, the snapshots, the operands.
struct C10_EXPORT SavePlan {
  SavePlan(const Chain& chain, const SaveCriteria& criteria);

  SaveCriteria criteria;
  // A snapshot is the value that enters a step. Position 0 is the input, and the chain's length
  // stands for the output.
  c10::SmallVector<int, kMaxPassSteps> snapshots;
  c10::SmallVector<int, kMaxPassOperands> operands;
  int mask_planes = 0;
  // The caller's tensors from which backward computes values again, as bits like those of Wanted.
  int64_t replayed_tensors = 0;

  struct ForStep {
    int8_t mask = kNone;      // its first plane
    int8_t snapshot = kNone;  // where its value comes from, as an index into `snapshots`
  };
  ForStep steps[kMaxPassSteps];

  // Whether forward has to write this snapshot: the caller has no such tensor.
  bool is_hidden(int position) const {
    return position == 0 ? criteria.inplace : position < length_;
  }

  bool keeps_result() const { return !snapshots.empty() && snapshots.back() == length_; }

  // The caller's tensors that are saved, as bits like those of Wanted.
  int64_t kept_tensors() const;

  size_t saved_count() const { return saved_snapshot(snapshots.size()) + operands.size(); }
  size_t saved_snapshot(size_t index) const { return (mask_planes > 0) + index; }
  std::optional<size_t> saved_operand(int operand) const;

 private:
  int length_;
};

}  // namespace postops
