#include "ops/chain/overlap.h"

#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <vector>

#include "compat/internals.h"

namespace postops {
namespace {

int64_t extent_of(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t extent = 1;
  for (size_t d = 0; d < sizes.size(); ++d) extent += (sizes[d] - 1) * strides[d];
  return extent;
}

using StrideAndSize = std::pair<int64_t, int64_t>;

// Marks every address below `offset` in the first `rank` dimensions. True if one was marked.
bool revisits(const StrideAndSize* dims, size_t rank, int64_t offset, std::vector<bool>& seen) {
  if (rank == 0) {
    const bool again = seen[offset];
    seen[offset] = true;
    return again;
  }
  const auto [stride, size] = dims[rank - 1];
  for (int64_t i = 0; i < size; ++i) {
    if (revisits(dims, rank - 1, offset + i * stride, seen)) return true;
  }
  return false;
}

}  // namespace

bool overlaps_itself(const at::Tensor& tensor) {
  if (has_symbolic_sizes(tensor)) {
    return at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
  }
  if (tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return false;

  c10::SmallVector<StrideAndSize, 8> dims;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) dims.emplace_back(tensor.stride(d), tensor.size(d));
  }
  std::sort(dims.begin(), dims.end());
  // A dimension that steps over all the smaller ones adds no overlap. Slices have only such.
  int64_t extent = 1, tangled_extent = 1;
  size_t tangled = 0;
  for (size_t d = 0; d < dims.size(); ++d) {
    const bool steps_over = dims[d].first >= extent;
    extent += (dims[d].second - 1) * dims[d].first;
    if (!steps_over) tangled = d + 1, tangled_extent = extent;
  }
  if (tangled == 0) return false;
  std::vector<bool> seen(tangled_extent);
  return revisits(dims.data(), tangled, 0, seen);
}

bool byte_ranges_meet(const at::Tensor& x, const at::Tensor& y) {
  const auto begin = [](const at::Tensor& t) { return uintptr_t(t.const_data_ptr()); };
  const auto end = [&](const at::Tensor& t) { return begin(t) + extent_of(t) * t.itemsize(); };
  return x.device() == y.device() && begin(x) < end(y) && begin(y) < end(x);
}

bool shares_memory(const at::Tensor& x, const at::Tensor& y) {
  return x.is_alias_of(y) || (x.numel() > 0 && y.numel() > 0 && byte_ranges_meet(x, y));
}

}  // namespace postops
