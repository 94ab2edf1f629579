// The stage for runs that each repeat one value, such as a bias over the planes of NCHW.
#pragma once

#include "kernels/cpu/chain/stage_base.h"

namespace postops::cpu {
namespace {

template <class T>
class RunStage : Staged<T> {
  using Staged<T>::view, Staged<T>::layout, Staged<T>::sums, Staged<T>::memory;

 public:
  static bool suits(const View& view, const Layout& layout) {
    return std::is_floating_point_v<T> && layout.stride[0] == 0 &&
           layout.size[0] >= (view.summed ? kTileSize<T> : kShortestRun);
  }

  explicit RunStage(const Staged<T>& staged) : Staged<T>(staged) {
    memory.hold_computed_values();
    memory.stream.kind = Stream::kRuns;
    // No block can tell a longer run from this one.
    memory.stream.set_period(smaller(layout.size[0], kLongestBlock<T>));
    memory.point_at(memory.table);
    of_runs_.rank = layout.rank - 1;
    for (int d = 0; d < of_runs_.rank; ++d) {
      of_runs_.size[d] = layout.size[d + 1];
      of_runs_.stride[d] = layout.stride[d + 1];
    }
  }

  int64_t seek(int64_t) const { return kLongestBlock<T>; }

  void open(int64_t begin, int64_t count) {
    Stream& stream = memory.stream;
    const int64_t run = layout.size[0];
    first_run_ = begin / run;
    stream.phase = stream.period - smaller((first_run_ + 1) * run - begin, stream.period);
    const int64_t runs = runs_in(larger(count, kTileSize<T>));
    if (view.summed) {
      std::memset(memory.table, 0, runs * kVectorBytes);
    } else {
      memory.tabulate(view, of_runs_, first_run_, runs);
    }
  }

  // A remainder's padding lies past the last run, and so is left out.
  void close(int64_t, [[maybe_unused]] int64_t count) {
    if constexpr (std::is_floating_point_v<T>) {
      if (!view.summed) return;
      const int64_t runs = runs_in(count);
      for (int64_t i = 0; i < runs; ++i) {
        const auto terms = read<NativeVector<T>>(memory.table + i * kLanes<T>);
        memory.buffer[i] = horizontal_sum<T, kVectorBytes>(terms);
      }
      accumulate(of_runs_, first_run_, runs, memory.buffer, sums);
    }
  }

  void finish() {}

 private:
  int64_t runs_in(int64_t count) const { return memory.stream.place_of(count - 1).cycle + 1; }

  Layout of_runs_;
  int64_t first_run_;
};

}  // namespace
}  // namespace postops::cpu
