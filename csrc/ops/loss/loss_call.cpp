#include "ops/loss/loss_call.h"

#include <ATen/ops/full.h>

#include "base/switches.h"
#include "compat/internals.h"
#include "kernels/common/engine.h"
#include "kernels/cpu/thresholds.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/checks.h"
#include "ops/loss/linear_node.h"
#include "ops/loss/logit_chain.h"
#include "ops/loss/logits_node.h"
#include "ops/loss/operators.h"
#include "recompute/saving.h"

namespace postops {
namespace {

// An H100 saves about 0.25 ms on this many, which is what the call costs its host beyond PyTorch's.
constexpr int64_t kLogitsToPayForLaunches = 16 << 20;

bool is_readable(const at::Tensor& tensor) {
  if (!tensor.defined()) return true;
  if (!is_ordinary(tensor) || !is_strided(tensor)) return false;
  return check_backed("cross_entropy", tensor), true;
}

// If not, PyTorch words the refusal.
bool accepts(const LossCall& call, int64_t rows, int64_t classes, at::Device device) {
  const auto& [target, weight, reduction, ignore_index, smoothing, statistics] = call.criterion;
  const auto suits_classes = [&](const at::Tensor& operand) {
    return is_readable(operand) && (operand.numel() == 1 || operand.numel() == classes);
  };
  // Selective checkpointing keeps the results of PyTorch's operators, by their names.
  return !in_func_transform() && !in_selective_checkpoint() && smoothing >= 0 && smoothing <= 1 &&
         is_readable(target) && target.scalar_type() == at::kLong && target.device() == device &&
         !target.is_inference() && target.numel() > 0 &&
         target.numel() == (call.rows.defined() ? call.rows.numel() : rows) &&
         is_readable(weight) &&
         (!weight.defined() || (weight.sizes().equals({classes}) && weight.device() == device &&
                                !weight.requires_grad() && !weight.is_inference())) &&
         std::all_of(call.operands.begin(), call.operands.end(), suits_classes) &&
         loss_pays(target.numel(), classes, call.logits_dtype, device, statistics != 0);
}

// It ignores the rows that no target judges.
Criterion for_every_row(const LossCall& call, int64_t rows) {
  Criterion criterion = call.criterion;
  criterion.target = criterion.target.contiguous().flatten();
  if (!call.rows.defined()) return criterion;
  criterion.target = at::full({rows}, criterion.ignore_index, criterion.target.options())
                         .index_copy_(0, call.rows.flatten(), criterion.target);
  return criterion;
}

at::Tensor for_each_target(const LossCall& call, const at::Tensor& loss) {
  if (call.criterion.reduction != at::Reduction::None || call.criterion.statistics) return loss;
  const at::Tensor judged = call.rows.defined() ? loss.index_select(0, call.rows.flatten()) : loss;
  return untracked_view(judged, call.criterion.target.sizes());
}

}  // namespace

bool loss_pays(int64_t rows, int64_t classes, at::ScalarType dtype, at::Device device,
               bool has_statistics) {
  if (rows * classes == 0 || !engine_for(device.type())) return false;
  const int64_t fewest = on_gpu(device) ? kLogitsToPayForLaunches : cpu::kLogitsToPayForACall;
  // In 16 bits, a row's own numbers would outweigh its logits first.
  const int64_t for_a_row = cpu::kLogitsToPayForARow * (c10::elementSize(dtype) == 2 ? 3 : 1);
  // Further operators finish the results from statistics.
  const int64_t cost = has_statistics ? 3 : 1;
  return !switches.losses_must_pay || rows * (classes - cost * for_a_row) >= cost * fewest;
}

at::Tensor LossCall::of_logits(const at::Tensor& logits, int64_t class_dim,
                               LogitsOrigin origin) const {
  if (!is_readable(logits) || logits.scalar_type() != logits_dtype || logits.numel() == 0 ||
      logits.dim() < 2)
    return {};
  // PyTorch saves log-probabilities, which lose far less than logits to a hook that compresses.
  if (needs_grad(logits, operands) && !SavingRecipes::is_active() && saved_tensors_may_change()) {
    return {};
  }
  const int64_t classes = logits.size(class_dim), count = logits.numel() / classes;
  if (!accepts(*this, count, classes, logits.device())) return {};
  // Where the classes are not the last dimension, the CPU's kernel counts them in float32.
  if (criterion.statistics & kArgmaxBits && classes > 1 << 24) return {};
  const ChainBuilder steps = chain_for_blocks(chain, operands, logits_dtype);
  check_chain("cross_entropy", decode("cross_entropy", steps.encoded(), operands.size()),
              logits.movedim(class_dim, 1), steps.operands);
  return for_each_target(
      *this, loss_of_logits(logits, class_dim, origin, steps, for_every_row(*this, count)));
}

at::Tensor LossCall::of_product(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& bias, bool may_use_own_products,
                                bool wants_no_logits) const {
  if (!is_readable(input) || !is_readable(weight) || !is_readable(bias) || input.numel() == 0)
    return {};
  const int64_t features = input.size(-1), count = input.numel() / features,
                classes = weight.size(0);
  if (!accepts(*this, count, classes, input.device()) ||
      product_dtype(criterion.op(), input, weight, bias) != logits_dtype) {
    return {};
  }
  const bool is_trained = needs_grad(input, {weight, bias}) || needs_grad(input, operands);
  const bool is_late = is_trained && !can_differentiate_early(logits_dtype, criterion.reduction);
  // Eager keeps the weight only for the input's gradient. A checkpoint would add a third run.
  if (is_late && (!input.requires_grad() || has_users_hooks())) return {};
  // A chunk's copies of the input and the early gradients must take no more than the logits would.
  const int64_t lines = is_trained ? weight.requires_grad() * classes + 3 * count : count;
  const int64_t logits_bytes = criterion.target.numel() * classes * c10::elementSize(logits_dtype);
  const int64_t number_bytes = c10::elementSize(computed_type(logits_dtype));
  if (switches.losses_must_pay && lines * features * number_bytes > logits_bytes) return {};
  const ChainBuilder steps = chain_for_blocks(chain, operands, logits_dtype);
  LinearLoss loss{{input.reshape({count, features}), weight, bias},
                  logits_dtype,
                  steps.encoded(),
                  for_every_row(*this, count),
                  may_use_own_products};
  loss.tensors.insert(loss.tensors.end(), steps.operands.begin(), steps.operands.end());
  if (is_late && !wants_no_logits && switches.losses_must_pay && !second_product_pays(loss))
    return {};
  return for_each_target(*this, differentiable_linear_loss(std::move(loss)));
}

}  // namespace postops
