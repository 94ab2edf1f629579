#include "ops/norm/shape.h"

#include <ATen/ceil_div.h>

#include "kernels/cpu/thresholds.h"
#include "ops/chain/chain.h"
#include "ops/chain/passes/private_calls.h"

namespace postops {
namespace {

using cpu::Sets;

// Short lines are laid side by side, up to a length that pays for the loop over them.
int64_t widened(int64_t line, int64_t set_length) {
  return line * std::min(at::ceil_div(cpu::kNarrowestColumns, line), set_length / line);
}

std::optional<NormShape> shape_of_rows(int64_t rank, const at::Tensor& input) {
  int64_t width = 1;
  for (int64_t d = input.dim() - 1; d >= input.dim() - rank; --d) {
    if (input.size(d) > 1 && input.stride(d) != width) return std::nullopt;
    width *= input.size(d);
  }
  return NormShape{Sets::kRows, width, 1, width, input.numel() / width};
}

NormShape shape_of_batch(const at::Tensor& input) {
  const int64_t channels = input.size(1), numel = input.numel();
  const int64_t plane = channels == 1 ? numel : input.stride(1);
  if (plane >= cpu::kShortestPlane) {
    return {Sets::kPlanes, plane, channels, 1, channels, channels, channels};
  }
  const int64_t width = widened(channels * plane, numel);
  return {Sets::kPixels, numel, 1, width, channels, channels, channels, plane};
}

std::optional<NormShape> shape_of_groups(int64_t groups, const at::Tensor& input) {
  const int64_t images = input.size(0), channels = input.size(1), image = input.numel() / images;
  const int64_t plane = image / channels, cells = images * channels;
  if (plane < cpu::kShortestPlane) return std::nullopt;
  if (images > 1 && input.stride(0) != image) return std::nullopt;
  if (channels == 1 || input.stride(1) == plane) {
    return NormShape{Sets::kPlanes, plane, cells, 1, images * groups, channels, cells};
  }
  if (input.stride(1) != 1) return std::nullopt;
  // Each image has coefficients for a whole line, which must stay small beside it.
  const int64_t width = widened(channels, image / cpu::kShortestPlane);
  return NormShape{Sets::kPixels, image, images, width, images * groups, channels, cells};
}

// The most that run.cpp holds at once, besides the results. `computed` is the size of that type.
int64_t scratch_bytes(const NormShape& shape, int64_t numel, int64_t computed, bool is_trained) {
  constexpr int64_t kTwoSums = 2 * sizeof(double), kSlot = sizeof(cpu::Slot);
  const int64_t of_statistics = shape.statistics * kTwoSums;
  // A chunk's columns have a slot and two running sums each. Further chunks come only with
  // kLinesPerSlot lines each, so they add a small share.
  const int64_t of_columns = shape.width * (kSlot + 2 * computed);
  if (shape.sets == Sets::kRows) {
    return of_statistics + (is_trained ? of_columns : 0) + 2 * shape.width * computed;
  }
  const int64_t of_other_sets = (numel / shape.set_length - 1) * shape.width * kSlot;
  return of_statistics + of_columns + of_other_sets + 3 * shape.coefficients() * computed +
         (shape.cells + shape.channels) * kTwoSums;
}

// It follows what PyTorch's own holds besides its results.
int64_t affordable_bytes(NormKind kind, const at::Tensor& input, int64_t computed) {
  if (kind == NormKind::rms) return 2 * input.numel() * computed;  // several widened tensors
  if (kind == NormKind::batch) return input.nbytes() * 3 / 4;      // one tensor, in backward
  return input.nbytes() / 4;
}

}  // namespace

bool is_norm_parameter(const at::Tensor& tensor, at::IntArrayRef shape, const at::Tensor& input) {
  if (!tensor.defined()) return true;
  const at::ScalarType dtype = input.scalar_type();
  return heads_can_read(tensor) && tensor.device() == input.device() && tensor.sizes() == shape &&
         (tensor.scalar_type() == dtype || tensor.scalar_type() == computed_type(dtype));
}

bool has_valid_tensors(const Norm& norm, const at::Tensor& input) {
  if (!heads_can_read(input) || !input.is_non_overlapping_and_dense()) return false;
  const int64_t rank = input.dim();
  if (norm.has_rows() ? norm.size < 1 || norm.size > rank : rank < 2) return false;
  const at::IntArrayRef shape =
      norm.has_rows() ? input.sizes().slice(rank - norm.size) : input.sizes().slice(1, 1);
  if (!is_norm_parameter(norm.weight, shape, input) ||
      !is_norm_parameter(norm.bias, shape, input) || !have_one_dtype(norm.weight, norm.bias)) {
    return false;
  }
  if (norm.kind == NormKind::group) return norm.size > 0 && input.size(1) % norm.size == 0;
  // One value for each channel has no variance.
  return norm.has_rows() || (norm.kind == NormKind::batch && input.numel() > input.size(1));
}

std::optional<NormShape> NormShape::of(const Norm& norm, const at::Tensor& input) {
  if (on_gpu(input.device()) || norm.widens || !has_valid_tensors(norm, input)) return std::nullopt;
  if (norm.has_rows()) return shape_of_rows(norm.size, input);
  return norm.kind == NormKind::group ? shape_of_groups(norm.size, input) : shape_of_batch(input);
}

bool NormShape::pays(const Norm& norm, const at::Tensor& input, bool is_trained) const {
  if (sets == Sets::kRows && width < cpu::kNarrowestRow && statistics > cpu::kFewRows) return false;
  // This bounds the time too, since one thread fills most of that memory.
  const int64_t computed = c10::elementSize(computed_type(input.scalar_type()));
  return scratch_bytes(*this, input.numel(), computed, is_trained) <=
         std::max(cpu::kSmallNormScratchBytes, affordable_bytes(norm.kind, input, computed));
}

NormShape NormShape::as_measured() const {
  if (sets != Sets::kPlanes) return *this;
  return {sets, set_length * (cells / statistics), statistics, 1, statistics, channels, statistics};
}

}  // namespace postops
