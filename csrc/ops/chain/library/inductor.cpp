#include "ops/chain/library/inductor.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "compat/internals.h"
#include "ops/chain/passes/save_plan.h"

namespace postops {
namespace {

// Elements for each thread, from which the gain pays for calling an operator from the graph.
constexpr int64_t kLeastForMasks = 1 << 14;
constexpr int64_t kLeastForFunctions = 1 << 15;

bool saves_booleans(const Step& step) { return step.traits().inductor == Inductor::booleans; }

bool has_slow_function(const Step& step, bool training) {
  const Inductor slow_at = step.traits().inductor;
  return slow_at == Inductor::always || (slow_at == Inductor::forward && !training);
}

bool gains_from_masks(const Chain& chain, at::TensorList operands, Wanted wanted, int64_t count) {
  // Where backward needs values anyway, Inductor recomputes the booleans from them, and wins.
  for (size_t k = 0; k < chain.size(); ++k) {
    if (wanted.reads(chain, k) & kValue) return false;
  }
  // So it does for a last step after a normalisation. A bias tells that a product came before.
  const bool biased = chain[0].operand != kNone && operands[0].dim() > 0 &&
                      size_hint(operands[0].sym_numel()).value_or(count) < count;
  return std::any_of(chain.begin(), chain.end() - !biased, saves_booleans);
}

}  // namespace

bool beats_inductor(const Chain& chain, const at::Tensor& input, at::TensorList operands,
                    bool training) {
  if (!input.is_cpu() || !input.is_floating_point() || chain.empty()) return false;
  const int64_t count = size_hint(input.sym_numel()).value_or(0);
  const int64_t share = count / at::get_num_threads();
  if (training && share >= kLeastForMasks && operands.size() <= Wanted::kMaxOperands &&
      gains_from_masks(chain, operands, Wanted::of(input, operands), count)) {
    return true;
  }
  // In float64 the engines call the same library functions as Inductor.
  return share >= kLeastForFunctions && input.scalar_type() != at::kDouble &&
         std::any_of(chain.begin(), chain.end(),
                     [&](const Step& step) { return has_slow_function(step, training); });
}

}  // namespace postops
