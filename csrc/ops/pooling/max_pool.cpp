#include "ops/pooling/max_pool.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/take.h>

#include "ops/chain/passes/allocation.h"
#include "ops/fused/call_recipe.h"
#include "recompute/saving.h"

namespace postops {
namespace {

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

}  // namespace

at::Tensor lean_max_pool2d(const at::Tensor& input, at::IntArrayRef kernel, at::IntArrayRef stride,
                           at::IntArrayRef padding, bool ceil_mode) {
  const auto pool = [&] { return at::max_pool2d(input, kernel, stride, padding, 1, ceil_mode); };
  const bool has_pairs = kernel.size() == 2 && stride.size() == 2 && padding.size() == 2;
  if (!has_pairs || !recipes_can_read(input) || !is_worth_a_recipe(input)) return pool();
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

}  // namespace postops
