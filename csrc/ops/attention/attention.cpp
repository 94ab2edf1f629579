#include "ops/attention/attention.h"

#include <ATen/ExpandUtils.h>

#include "base/switches.h"
#include "base/tensor_checks.h"
#include "compat/internals.h"
#include "kernels/cpu/thresholds.h"
#include "ops/attention/attention_node.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/autograd/twin.h"
#include "ops/chain/passes/find_operator.h"
#include "ops/chain/passes/private_calls.h"
#include "ops/product/shape.h"

namespace postops {
namespace {

constexpr int64_t kQueryBit = 1, kKeyBit = 2, kValueBit = 4, kMaskBit = 8, kResultBit = 16;

int64_t heads_in(const at::Tensor& tensor) { return tensor.size(-3); }

bool has_usual_tensors(const AttentionArguments& a) {
  const auto is_usual = [&](const at::Tensor& tensor) {
    return products_can_read(tensor) && tensor.dim() == a.query.dim() &&
           tensor.dtype() == a.query.dtype() && tensor.size(-1) <= cpu::kWidestHead &&
           (tensor.dim() == 3 || tensor.size(0) == a.query.size(0));
  };
  if (a.query.is_nested() || (a.query.dim() != 3 && a.query.dim() != 4) ||
      a.query.scalar_type() == at::kDouble || !is_usual(a.query) || !is_usual(a.key) ||
      !is_usual(a.value)) {
    return false;
  }
  const int64_t heads = heads_in(a.query), key_heads = heads_in(a.key);
  return a.key.size(-1) == a.query.size(-1) && a.value.size(-2) == a.key.size(-2) &&
         heads_in(a.value) == key_heads &&
         (key_heads == heads || key_heads == 1 || (a.enable_gqa && heads % key_heads == 0));
}

bool has_usual_mask(const AttentionArguments& a) {
  const at::Tensor& mask = a.mask;
  if (!mask.defined()) return true;
  if (!is_ordinary(mask) || !mask.is_cpu() || !is_strided(mask) || mask.dim() < 2) return false;
  at::DimVector scores(a.query.sizes());
  scores.back() = a.key.size(-2);
  const at::ScalarType dtype = mask.scalar_type();
  return (!a.is_causal || a.least_largest_score) &&
         (dtype == at::kBool || dtype == at::kFloat || dtype == a.query.scalar_type()) &&
         mask.size(-1) == scores.back() && at::is_expandable_to(mask.sizes(), scores) &&
         storage_bytes_needed(mask) <= mask.storage().nbytes();
}

// The kernel gives an operand no gradient.
bool has_usual_chain(const AttentionArguments& a, const Chain& chain) {
  const auto is_usual = [&](const Step& step) {
    const Traits& traits = step.traits();
    if (traits.role != Role::none || traits.takes_mask || !traits.halves ||
        step.rounding != Rounding::none)
      return false;
    if (step.code == Code::hardtanh && step.first.real > step.second.real) return false;
    // The planner gives a bound of NaN another step.
    if (step.operand == kNone) return !std::isnan(step.first.real) && !std::isnan(step.second.real);
    const at::Tensor& operand = a.chain.operands[step.operand];
    const bool is_by_head = !step.dim && operand.dim() >= 3 &&
                            heads_in(operand) == heads_in(a.query) &&
                            operand.numel() == heads_in(operand);
    return products_can_read(operand) && operand.dim() <= a.query.dim() &&
           !needs_grad(operand, {}) && (operand.numel() == 1 || is_by_head);
  };
  return chain.size() <= kMaxPassSteps && std::all_of(chain.begin(), chain.end(), is_usual);
}

// PyTorch's own fused kernel calls libraries that are tuned for processors other than AMD's.
bool pays(const AttentionArguments& a, bool is_unfused_in_eager) {
  const int64_t queries = a.query.size(-2), keys = a.key.size(-2);
  if (queries < cpu::kFewestQueries || keys < cpu::kFewestQueries) return false;
  return is_unfused_in_eager || is_on_amd() ||
         (a.query.itemsize() == 2 && products_take(a.query.scalar_type()));
}

// A checkpoint's second run may have no mode, and must save what the first did.
bool must_show_its_operators() {
  return operators_are_watched() && (in_selective_checkpoint() || !has_saved_tensor_hooks());
}

}  // namespace

at::Tensor attention(AttentionArguments a) {
  if (!(0 <= a.dropout_p && a.dropout_p < 1) || in_func_transform() || must_show_its_operators() ||
      float32_is_lowered(/*for_convolutions=*/false))
    return {};
  if (!products_can_read(a.query)) return {};
  const bool is_written_out = a.least_largest_score.has_value();
  for (at::Tensor* tensor : {&a.query, &a.key, &a.value}) *tensor = as_autocast_gives(*tensor);
  if (a.mask.defined() && !is_written_out) a.mask = as_autocast_gives(a.mask);
  const NoAutocast no_autocast;
  const Chain chain =
      decode("scaled_dot_product_attention", a.chain.encoded(), a.chain.operands.size());
  if (!has_usual_tensors(a) || !has_usual_mask(a) || !has_usual_chain(a, chain)) return {};
  const bool is_unfused = is_written_out || !chain.empty() ||
                          attention_is_unfused(a.query, a.key, a.value, if_defined(a.mask),
                                               a.dropout_p, a.is_causal, a.scale, a.enable_gqa);
  // A fused kernel with dropout would draw other masks than ours.
  if ((!is_unfused && a.dropout_p > 0) || (switches.products_must_pay && !pays(a, is_unfused)))
    return {};
  if (is_written_out && !(is_all_finite(a.query) && is_all_finite(a.key) && is_all_finite(a.value)))
    return {};

  const bool is_recorded = needs_grad(a.query, {a.key, a.value, a.mask});
  // PyTorch's fused kernel keeps all five, but converts a boolean mask first.
  const int64_t dropped = is_unfused                                              ? -1
                          : a.mask.defined() && a.mask.scalar_type() == at::kBool ? kMaskBit
                                                                                  : 0;
  const int64_t copied = is_recorded ? a.exposed & dropped : 0;
  for (const auto& [bit, tensor] : {std::pair{kQueryBit, &a.query},
                                    {kKeyBit, &a.key},
                                    {kValueBit, &a.value},
                                    {kMaskBit, &a.mask}}) {
    if (!tensor->defined()) continue;
    if (tensor->stride(-1) != 1 && tensor->size(-1) > 1) {
      *tensor = tensor->contiguous();
    } else if (copied & bit || (is_recorded && tensor->is_inference())) {
      *tensor = twin_of(without_repeats(*tensor)).expand(tensor->sizes());
    }
  }
  return run_attention(a, chain,
                       {/*is_contiguous=*/is_unfused, /*is_copied=*/bool(copied & kResultBit)});
}

}  // namespace postops
