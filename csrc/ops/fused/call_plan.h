// What a fused call decides from its tensors: what to save, to copy and to overwrite.
#pragma once

#include <mutex>

#include "ops/chain/passes/save_plan.h"
#include "ops/fused/rules.h"

namespace postops {

// A chain in both of its forms. Recipes share it with their call.
struct Steps {
  Steps(Encoded encoded, size_t operand_count)
      : codes(encoded.codes),
        numbers(encoded.numbers),
        chain(decode_one_pass(encoded, operand_count)) {}

  Encoded encoded() const { return {codes, numbers}; }

  c10::SmallVector<int64_t, kCodesPerStep * 4> codes;
  c10::SmallVector<double, kNumbersPerStep * 4> numbers;
  Chain chain;
};

// All that a plan depends on, besides the chain and the rules.
struct Situation {
  const at::Tensor& input;
  at::TensorList operands;
  TensorBits exposed;
  bool records;        // Autograd does.
  bool behind_head;    // The head's node saves for the chain too, and keeps `input`.
  bool may_overwrite;  // by the rules, the input's layout and the thread's state
};

struct CallPlan {
  // Refuses a chain that does not suit the tensors.
  CallPlan(const Chain& chain, const Rules& rules, const Situation& situation);

  std::optional<SavePlan> saves;  // where autograd records
  bool overwrites;
  TensorBits kept = 0, copied = 0;
  bool keeps_result = false;
};

// Biases and running statistics, unlike activations, are small beside the chain's input.
inline bool is_small_beside(const at::Tensor& tensor, const at::Tensor& input) {
  return tensor.numel() <= input.numel() / 8;
}

// The last few plans of one prepared call. Any thread may ask.
class PlanCache {
 public:
  std::shared_ptr<const CallPlan> get(const Chain& chain, const Rules& rules,
                                      const Situation& situation);

 private:
  static constexpr size_t kCapacity = 4;
  using Key = c10::SmallVector<int64_t, 32>;

  std::mutex mutex_;
  std::vector<std::pair<Key, std::shared_ptr<const CallPlan>>> plans_;  // the oldest first
};

}  // namespace postops
