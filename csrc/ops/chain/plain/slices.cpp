#include "ops/chain/plain/slices.h"

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>

#include "compat/internals.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/private_calls.h"

namespace postops {
namespace {

// The temporaries of a sixteenth are together about as large as one whole tensor.
constexpr int64_t kSliceCount = 16;
// On fewer elements, an operator would leave threads idle, or cost more to call than to run.
constexpr int64_t kLeastForEachThread = 1 << 15, kLeastOnGpu = 1 << 22;

struct Cut {
  int64_t dim_from_end, start, length;
};
using Slice = c10::SmallVector<Cut, 2>;

at::Tensor part_of(at::Tensor tensor, const Slice& slice) {
  for (const auto [dim, start, length] : slice) {
    if (tensor.defined() && tensor.dim() >= -dim && tensor.size(dim) > 1)
      tensor = tensor.narrow(dim, start, length);
  }
  return tensor;
}

// Cuts each of the slices along `dim`, into parts of at least `least` elements.
std::vector<Slice> cut(const std::vector<Slice>& slices, const at::Tensor& whole, int64_t dim,
                       int64_t least) {
  const int64_t size = whole.size(dim);
  const int64_t length = (least - 1) / (part_of(whole, slices[0]).numel() / size) + 1;
  std::vector<Slice> parts;
  for (const Slice& slice : slices) {
    for (int64_t start = 0; start < size; start += length) {
      parts.emplace_back(slice).push_back(
          {dim - whole.dim(), start, std::min(length, size - start)});
    }
  }
  return parts;
}

std::vector<Slice> slices_of(const at::Tensor& whole, at::IntArrayRef order, uint64_t divisible) {
  const int64_t least =
      std::max(whole.numel() / kSliceCount,
               on_gpu(whole.device()) ? kLeastOnGpu : kLeastForEachThread * at::get_num_threads());
  std::vector<Slice> slices(1);
  for (const int64_t dim : order) {
    // A second cut follows only where the first left single indices, so slices keep their order.
    if (part_of(whole, slices[0]).numel() < 2 * least) break;
    if (divisible >> dim & 1) slices = cut(slices, whole, dim, least);
  }
  return slices;
}

}  // namespace

std::vector<at::Tensor> in_slices(const at::Tensor& whole, at::IntArrayRef order,
                                  uint64_t divisible, at::TensorList arguments,
                                  c10::ArrayRef<ResultKind> results, OnSlice function) {
  const auto is_usual = [](const at::Tensor& t) { return !t.defined() || is_ordinary(t); };
  // A graph would keep every slice's temporaries anyway.
  const bool may_cut = !at::GradMode::is_enabled() && !in_func_transform() &&
                       std::all_of(arguments.begin(), arguments.end(), is_usual);
  const auto slices = may_cut ? slices_of(whole, order, divisible) : std::vector<Slice>(1);

  std::vector<at::Tensor> totals(results.size());
  int64_t offset = 0;
  for (const Slice& slice : slices) {
    std::vector<at::Tensor> parts;
    for (const at::Tensor& argument : arguments) parts.push_back(part_of(argument, slice));
    parts = function(std::move(parts), offset);
    if (slices.size() == 1) {
      totals = std::move(parts);
      break;
    }
    offset += part_of(whole, slice).numel();
    for (size_t i = 0; i < totals.size(); ++i) {
      if (!parts[i].defined()) continue;
      const auto& [sizes, dtype] = results[i];
      const bool is_sum = c10::multiply_integers(sizes) < whole.numel();
      if (!totals[i].defined()) {
        totals[i] =
            fresh_in_order(c10::fromIntArrayRefSlow(sizes), whole.dim() - sizes.size(), order,
                           parts[i].options().dtype(is_sum ? computed_type(dtype) : dtype));
        if (is_sum) totals[i].zero_();
      }
      is_sum ? part_of(totals[i], slice).add_(parts[i]) : part_of(totals[i], slice).copy_(parts[i]);
    }
  }
  for (size_t i = 0; i < totals.size(); ++i) {
    if (totals[i].defined()) totals[i] = totals[i].to(results[i].dtype);
  }
  return totals;
}

}  // namespace postops
