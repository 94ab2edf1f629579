// Chooses how threads share the elements of a pass that has sums.
#pragma once

#include <ATen/ceil_div.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "kernels/common/pass.h"

namespace postops::cuda {

// The elements are seen as slices, each cut into rows, the last of which may be short. A thread
// walks down one column of packs in one slice, and keeps meeting the same sums.
struct Cut {
  int64_t slice_length = 0;
  int64_t row_length = 0;  // 0 where threads add nothing up
  uint32_t sums = 0;       // a bit for each view that threads add up
};

// A dimension that a layout is summed along. The last is the implicit one, in which it repeats.
struct SummedDim {
  int index;
  int64_t step;  // elements from one term of a sum to the next
};

// The summed dimension whose steps make up a slice. Like every extent in a layout, `slice_length`
// is a product of the pass's innermost sizes, so the smaller of two divides the larger.
inline std::optional<SummedDim> dim_across(const Layout& layout, int64_t slice_length) {
  SummedDim dim{0, 1};
  while (dim.index < layout.rank && dim.step * layout.size[dim.index] < slice_length) {
    dim.step *= layout.size[dim.index++];
  }
  if (dim.index < layout.rank && layout.stride[dim.index] != 0) return std::nullopt;
  return dim;
}

// Where the partial sums belong: one row stands for each slice.
inline Layout layout_of_partials(Layout layout, const Cut& cut) {
  const SummedDim dim = *dim_across(layout, cut.slice_length);
  if (dim.index < layout.rank) {
    int64_t& size = layout.size[dim.index];
    size = size * dim.step / cut.slice_length * (cut.row_length / dim.step);
  }
  return layout;
}

// Finds the cut with the least work: the elements that threads visit, those past the end of a slice
// included, plus the values that are left to add up afterwards.
class CutSearch {
 public:
  // A thread takes `packs` rows at a time, and `pack` elements of each.
  CutSearch(const Pass& pass, int pack, int packs) : pass_(pass), pack_(pack), packs_(packs) {
    for (int i = 0; i < pass.view_count; ++i) all_sums_ |= uint32_t(pass.views[i].summed) << i;
    least_work_ = pass.numel * (1 + count(all_sums_));
    for (uint32_t sums = all_sums_; sums != 0; sums = (sums - 1) & all_sums_) try_sums(sums);
  }

  Cut best() const { return best_; }

 private:
  // About what a large GPU keeps resident.
  static constexpr int64_t kThreadsToFillGpu = 128 * 1024;
  static constexpr int64_t kMaxRows = 64;
  static constexpr int64_t kWarpSize = 32;

  static int count(uint32_t views) { return __builtin_popcount(views); }

  const Layout& first_of(uint32_t views) const { return pass_.views[__builtin_ctz(views)].layout; }

  // A slice is the whole tensor, or ends where a summed dimension does.
  void try_sums(uint32_t sums) {
    try_slices(sums, pass_.numel);
    for (uint32_t rest = sums; rest != 0; rest &= rest - 1) {
      const Layout& layout = first_of(rest);
      int64_t extent = 1;
      for (int d = 0; d < layout.rank; ++d) {
        extent *= layout.size[d];
        if (layout.stride[d] == 0 && extent % pack_ == 0) try_slices(sums, extent);
      }
    }
  }

  void try_slices(uint32_t sums, int64_t slice_length) {
    int64_t unit = pack_;  // rows hold a whole number of packs, and of every sum's steps
    for (uint32_t rest = sums; rest != 0; rest &= rest - 1) {
      const std::optional<SummedDim> dim = dim_across(first_of(rest), slice_length);
      if (!dim) return;
      unit = std::lcm(unit, dim->step);
    }
    // More rows leave fewer partial sums, but also fewer threads, and less for a warp to read in
    // one piece.
    const int64_t wanted = std::min(pass_.numel / kThreadsToFillGpu, slice_length / kWarpSize);
    const int64_t rows = std::clamp(at::round_up(wanted / pack_, packs_), packs_, kMaxRows);
    const int64_t row_length = at::round_up(at::ceil_div(slice_length, rows), unit);
    try_cut({slice_length, row_length, sums});
    if (unit < row_length && unit * rows > row_length) {
      try_cut({slice_length, row_length - unit, sums});  // rounding up may have emptied rows
    }
  }

  void try_cut(const Cut& cut) {
    const int64_t rows = at::ceil_div(cut.slice_length, cut.row_length);
    const int64_t columns = pass_.numel / cut.slice_length * cut.row_length;
    const int64_t work = columns * (at::round_up(rows, packs_) + count(cut.sums)) +
                         pass_.numel * count(all_sums_ & ~cut.sums);
    if (rows <= kMaxRows && work < least_work_) best_ = cut, least_work_ = work;
  }

  const Pass& pass_;
  int64_t pack_, packs_;
  uint32_t all_sums_ = 0;
  Cut best_;
  int64_t least_work_;
};

}  // namespace postops::cuda
