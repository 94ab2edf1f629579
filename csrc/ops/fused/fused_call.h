// One run of a head, of a chain, or of both. The backend and the public functions share it.
#pragma once

#include "ops/fused/call_plan.h"
#include "ops/fused/head.h"
#include "recompute/recipe.h"

namespace postops {

using Operands = c10::SmallVector<at::Tensor, kMaxPassOperands>;

// It has two halves, since the caller may have to see the chain's input: to draw a mask for it, or
// to find that it is not what the graph promised.
class C10_EXPORT FusedCall {
 public:
  // Without a head, `input` is the chain's. `known` has the recipes of the arguments.
  FusedCall(Head* head, at::Tensor input, std::shared_ptr<const Steps> steps, Operands operands,
            const Rules& rules, c10::ArrayRef<RecipePointer> known);

  // Laid out like the chain's input. It may not have its values yet.
  const at::Tensor& input() const { return input_; }
  bool head_is_on_our_kernels() const { return is_accepted_ && head_->runs_on_our_kernels(); }

  // Draws a mask for each dropout whose operand is undefined. `rates` has a number for each
  // operand.
  void draw_masks(c10::ArrayRef<double> rates, bool with_our_generator);

  // The rest of the call. Without a cache, it plans anew.
  at::Tensor finish(PlanCache* cache);
  // The result's, after finish(). It may be null.
  RecipePointer& recipe() { return recipe_; }

  // Or else: the head's result alone.
  at::Tensor finish_without_chain();
  // Null unless the head's result, which a chain of its own pass keeps, can be computed again.
  RecipePointer recipe_for_head();

 private:
  bool is_behind_head() const { return is_in_one_pass_ && recomputable_; }
  bool may_overwrite() const;
  void put_in_copies(TensorBits copied);
  std::optional<Ingredients> ingredients(const CallPlan& plan, TensorBits from_bits);
  bool reads_a_recipe() const;

  Head* head_;
  RecomputableHead* recomputable_;  // the same head, or null if it is of another kind
  at::Tensor input_;
  std::shared_ptr<const Steps> steps_;
  Operands operands_;
  const Rules& rules_;
  c10::ArrayRef<RecipePointer> known_;
  TensorBits exposed_;
  bool is_accepted_ = false, is_in_one_pass_ = false;
  RecipePointer recipe_;
};

const std::shared_ptr<const Steps>& no_steps();

// A view would hand its restrictions on to the result, and its node could save no values. One that
// is contiguous can be made into a tensor of its own.
inline bool can_hold_a_result(const at::Tensor& tensor) {
  return !tensor.is_view() || tensor.is_contiguous();
}

}  // namespace postops
