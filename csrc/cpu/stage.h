// Presents any view as a stream, a block at a time, so that tiles know no layouts. Contiguous
// stretches are used where they lie. The rest goes through a buffer that stays in L1.
#pragma once

#include "cpu/instruction_sets.h"
#include "cpu/panel.h"
#include "cpu/runs.h"
#include "cpu/stream.h"

namespace postops::cpu {
namespace {

template <class T>
constexpr int64_t kBufferSize = kBufferBytes / sizeof(T);

// Keeps a stream's arithmetic in 32 bits.
template <class T>
constexpr int64_t kLongestBlock = 8 * kBufferSize<T>;

// A larger tensor is prefetched. That costs a few percent if it is in the cache after all, and can
// halve the time if it is not, as with a residual or what was saved for backward.
constexpr int64_t kCachedBytes = 256 << 10;
// Of all a pass's tensors together. Past this, a result is gone from the cache before it is read.
constexpr int64_t kUncachedBytes = 32 << 20;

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

// T is the computed type.
template <class T>
class Stage {
 public:
  // `length` is that of the range. `sums` is for a summed view.
  void start(const Pass& pass, const View& view, int64_t length, double* sums) {
    view_ = &view;
    layout_ = view.layout.rank > 0 ? &view.layout : &kSingleValue;
    sums_ = sums;
    stream_ = {};
    past_cache_ = false;
    period_ = period_of(view.layout);
    const bool repeats = view.summed || (!view.written && (period_ < pass.numel || period_ == 1));
    const bool constant_runs = std::is_floating_point_v<T> && layout_->stride[0] == 0 &&
                               layout_->size[0] >= (view.summed ? kTileSize<T> : kShortestRun);
    if (constant_runs) return start_runs();
    if (repeats && period_ <= kBufferSize<T>) return start_table(length);
    start_elements(pass, length);
  }

  const Stream& stream() const { return stream_; }

  // Whether a sum's terms are added to the stream, and not written to it.
  bool adds_in_place() const { return view_->summed && mode_ == kTable; }

  // Moves to the block at `begin`, a multiple of the tile's size. Returns how long that block
  // should be at most: at least a tile.
  POSTOPS_INLINE int64_t seek(int64_t begin) {
    begin_ = begin;
    if (mode_ != kElements) return kLongestBlock<T>;
    at_ = Cursor(*layout_, begin);
    stretch_ = transposed_ ? panel_.seek(at_, begin) : rest_of_run();
    if (!transposed_ && !has_long_runs()) return kBufferSize<T>;
    // A long stretch needs the buffer only for the tile that holds its end.
    return larger(stretch_.length, kTileSize<T>);
  }

  // A `count` that is not a whole number of tiles is less than one.
  POSTOPS_INLINE void open(int64_t count) {
    buffered_ = false;
    if (mode_ == kRuns) return open_runs(count);
    if (mode_ == kTable) return open_table(count);
    open_elements(count);
  }

  POSTOPS_INLINE void close(int64_t count) {
    if constexpr (std::is_floating_point_v<T>) {
      if (view_->summed && mode_ == kRuns) return add_up_runs(count);
      if (view_->summed && buffered_) {
        return accumulate(*layout_, begin_, count, buffer_, sums_);
      }
    }
    if (buffered_) scatter(*view_, *layout_, at_, count, buffer_);
  }

  void finish() {
    if (past_cache_) finish_writes_past_cache();
    if constexpr (std::is_floating_point_v<T>) {
      if (!adds_in_place()) return;
      fold(table_, table_size_, period_);
      accumulate(*layout_, 0, period_, table_, sums_);
    }
  }

 private:
  static constexpr Layout kSingleValue{1, {1}, {1}};

  void point_at(void* data) { stream_.data = static_cast<char*>(data); }

  void hold_computed_values() {
    stream_.dtype = std::is_same_v<T, float> ? DType::f32 : view_->dtype;
    stream_.step = sizeof(T);
  }

  // Puts `count` elements of a layout side by side in the table, in the computed type.
  void tabulate(const Layout& layout, int64_t first, int64_t count) {
    const bool converts = element_bytes(view_->dtype) != sizeof(T);
    gather(*view_, layout, Cursor(layout, first), count, converts ? buffer_ : table_);
    if (!converts) return;
    with_format<T>(view_->dtype, [&](auto format) {
      for (int i = 0; i * kLanes<T> < count; ++i) {
        const Vec<T> values = format.vector_at(reinterpret_cast<const char*>(buffer_), i);
        write(table_ + i * kLanes<T>, values.native);
      }
    });
  }

  // Runs that each repeat one value, such as a channel's planes.

  void start_runs() {
    mode_ = kRuns;
    hold_computed_values();
    stream_.kind = Stream::kRuns;
    // No block can tell a longer run from this one.
    stream_.set_period(smaller(layout_->size[0], kLongestBlock<T>));
    point_at(table_);
    of_runs_.rank = layout_->rank - 1;
    for (int d = 0; d < of_runs_.rank; ++d) {
      of_runs_.size[d] = layout_->size[d + 1];
      of_runs_.stride[d] = layout_->stride[d + 1];
    }
  }

