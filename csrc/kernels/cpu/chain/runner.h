// Runs one pass on the calling thread: prepare once, run any number of ranges, finish.
#pragma once

#include <memory>

#include "kernels/cpu/chain/sequence.h"

namespace postops::cpu {
namespace {

// A quarter of a megabyte, which a thread with a small stack would not have.
template <class T>
Stage<T>* own_stages() {
  thread_local const std::unique_ptr<Stage<T>[]> stages(new Stage<T>[kMaxViews]);
  return stages.get();
}

// A thread has one set of stages, and so one runner at a time.
template <class T, bool kForward>
class Runner {
 public:
  // `length` is that of all the ranges together. A summed view i is added to sums[i].
  Runner(const Pass& pass, int64_t length, double* const* sums = nullptr)
      : pass_(pass), stages_(own_stages<T>()), sequence_(pass.program, stages_, masks_) {
    for (int i = 0; i < pass.view_count; ++i) {
      const View& view = pass.views[i];
      stages_[i].start(pass, view, length, view.summed ? sums[i] : nullptr);
    }
    if constexpr (kForward) {
      sequence_.plan_forward();
    } else {
      sequence_.plan_backward();
    }
  }

  // Ranges follow each other, and each begins at a whole number of tiles.
  [[gnu::noinline]] void run(int64_t begin, int64_t end) {
    const int views = pass_.view_count;
    while (begin < end) {
      int64_t count = smaller(end - begin, kLongestBlock<T>);
      for (int i = 0; i < views; ++i) count = smaller(count, stages_[i].seek(begin));
      if (count >= kTileSize<T>) count -= count % kTileSize<T>;
      for (int p = 0; p < pass_.mask_planes; ++p) {
        masks_[p] = pass_.masks + p * pass_.plane_bytes + begin / 8;
      }
      for (int i = 0; i < views; ++i) stages_[i].open(begin, count);
      if (count >= kTileSize<T>) {
        sequence_.run(count);
      } else {
        run_remainder(count);
      }
      for (int i = 0; i < views; ++i) stages_[i].close(begin, count);
      begin += count;
    }
  }

  void finish() {
    for (int i = 0; i < pass_.view_count; ++i) stages_[i].finish();
  }

 private:
  static constexpr int kMaxMaskPlanes = 2 * kMaxPassSteps;

  // The last, incomplete tile, whose masks would reach past the end of their planes.
  void run_remainder(int64_t count) {
    uint8_t padded[kMaxMaskPlanes][kTileSize<T> / 8];
    uint8_t* real[kMaxMaskPlanes];
    const int planes = pass_.mask_planes;
    const int64_t bytes = (count + 7) / 8;
    for (int p = 0; p < planes; ++p) {
      real[p] = masks_[p];
      masks_[p] = padded[p];
      std::memset(padded[p], 0, sizeof(padded[p]));
      if (!kForward) std::memcpy(padded[p], real[p], bytes);
    }
    sequence_.run(kTileSize<T>);
    for (int p = 0; p < planes; ++p) {
      if (kForward) std::memcpy(real[p], padded[p], bytes);
      masks_[p] = real[p];
    }
  }

  const Pass& pass_;
  Stage<T>* stages_;
  uint8_t* masks_[kMaxMaskPlanes];
  Sequence<T> sequence_;
};

}  // namespace
}  // namespace postops::cpu
