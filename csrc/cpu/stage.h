// Presents any view as side-by-side elements, a block at a time, so that tiles know no layouts.
// Contiguous stretches are used where they lie. The rest goes through a buffer that stays in L1.
#pragma once

#include "cpu/runs.h"
#include "cpu/tile.h"

namespace postops::cpu {
namespace {

template <class T>
constexpr int64_t kBlockSize = 4096 / sizeof(T);

// T is the computed type.
template <class T>
class Stage {
 public:
  // No block will be longer than `longest_block`. `sums` is for a summed view.
  void start(const View& view, int64_t numel, int64_t longest_block, double* sums) {
    view_ = &view;
    layout_ = view.layout.rank > 0 ? &view.layout : &kSingleValue;
    bytes_ = element_bytes(view.dtype);
    sums_ = sums;
    dense_ = !view.summed && is_dense(view.layout, numel);
    const int64_t period = period_of(view.layout);
    // Short runs are slow to walk. A short pattern is laid out once instead, over and over, and
    // each block finds its phase there.
    period_ = !dense_ && period <= kBlockSize<T> && (view.summed || !view.written) ? period : 0;
    if (period_ == 0) return;
    table_size_ = longest_block + kTileSize<T> + period_;
    if (view.summed) {
      std::memset(table_, 0, table_size_ * sizeof(T));
    } else {
      fill_table();
    }
  }

  // A `count` that is not a whole number of tiles is less than one.
  POSTOPS_INLINE Stream open(int64_t begin, int64_t count) {
    const bool whole = count >= kTileSize<T>;
    buffered_ = false;
    if (dense_ && whole) return stream_at(view_->data, begin);
    if (period_ != 0 && !view_->summed) return stream_at(table_, begin % period_);

    if (!view_->summed) {
      const Cursor at(*layout_, begin);
      const bool in_one_run = layout_->size[0] - at.index[0] >= count;
      if (in_one_run && whole && layout_->stride[0] == 1) return stream_at(view_->data, at.offset);
      if (!view_->written) return read_into_buffer(at, count, in_one_run);
    }
    buffered_ = true;
    return stream_at(buffer_, 0);
  }

  POSTOPS_INLINE void close(int64_t begin, int64_t count) {
    if (buffered_) write_from_buffer(begin, count);
  }

  void finish() {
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
    return {static_cast<char*>(data) + offset * bytes_, kTileSize<T> * bytes_, view_->dtype};
  }

  void fill_table() {
    if (period_ == 1) return fill(*view_, 0, table_size_, table_);
    gather(*view_, Cursor(*layout_, 0), period_, table_);
    char* table = reinterpret_cast<char*>(table_);
    for (int64_t done = period_; done < table_size_; done *= 2) {
      const int64_t more = done < table_size_ - done ? done : table_size_ - done;
      std::memcpy(table + done * bytes_, table, more * bytes_);
    }
  }

  Stream read_into_buffer(const Cursor& at, int64_t count, bool in_one_run) {
    Stream stream = stream_at(buffer_, 0);
    if (in_one_run && layout_->stride[0] == 0) {
      fill(*view_, at.offset, kTileSize<T>, buffer_);
      stream.tile_bytes = 0;
      return stream;
    }
    // The tail runs the same code as the body, on padding that is thrown away.
    if (count < kTileSize<T>) std::memset(buffer_, 0, kTileSize<T> * sizeof(T));
    gather(*view_, at, count, buffer_);
    return stream;
  }

  void write_from_buffer(int64_t begin, int64_t count) {
    if constexpr (std::is_floating_point_v<T>) {
      if (period_ != 0) return add_to(table_ + begin % period_, buffer_, count);
      if (view_->summed)
        return accumulate(*layout_, Cursor(*layout_, begin), count, buffer_, sums_);
    }
    if (view_->layout.rank == 0) {
      std::memcpy(view_->data, buffer_, bytes_);
    } else {
      scatter(*view_, Cursor(*layout_, begin), count, buffer_);
    }
  }

  const View* view_;
  const Layout* layout_;
  double* sums_;
  int bytes_;
  bool dense_, buffered_;
  int64_t period_;  // of the table, or 0 without one
  int64_t table_size_;
  alignas(64) T buffer_[kBlockSize<T> + kFillOverrunBytes / sizeof(T)];
  alignas(64) T table_[2 * kBlockSize<T> + kTileSize<T> + kFillOverrunBytes / sizeof(T)];
};

}  // namespace
}  // namespace postops::cpu