  int64_t runs_in(int64_t count) const { return stream_.place_of(count - 1).cycle + 1; }

  void open_runs(int64_t count) {
    const int64_t run = layout_->size[0];
    first_run_ = begin_ / run;
    stream_.phase = stream_.period - smaller((first_run_ + 1) * run - begin_, stream_.period);
    const int64_t runs = runs_in(count < kTileSize<T> ? kTileSize<T> : count);
    if (view_->summed) {
      std::memset(table_, 0, runs * kVectorBytes);
    } else {
      tabulate(of_runs_, first_run_, runs);
    }
  }

  // A remainder's padding lies past the last run, and so is left out.
  void add_up_runs(int64_t count) {
    const int64_t runs = runs_in(count);
    for (int64_t i = 0; i < runs; ++i) {
      buffer_[i] = horizontal_sum<T, kVectorBytes>(read<NativeVector<T>>(table_ + i * kLanes<T>));
    }
    accumulate(of_runs_, first_run_, runs, buffer_, sums_);
  }

  // Short runs are slow to walk. A short pattern is laid out once instead, and tiles go round it.

  void start_table(int64_t length) {
    mode_ = kTable;
    hold_computed_values();
    // Whole vectors keep the accesses aligned. A longer table gives each of its sums fewer terms.
    const int64_t longest = smaller(length, kBufferSize<T>);
    cycle_ = period_;
    while ((cycle_ % kLanes<T> != 0 || view_->summed) && 2 * cycle_ <= longest) cycle_ *= 2;
    if (cycle_ == 1) cycle_ = 2;
    stream_.set_period(cycle_);
    table_size_ = cycle_ + kTileSize<T>;
    if (view_->summed) {
      std::memset(table_, 0, table_size_ * sizeof(T));
      return;
    }
    tabulate(*layout_, 0, period_);
    for (int64_t done = period_; done < table_size_; done *= 2) {
      std::memcpy(table_ + done, table_, smaller(done, table_size_ - done) * sizeof(T));
    }
  }

  void open_table(int64_t count) {
    // The terms of a remainder's padding must not reach the sums.
    buffered_ = view_->summed && count < kTileSize<T>;
    if (buffered_) std::memset(buffer_, 0, kTileSize<T> * sizeof(T));
    point_at(buffered_ ? buffer_ : table_);
    stream_.phase = buffered_ ? 0 : begin_ % cycle_;
  }

  // Everything else.

  void start_elements(const Pass& pass, int64_t length) {
    mode_ = kElements;
    stream_.dtype = view_->dtype;
    stream_.step = element_bytes(view_->dtype);
    transposed_ = Panel::suits(*view_, length);
    if (transposed_) panel_.start(*view_);
    if (!has_long_runs() || !is_large()) return;
    // After a short run, what lies ahead is mostly the gap before the next.
    stream_.prefetched = layout_->size[0] * stream_.step >= 2 * kPrefetchBytes;
    // In place, reading has fetched the lines already.
    past_cache_ =
        view_->written && !is_in_place(*view_, pass) && footprint_of(pass) > kUncachedBytes;
  }

  bool is_large() const { return period_ * stream_.step > kCachedBytes; }
  bool has_dense_runs() const { return !view_->summed && layout_->stride[0] == 1; }
  bool has_long_runs() const { return has_dense_runs() && layout_->size[0] >= kBufferSize<T> / 4; }

  POSTOPS_INLINE Stretch rest_of_run() const {
    if (!has_dense_runs()) return {};
    return {static_cast<char*>(view_->data) + at_.offset * stream_.step,
            layout_->size[0] - at_.index[0]};
  }

  POSTOPS_INLINE void open_elements(int64_t count) {
    if (stretch_.length >= count && count >= kTileSize<T>) {
      point_at(stretch_.data);
      stream_.past_cache =
          past_cache_ && reinterpret_cast<uintptr_t>(stream_.data) % kLineBytes == 0;
      return;
    }
    point_at(buffer_);
    stream_.past_cache = false;
    buffered_ = view_->written;
    if (buffered_) return;
    // The remainder runs the same code as the body, on padding that is thrown away.
    if (count < kTileSize<T>) std::memset(buffer_, 0, kTileSize<T> * sizeof(T));
    gather(*view_, *layout_, at_, count, buffer_, /*prefetches=*/is_large());
  }

  Stream stream_;
  enum { kRuns, kTable, kElements } mode_;
  bool past_cache_, buffered_;
  const View* view_;
  const Layout* layout_;
  double* sums_;
  int64_t period_, begin_;
  // kRuns
  Layout of_runs_;
  int64_t first_run_;
  // kTable: it goes round after `cycle_` elements, a whole number of periods.
  int64_t cycle_, table_size_;
  // kElements
  Cursor at_;
  Stretch stretch_;
  bool transposed_;
  Panel panel_;
  alignas(64) T buffer_[kBufferSize<T> + kFillOverrunBytes / sizeof(T)];
  alignas(64) T table_[kBufferSize<T> + kTileSize<T> + kFillOverrunBytes / sizeof(T)];
};

}  // namespace
}  // namespace postops::cpu
