// The stage for a short pattern that repeats, such as a bias in channels-last. Short runs are slow
// to walk, so the pattern is laid out once, and tiles go round it.
#pragma once

#include "kernels/cpu/chain/stage_base.h"

namespace postops::cpu {
namespace {

template <class T>
class TableStage : Staged<T> {
  using Staged<T>::view, Staged<T>::layout, Staged<T>::sums, Staged<T>::memory;

 public:
  static bool suits(const View& view, int64_t numel) {
    const int64_t period = period_of(view.layout);
    const bool repeats = view.summed || (!view.written && (period < numel || period == 1));
    return repeats && period <= kBufferSize<T>;
  }

  TableStage(const Staged<T>& staged, int64_t length)
      : Staged<T>(staged), period_(period_of(layout)), cycle_(period_) {
    memory.hold_computed_values();
    // Whole vectors keep the accesses aligned. A longer table gives each of its sums fewer terms.
    const int64_t longest = smaller(length, kBufferSize<T>);
    while ((cycle_ % kLanes<T> != 0 || view.summed) && 2 * cycle_ <= longest) cycle_ *= 2;
    if (cycle_ == 1) cycle_ = 2;
    memory.stream.set_period(cycle_);
    if (view.summed) {
      std::memset(memory.table, 0, size() * sizeof(T));
      return;
    }
    memory.tabulate(view, layout, 0, period_);
    for (int64_t done = period_; done < size(); done *= 2) {
      std::memcpy(memory.table + done, memory.table, smaller(done, size() - done) * sizeof(T));
    }
  }

  int64_t seek(int64_t) const { return kLongestBlock<T>; }

  void open(int64_t begin, int64_t count) {
    const bool buffered = is_summed_remainder(count);
    if (buffered) std::memset(memory.buffer, 0, kTileSize<T> * sizeof(T));
    memory.point_at(buffered ? memory.buffer : memory.table);
    memory.stream.phase = buffered ? 0 : begin % cycle_;
  }

  void close([[maybe_unused]] int64_t begin, [[maybe_unused]] int64_t count) {
    if constexpr (std::is_floating_point_v<T>) {
      if (is_summed_remainder(count)) accumulate(layout, begin, count, memory.buffer, sums);
    }
  }

  void finish() {
    if constexpr (std::is_floating_point_v<T>) {
      if (!view.summed) return;
      fold(memory.table, size(), period_);
      accumulate(layout, 0, period_, memory.table, sums);
    }
  }

 private:
  int64_t size() const { return cycle_ + kTileSize<T>; }

  // The terms of its padding must not reach the table.
  bool is_summed_remainder(int64_t count) const { return view.summed && count < kTileSize<T>; }

  int64_t period_;
  int64_t cycle_;  // the table goes round after this many elements, a whole number of periods
};

}  // namespace
}  // namespace postops::cpu
