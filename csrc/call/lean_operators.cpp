#include "call/lean_operators.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/take.h>
#include <ATen/ops/where.h>

#include "autograd/twin.h"
#include "call/fused_call.h"
#include "chain/builder.h"
#include "chain/checks.h"
#include "plan/allocation.h"
#include "pytorch/autograd_internals.h"
#include "recipe/saving.h"

namespace postops {
namespace {

bool is_usual(const at::Tensor& tensor) {
  return is_ordinary(tensor) && is_strided(tensor) && !operators_are_watched();
}

// Max pooling's index into the input's plane, as a tap of its window. That would take a GPU a
// dozen launches, so there the index only loses its upper bytes.
struct Windows {
  int64_t kernel[2], stride[2], padding[2], width, plane;

  at::Tensor first_indices(const at::Tensor& like) const {
    const auto starts = [&](int d) {
      return at::arange(like.size(d - 2), like.options().dtype(at::kLong)) * stride[d] - padding[d];
    };
    return starts(0).unsqueeze(1) * width + starts(1);
  }

  // Then a tap is its own distance from the window's first index.
  bool is_narrow() const { return (kernel[0] - 1) * width + kernel[1] <= 256; }

  at::Tensor taps_of(const at::Tensor& indices) const {
    if (on_gpu(indices.device())) return indices.to(plane <= INT16_MAX ? at::kShort : at::kInt);
    if (is_narrow()) return indices.to(at::kByte).sub_(first_indices(indices).to(at::kByte));
    const at::Tensor offsets = at::arange((kernel[0] - 1) * width + kernel[1], indices.options());
    const at::Tensor row = offsets.floor_divide(width).clamp_max_(kernel[0] - 1);
    const at::Tensor tap = row * kernel[1] + (offsets - row * width);
    const at::Tensor own = indices.to(at::kInt).sub_(first_indices(indices).to(at::kInt));
    return look_up(tap.to(at::kByte), own);
  }

  at::Tensor indices_of(const at::Tensor& taps) const {
    if (on_gpu(taps.device())) return taps.to(at::kLong);
    if (is_narrow()) return taps.to(at::kLong).add_(first_indices(taps));
    const at::Tensor tap = at::arange(kernel[0] * kernel[1], taps.options().dtype(at::kLong));
    const at::Tensor offsets = tap.floor_divide(kernel[1]) * width + tap.remainder(kernel[1]);
    return look_up(offsets, taps).add_(first_indices(taps));
  }

  // The result is laid out like the dense `index`. That is widened to int64 a part at a time.
  static at::Tensor look_up(const at::Tensor& table, const at::Tensor& index) {
    constexpr int64_t kParts = 8;
    const at::Tensor result = fresh_like(index, table.scalar_type());
    const auto parts_of = [](const at::Tensor& t) {
      return t.as_strided({t.numel()}, {1}).chunk(kParts);
    };
    std::vector<at::Tensor> from = parts_of(index), to = parts_of(result);
    for (size_t i = 0; i < from.size(); ++i) at::take_out(to[i], table, from[i].to(at::kLong));
    return result;
  }
};

at::Tensor additive_mask(const at::Tensor& mask, at::ScalarType dtype) {
  const at::TensorOptions options = mask.options().dtype(dtype);
  return at::where(mask, at::scalar_tensor(0, options), at::scalar_tensor(-INFINITY, options));
}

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
  rules.offers_recipe = true, rules.kept_anyway = weights.requires_grad() ? kInputBit : 0;
  FusedCall call(nullptr, weights, std::make_shared<const Steps>(chain.encoded(), 1),
                 chain.operands, rules, {});
  const at::Tensor result = call.finish(nullptr);
  return {result, call.recipe()};
}

}  // namespace

at::Tensor lean_max_pool2d(const at::Tensor& input, at::IntArrayRef kernel, at::IntArrayRef stride,
                           at::IntArrayRef padding, bool ceil_mode) {
  const auto pool = [&] { return at::max_pool2d(input, kernel, stride, padding, 1, ceil_mode); };
  const bool has_pairs = kernel.size() == 2 && stride.size() == 2 && padding.size() == 2;
  if (!has_pairs || !is_usual(input) || !is_worth_a_recipe(input)) return pool();
  const auto pack = [&](const at::Tensor& tensor) -> std::optional<Ingredient> {
    if (tensor.is_floating_point()) return Ingredient::without_values(tensor);
    const int64_t plane = input.size(-2) * input.size(-1);
    if (kernel[0] * kernel[1] > 256 || plane > INT32_MAX || !tensor.is_non_overlapping_and_dense())
      return std::nullopt;
    const BelowAutograd below;
    const Windows windows{{kernel[0], kernel[1]},
                          {stride[0], stride[1]},
                          {padding[0], padding[1]},
                          input.size(-1),
                          plane};
    const auto compute = [windows](at::TensorList taps) { return windows.indices_of(taps[0]); };
    Ingredients taps{Ingredient::held(windows.taps_of(tensor))};
    return Ingredient::recomputed(std::make_shared<Recipe>(tensor, compute, std::move(taps)),
                                  tensor,
                                  /*is_reader=*/true);
  };
  const SavingRecipes::Packer packer = pack;
  const SavingRecipes saving(&packer);
  return pool();
}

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
    return is_usual(t) && !on_gpu(t.device()) && t.dim() == 4 && t.numel() > 0 &&
           t.scalar_type() == dtype;
  };
  const bool is_lean =
      dropout_p > 0 && dropout_p < 1 && !(is_causal && mask) && may_save_recipes() &&
      is_floating(dtype) && suits(query) && suits(key) && suits(value) &&
      (!mask ||
       (is_usual(*mask) && (mask->scalar_type() == at::kBool || mask->scalar_type() == dtype))) &&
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

std::pair<at::Tensor, RecipePointer> copy_with_recipe(const at::Tensor& tensor,
                                                      const CopyKind& kind,
                                                      const std::optional<Holding>& holding,
                                                      c10::ArrayRef<RecipePointer> known) {
  const bool copies =
      tensor.scalar_type() != kind.dtype || (kind.is_contiguous && !tensor.is_contiguous());
  if (!copies || !is_usual(tensor) || is_trainable(tensor)) return {tensor, nullptr};
  // On a GPU, the number that hides a score depends on the kernel that attention chooses.
  if (tensor.scalar_type() == at::kBool && on_gpu(tensor.device())) return {tensor, nullptr};
  std::optional<Ingredients> ingredients;
  if (holding && is_worth_a_recipe(tensor.numel() * c10::elementSize(kind.dtype))) {
    // Like the view that PyTorch keeps of a weight, an alias ignores an assignment to `.data`.
    ingredients = gather_ingredients(alias_of(tensor), *holding, tensor.numel(), kind.dtype, known);
  }
  if (!ingredients && !kind.is_shared) return {tensor, nullptr};
  const auto copy = [kind](at::TensorList tensors) {
    const BelowAutograd below;
    if (tensors[0].scalar_type() == at::kBool) return additive_mask(tensors[0], kind.dtype);
    const auto format =
        kind.is_contiguous ? at::MemoryFormat::Contiguous : at::MemoryFormat::Preserve;
    return tensors[0].to(kind.dtype, /*non_blocking=*/false, /*copy=*/true, format);
  };
  // As a twin, it has autograd cast each reader's gradient back before adding them.
  const at::Tensor result = copy(tensor);
  if (needs_grad(tensor, {})) share_place_in_graph(result, tensor);
  if (!ingredients) return {result, nullptr};
  return {result, std::make_shared<Recipe>(result, copy, std::move(*ingredients))};
}

}  // namespace postops
