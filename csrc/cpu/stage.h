// Presents any view as side-by-side elements, a block at a time, so that tiles know no layouts.
// Contiguous stretches are used where they lie. The rest goes through a buffer that stays in L1.
#pragma once

#include "cpu/kernel.h"
#include "cpu/runs.h"
#include "cpu/tile.h"

namespace postops::cpu {
namespace {

template <class T>
constexpr int64_t kBlockSize = kBlockBytes / sizeof(T);

// From this size on, prefetching gains more than it costs.
constexpr int64_t kDistantBytes = 8 << 20;
// A result this large is gone from the cache before anyone reads it.
constexpr int64_t kUncachedBytes = 32 << 20;

// T is the computed type.
template <class T>
class Stage {
 public:
  // No buffered block will be longer than `longest_block`. `sums` is for a summed view.
  void start(const Pass& pass, const View& view, int64_t longest_block, double* sums) {
    view_ = &view;
    layout_ = view.layout.rank > 0 ? &view.layout : &kSingleValue;
    sums_ = sums;
    const int64_t period = period_of(view.layout);
    const int64_t bytes = period * element_bytes(view.dtype);
    large_ = bytes >= kDistantBytes;
    // In place, reading has fetched the lines already.
    past_cache_ = view.written && view.data != pass.views[kSource].data && bytes >= kUncachedBytes;
    // Short runs are slow to walk. A short pattern is laid out once instead, over and over, and
    // each block finds its phase there.
    const bool repeats = view.summed || (!view.written && (period < pass.numel || period == 1));
    period_ = repeats && period <= kBlockSize<T> ? period : 0;
    if (period_ == 0) return;
    // Where the period divides a tile, every tile is alike.
    tiles_alike_ = !view.summed && kBackwardVectors * kLanes<T> % period_ == 0;
    table_size_ = tiles_alike_ ? kTileSize<T> : longest_block + kTileSize<T> + period_;
    if (view.summed) {
      std::memset(table_, 0, table_size_ * sizeof(T));
    } else {
      fill_table();
    }
  }

  // Moves to the block at `begin`, a multiple of the tile's size. Returns how long that block
  // should be at most: at least a tile.
  POSTOPS_INLINE int64_t seek(int64_t begin) {
    if (period_ != 0) {
      phase_ = tiles_alike_ ? 0 : begin % period_;
      return tiles_alike_ ? INT64_MAX : kBlockSize<T>;
    }
    at_ = Cursor(*layout_, begin);
    left_in_run_ = layout_->size[0] - at_.index[0];
    if (view_->summed || layout_->stride[0] > 1 || layout_->size[0] < kBlockSize<T> / 2)
      return kBlockSize<T>;
    // A long run needs the buffer only for the tile that holds its end.
    return left_in_run_ < kTileSize<T> ? kTileSize<T> : left_in_run_;
  }

  // A `count` that is not a whole number of tiles is less than one.
  POSTOPS_INLINE Stream open(int64_t count) {
    buffered_ = distant_ = false;
    if (!view_->summed) {
      if (period_ != 0) return computed_stream(table_ + phase_, /*advances=*/!tiles_alike_);
      if (left_in_run_ >= count && count >= kTileSize<T> && layout_->stride[0] == 1) {
        Stream stream = stream_at(view_->data, at_.offset);
        stream.past_cache = past_cache_ && reinterpret_cast<uintptr_t>(stream.data) % 64 == 0;
        distant_ = large_ && !stream.past_cache;
        return stream;
      }
      if (!view_->written) return read_into_buffer(count);
    }
    buffered_ = true;
    return stream_at(buffer_, 0);
  }

  // Whether the open stream is worth prefetching.
  bool is_distant() const { return distant_; }

  POSTOPS_INLINE void close(int64_t count) {
    if (buffered_) write_from_buffer(count);
  }

  void finish() {
    if (past_cache_) finish_writes_past_cache();
    if constexpr (std::is_floating_point_v<T>) {
      if (!view_->summed || period_ == 0) return;
      // Fold the table in halves, down to one period.
      for (int64_t size = table_size_; size > period_;) {
        const int64_t kept = ((size + period_ - 1) / period_ + 1) / 2 * period_;
        add_to(table_, table_ + kept, size - kept);
        size = kept;
      }
      accumulate(*layout_, Cursor(*layout_, 0), period_, table_, sums_);
    }
  }

 private:
  static constexpr Layout kSingleValue{1, {1}, {1}};

  Stream stream_at(void* data, int64_t offset) const {
    const int bytes = element_bytes(view_->dtype);
    return {static_cast<char*>(data) + offset * bytes, bytes, view_->dtype};
  }

  // Of values that already have the computed type.
  Stream computed_stream(T* data, bool advances) const {
    return {reinterpret_cast<char*>(data), advances ? int(sizeof(T)) : 0,
            std::is_same_v<T, float> ? DType::f32 : view_->dtype};
  }

  void fill_table() {
    gather(*view_, *layout_, Cursor(*layout_, 0), period_, buffer_);
    const Stream stored = stream_at(buffer_, 0);
    for (int64_t i = 0; i < period_; i += kLanes<T>) {
      read_vectors<T, 1>(stored.data + i * stored.step, stored.dtype,
                         [&](int, Vec<T> values) { write(table_ + i, values.native); });
    }
    for (int64_t done = period_; done < table_size_; done *= 2) {
      std::memcpy(table_ + done, table_, smaller(done, table_size_ - done) * sizeof(T));
    }
  }

  Stream read_into_buffer(int64_t count) {
    // The tail runs the same code as the body, on padding that is thrown away.
    if (count < kTileSize<T>) std::memset(buffer_, 0, kTileSize<T> * sizeof(T));
    if (layout_->stride[0] != 0) {
      gather(*view_, *layout_, at_, count, buffer_);
      return stream_at(buffer_, 0);
    }
    const bool one_value = left_in_run_ >= count;
    spread(*view_, at_, one_value ? smaller(count, kTileSize<T>) : count, buffer_);
    return computed_stream(buffer_, /*advances=*/!one_value);
  }

  void write_from_buffer(int64_t count) {
    if constexpr (std::is_floating_point_v<T>) {
      if (period_ != 0) return add_to(table_ + phase_, buffer_, count);
      if (view_->summed) return accumulate(*layout_, at_, count, buffer_, sums_);
    }
    scatter(*view_, *layout_, at_, count, buffer_);
  }

  const View* view_;
  const Layout* layout_;
  double* sums_;
  bool large_, past_cache_;
  bool buffered_, distant_;
  // Without a table.
  Cursor at_;
  int64_t left_in_run_;
  // With one. Its period is 0 otherwise.
  int64_t period_, phase_, table_size_;
  bool tiles_alike_;
  alignas(64) T buffer_[kBlockSize<T> + kFillOverrunBytes / sizeof(T)];
  alignas(64) T table_[2 * kBlockSize<T> + kTileSize<T> + kFillOverrunBytes / sizeof(T)];
};

}  // namespace
}  // namespace postops::cpu
