// The stage for any layout. Long contiguous stretches are used where they lie, and the rest goes
// through a buffer that stays in L1.
#pragma once

#include "kernels/cpu/chain/stage_base.h"

namespace postops::cpu {
namespace {

POSTOPS_INLINE bool is_in_place(const View& view, const Pass& pass) {
  return view.written && view.data == pass.views[kSource].data;
}

int64_t footprint_of(const Pass& pass) {
  int64_t bytes = 0;
  for (int i = 0; i < pass.view_count; ++i) {
    const View& view = pass.views[i];
    if (view.summed || is_in_place(view, pass)) continue;
    bytes += smaller(period_of(view.layout), extent_of(view.layout)) * element_bytes(view.dtype);
  }
  return bytes;
}

template <class T>
class ElementStage : Staged<T> {
  using Staged<T>::view, Staged<T>::layout, Staged<T>::sums, Staged<T>::memory;

 public:
  ElementStage(const Staged<T>& staged, const Pass& pass, int64_t length)
      : Staged<T>(staged),
        is_large_(period_of(layout) * element_bytes(view.dtype) > kCachedBytes),
        transposed_(Panel::suits(view, length)) {
    Stream& stream = memory.stream;
    stream.dtype = view.dtype;
    stream.step = element_bytes(view.dtype);
    if (transposed_) memory.panel.start(view);
    if (!has_long_runs() || !is_large_) return;
    // After a short run, what lies ahead is mostly the gap before the next.
    stream.prefetched = layout.size[0] * stream.step >= 2 * kPrefetchBytes;
    // In place, reading has fetched the lines already.
    const bool is_read = pass.result_is_read_at_once && &view == pass.views + pass.program.result;
    past_cache_ =
        view.written && !is_read && !is_in_place(view, pass) && footprint_of(pass) > kUncachedBytes;
  }

  POSTOPS_INLINE int64_t seek(int64_t begin) {
    at_ = Cursor(layout, begin);
    stretch_ = transposed_ ? memory.panel.seek(at_, begin) : rest_of_run();
    if (!transposed_ && !has_long_runs()) return kBufferSize<T>;
    // A long stretch needs the buffer only for the tile that holds its end.
    return larger(stretch_.length, kTileSize<T>);
  }

  POSTOPS_INLINE void open(int64_t, int64_t count) {
    const bool direct = is_direct(count);
    memory.point_at(direct ? static_cast<void*>(stretch_.data) : memory.buffer);
    memory.stream.past_cache =
        direct && past_cache_ && reinterpret_cast<uintptr_t>(stretch_.data) % kLineBytes == 0;
    if (direct || view.written) return;
    // The remainder runs the same code as the body, on padding that is thrown away.
    if (count < kTileSize<T>) std::memset(memory.buffer, 0, kTileSize<T> * sizeof(T));
    gather(view, layout, at_, count, memory.buffer, /*prefetches=*/is_large_);
  }

  POSTOPS_INLINE void close([[maybe_unused]] int64_t begin, int64_t count) {
    if (!view.written || is_direct(count)) return;
    if constexpr (std::is_floating_point_v<T>) {
      if (view.summed) return accumulate(layout, begin, count, memory.buffer, sums);
    }
    scatter(view, layout, at_, count, memory.buffer);
  }

  void finish() {
    if (past_cache_) finish_writes_past_cache();
  }

 private:
  bool has_dense_runs() const { return !view.summed && layout.stride[0] == 1; }
  bool has_long_runs() const {
    return has_dense_runs() && layout.size[0] * int64_t(sizeof(T)) >= kShortestDirectRunBytes;
  }
  bool is_direct(int64_t count) const { return stretch_.length >= count && count >= kTileSize<T>; }

  POSTOPS_INLINE Stretch rest_of_run() const {
    if (!has_dense_runs()) return {};
    return {static_cast<char*>(view.data) + at_.offset * memory.stream.step,
            layout.size[0] - at_.index[0]};
  }

  bool is_large_, transposed_, past_cache_ = false;
  Cursor at_;
  Stretch stretch_;
};

}  // namespace
}  // namespace postops::cpu
