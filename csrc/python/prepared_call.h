// What a rewritten graph calls in the place of a head's and a chain's nodes. It is built once, when
// the graph is compiled. What it saves depends on each call's own tensors alone.
#pragma once

#include <atomic>

#include "ops/fused/fused_call.h"
#include "python/heads.h"

namespace postops {

// What the safety rules took a tensor to be. Some operators' fake results differ from the real
// ones.
struct ExpectedTensor {
  at::ScalarType dtype;
  // The dimensions that have a say in the strides of an elementwise result, innermost first.
  std::vector<int64_t> memory_order;

  // Null where the tensor is as expected.
  const char* why_not(const at::Tensor& tensor) const;
};

// A "place" is a position among the call's arguments. Those start with the head's, or else with the
// chain's input.
struct CallDescription {
  const HeadKind* head = nullptr;
  std::vector<int64_t> codes;
  std::vector<double> numbers;
  Rules rules;
  bool needs_recipe = false;  // Without one, the call would gain nothing.

  std::vector<size_t> operand_places;  // For a dropout, its rate's.
  bool fast_dropout = false;
  std::vector<std::pair<size_t, size_t>> number_places;  // an index into `numbers`, and its place
  std::vector<size_t> recipe_places;

  std::vector<std::pair<size_t, ExpectedTensor>> expected_arguments;
  std::optional<ExpectedTensor> expected_product;  // the result of a head that keeps no input
  std::vector<std::tuple<size_t, double, double>> ranges;  // a place, and its number's bounds
  size_t argument_count = 0;
};

class PreparedCall {
 public:
  // Refuses a description whose places or chain make no sense.
  explicit PreparedCall(CallDescription description);

  struct Outcome {
    // Why the original nodes must run. Then `result` is the head's, if the head has run.
    const char* refusal = nullptr;
    at::Tensor result;
    RecipePointer recipe;
  };
  // The caller holds the GIL, and has the nodes save the `known` recipes.
  Outcome run(Arguments arguments, c10::ArrayRef<RecipePointer> known);

  const CallDescription& description() const { return description_; }

  std::atomic<bool> functions_are_replaced = false;  // by the program, since it was compiled
  std::atomic<const char*> last_refusal = nullptr;
  std::atomic<bool> head_was_on_our_kernels = false;

 private:
  const char* why_not(Arguments arguments) const;
  std::shared_ptr<const Steps> steps_for(Arguments arguments) const;

  CallDescription description_;
  std::shared_ptr<const Steps> steps_;
  TensorBits drawn_operands_ = 0;  // bit i is operand i
  PlanCache plans_;
};

}  // namespace postops
