// Reads a transposed tensor some rows at a time, and turns them round in registers. Element by
// element, each of its cache lines would be fetched once for every row.
#pragma once

#include <memory>

#include "kernels/cpu/chain/runs.h"

namespace postops::cpu {
namespace {

template <class E>
constexpr int kSquareSide = kLanes<E> < kWidestSquare ? kLanes<E> : kWidestSquare;

// Each round interleaves the square's upper half with its lower half.
template <class E>
POSTOPS_INLINE void transpose_square(E* to, int64_t to_stride, const E* from, int64_t from_stride) {
  constexpr int kSide = kSquareSide<E>, kHalf = kSide / 2;
  using Row = NativeVector<E, kSide * sizeof(E)>;
  Row rows[kSide], interleaved{};
  unrolled<kSide>([&](int i) { interleaved[i] = i / 2 + i % 2 * kSide; });
  unrolled<kSide>([&](int i) { rows[i] = read<Row>(from + i * from_stride); });
  POSTOPS_UNROLL
  for (int done = 1; done < kSide; done *= 2) {
    Row next[kSide];
    unrolled<kHalf>([&](int i) {
      next[2 * i] = shuffled(rows[i], rows[i + kHalf], interleaved);
      next[2 * i + 1] = shuffled(rows[i], rows[i + kHalf], interleaved + kHalf);
    });
    unrolled<kSide>([&](int i) { rows[i] = next[i]; });
  }
  unrolled<kSide>([&](int i) { write(to + i * to_stride, rows[i]); });
}

// Neither side is shorter than a square's. The last square may overlap the one before.
template <class E>
[[gnu::flatten]] void transpose(E* to, const E* from, int64_t rows, int64_t columns,
                                int64_t column_stride) {
  constexpr int kSide = kSquareSide<E>;
  for (int64_t next_column = 0; next_column < columns; next_column += kSide) {
    const int64_t c = smaller(next_column, columns - kSide);
    for (int64_t next_row = 0; next_row < rows; next_row += kSide) {
      const int64_t r = smaller(next_row, rows - kSide);
      transpose_square(to + r * columns + c, columns, from + c * column_stride + r, column_stride);
    }
  }
}

class Panel {
 public:
  // Whether the view is transposed, and a range of this length has enough of its rows to gain.
  static bool suits(const View& view, int64_t length) {
    const Layout& layout = view.layout;
    if (view.written || layout.rank < 2 || layout.stride[0] <= 1 || layout.stride[1] != 1) {
      return false;
    }
    const int64_t side = side_of(view), columns = layout.size[0];
    return columns >= side && layout.size[1] >= side && length >= kFewestRows * columns &&
           side * columns * element_bytes(view.dtype) <= kMaxPanelBytes;
  }

  void start(const View& view) {
    view_ = &view;
    end_ = 0;
    if (!memory_) memory_.reset(new Memory);
  }

  // Takes in the row of element `number`, which lies at `at`. Numbers only grow.
  Stretch seek(const Cursor& at, int64_t number) {
    if (number >= end_) refill(at, number);
    return {memory_->bytes + (number - first_) * element_bytes(view_->dtype), end_ - number};
  }

 private:
  static constexpr int64_t kFewestRows = 4;

  struct Memory {
    alignas(64) char bytes[kMaxPanelBytes];
  };

  static int64_t side_of(const View& view) {
    int64_t side;
    with_element(view.dtype, [&](auto element) { side = kSquareSide<decltype(element)>; });
    return side;
  }

  void refill(const Cursor& at, int64_t number) {
    const Layout& layout = view_->layout;
    const int64_t side = side_of(*view_), columns = layout.size[0];
    const int64_t usual = kUsualPanelBytes / (side * columns * element_bytes(view_->dtype)) * side;
    const int64_t left = layout.size[1] - at.index[1];
    const int64_t rows = larger(side, smaller(usual, left));
    const int64_t earlier_rows = larger(0, rows - left);
    first_ = number - at.index[0] - earlier_rows * columns;
    end_ = first_ + rows * columns;
    with_element(view_->dtype, [&](auto element) {
      using E = decltype(element);
      const int64_t corner = at.offset - at.index[0] * layout.stride[0] - earlier_rows;
      transpose(reinterpret_cast<E*>(memory_->bytes), static_cast<const E*>(view_->data) + corner,
                rows, columns, layout.stride[0]);
    });
  }

  const View* view_;
  std::unique_ptr<Memory> memory_;
  int64_t first_, end_;  // the numbers of the elements that it holds
};

}  // namespace
}  // namespace postops::cpu
