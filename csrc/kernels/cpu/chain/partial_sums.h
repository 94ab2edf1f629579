// The accumulators of broadcast operands' gradients. Each chunk of a pass has its own, and the
// chunks are added in order, so the bits do not depend on the number of threads.
#pragma once

#include <ATen/Dispatch.h>
#include <ATen/ceil_div.h>

#include <algorithm>
#include <memory>

#include "kernels/common/engine.h"
#include "kernels/cpu/huge_pages.h"
#include "kernels/cpu/parallel.h"

namespace postops::cpu {

// A summed view. Its result is dense, and in the same order as the pass.
struct Sum {
  int view;
  const at::TensorBase* result;
  // The pass's elements are cut into slices that add to separate parts of the result, such as the
  // images under a gate. A bias meets all of its elements again and again, and so has one slice.
  int64_t slice_terms, slice_sums;

  static Sum of(const Pass& pass, int view, const at::TensorBase& result) {
    const Layout& layout = pass.views[view].layout;
    const bool repeats = layout.rank == 0 || period_of(layout) < pass.numel;
    const int64_t slices = repeats ? 1 : layout.size[layout.rank - 1];
    return {view, &result, pass.numel / slices, result.numel() / slices};
  }
};

class PartialSums {
 public:
  PartialSums(c10::ArrayRef<Sum> sums, int64_t numel, int64_t chunk)
      : sums_(sums), chunks_(at::ceil_div(numel, chunk)) {
    int64_t size = 0;
    for (int64_t begin = 0; begin < numel; begin += chunk) {
      for (const Sum& sum : sums) {
        const int64_t first = begin / sum.slice_terms * sum.slice_sums;
        const int64_t end =
            at::ceil_div(std::min(begin + chunk, numel), sum.slice_terms) * sum.slice_sums;
        parts_.push_back({first, end, size - first});
        size += end - first;
      }
      size += kDoublesPerLine;
    }
    memory_.reset(new double[size]);
    advise_huge_pages(memory_.get(), size * sizeof(double));
  }

  int64_t chunks() const { return chunks_; }

  // Clears a chunk's accumulators. `totals[view]` is then indexed like the view's result.
  void open(int64_t chunk, double** totals) const {
    for (size_t s = 0; s < sums_.size(); ++s) {
      const Part& own = part(chunk, s);
      totals[sums_[s].view] = totals_of(own);
      std::fill(totals_of(own) + own.first, totals_of(own) + own.end, 0.0);
    }
  }

  void write_results() const {
    for (size_t s = 0; s < sums_.size(); ++s) {
      for (int64_t c = 1; c < chunks_; ++c) carry(part(c - 1, s), part(c, s));
      const at::TensorBase& result = *sums_[s].result;
      const int64_t grain = at::ceil_div(chunks_ * kResultsPerThread, result.numel());
      AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, result.scalar_type(), "sums", [&] {
        scalar_t* data = result.mutable_data_ptr<scalar_t>();
        parallel_for(chunks_, grain, [&](int64_t first, int64_t last) {
          for (int64_t c = first; c < last; ++c) write_finished(c, s, data);
        });
      });
    }
  }

 private:
  // Between chunks, so that threads share no cache line.
  static constexpr int64_t kDoublesPerLine = 8;
  static constexpr int64_t kResultsPerThread = 32 * 1024;

  // The elements of one result that one chunk adds to.
  struct Part {
    int64_t first, end;
    int64_t origin;  // where element 0 would be in `memory_`
  };

  const Part& part(int64_t chunk, size_t sum) const { return parts_[chunk * sums_.size() + sum]; }
  double* totals_of(const Part& part) const { return memory_.get() + part.origin; }

  void carry(const Part& from, const Part& to) const {
    for (int64_t i = to.first; i < from.end; ++i) totals_of(to)[i] += totals_of(from)[i];
  }

  // Writes the elements that no later chunk adds to.
  template <class T>
  void write_finished(int64_t chunk, size_t sum, T* result) const {
    const Part& own = part(chunk, sum);
    const int64_t end = chunk + 1 < chunks_ ? part(chunk + 1, sum).first : own.end;
    std::transform(totals_of(own) + own.first, totals_of(own) + end, result + own.first,
                   [](double total) { return T(total); });
  }

  c10::ArrayRef<Sum> sums_;
  int64_t chunks_;
  c10::SmallVector<Part, kMaxPassOperands> parts_;
  std::unique_ptr<double[]> memory_;
};

}  // namespace postops::cpu
