#include "ops/attention/attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "ops/chain/builder.h"
#include "ops/fused/copies.h"
#include "ops/fused/fused_call.h"
#include "recompute/saving.h"

namespace postops {
namespace {

// As PyTorch's separate operators compute them. Each factor takes the root of the scale.
at::Tensor attention_weights(const at::Tensor& query, const at::Tensor& key,
                             std::optional<at::Tensor> mask, bool is_causal,
                             std::optional<double> given_scale) {
  const double scale = given_scale.value_or(1 / std::sqrt(double(query.size(-1))));
  const double root = std::sqrt(std::abs(scale));
  if (is_causal)
    mask = at::ones({query.size(-2), key.size(-2)}, query.options().dtype(at::kBool)).tril();
  const at::Tensor scores = (query * std::copysign(root, scale)).matmul(key.mT() * root);
  if (mask)
    scores.add_(mask->scalar_type() == at::kBool ? additive_mask(*mask, query.scalar_type())
                                                 : *mask);
  return safe_softmax(scores);
}

// The dropped weights, and their recipe.
std::pair<at::Tensor, RecipePointer> dropped(const at::Tensor& weights, double p) {
  const bool is_double = weights.scalar_type() == at::kDouble;
  ChainBuilder chain;
  chain.append(Code::dropout, 0, is_double ? 1 / (1 - p) : double(1 / float(1 - p)),
               eagers_keep_mask(weights, p));
  Rules rules;
  rules.offers_recipe = weights.requires_grad();  // The softmax then keeps them anyway.
  FusedCall call(nullptr, weights, std::make_shared<const Steps>(chain.encoded(), 1),
                 chain.operands, rules, {});
  const at::Tensor result = call.finish(nullptr);
  return {result, call.recipe()};
}

}  // namespace

at::Tensor lean_attention(const at::Tensor& given_query, const at::Tensor& given_key,
                          const at::Tensor& given_value,
                          const std::optional<at::Tensor>& given_mask, double dropout_p,
                          bool is_causal, std::optional<double> scale, bool enable_gqa) {
  const at::Tensor query = as_autocast_gives(given_query), key = as_autocast_gives(given_key),
                   value = as_autocast_gives(given_value);
  std::optional<at::Tensor> mask =
      given_mask ? std::optional(as_autocast_gives(*given_mask)) : std::nullopt;
  const at::ScalarType dtype = query.scalar_type();
  const auto suits = [&](const at::Tensor& t) {
    return recipes_can_read(t) && !on_gpu(t.device()) && t.dim() == 4 && t.numel() > 0 &&
           t.scalar_type() == dtype;
  };
  const bool is_lean =
      dropout_p > 0 && dropout_p < 1 && !(is_causal && mask) && may_save_recipes() &&
      is_floating(dtype) && suits(query) && suits(key) && suits(value) &&
      (!mask || (recipes_can_read(*mask) &&
                 (mask->scalar_type() == at::kBool || mask->scalar_type() == dtype))) &&
      (!enable_gqa || (query.size(1) % key.size(1) == 0 && key.size(1) == value.size(1))) &&
      attention_is_unfused(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa);
  if (!is_lean) {
    return at::scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, scale,
                                            enable_gqa);
  }
  const NoAutocast no_autocast;
  const at::ScalarType wide = attention_dtype(dtype);
  const int64_t repeats = enable_gqa ? query.size(1) / key.size(1) : 1;
  const auto for_each_head = [&](const at::Tensor& shared) {
    return repeats > 1 ? shared.to(wide).repeat_interleave(repeats, 1) : shared.to(wide);
  };
  const auto [weights, recipe] = dropped(
      attention_weights(query.to(wide), for_each_head(key), mask, is_causal, scale), dropout_p);
  const at::Tensor values = for_each_head(value);
  const SavingRecipes saving({&recipe, size_t(recipe != nullptr)});
  return weights.matmul(values).to(dtype);
}

}  // namespace postops
