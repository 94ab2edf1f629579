// Moves elements between a layout and a dense buffer, one inner run at a time.
#pragma once

#include "kernels/common/pass.h"
#include "kernels/cpu/vector.h"

namespace postops::cpu {
namespace {

// std::min and std::max would be shared with the other instruction sets' files.
POSTOPS_INLINE int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }
POSTOPS_INLINE int64_t larger(int64_t x, int64_t y) { return x < y ? y : x; }
POSTOPS_INLINE int64_t rounded_up(int64_t count, int64_t unit) {
  return (count + unit - 1) / unit * unit;
}

// Elements that lie side by side.
struct Stretch {
  char* data;
  int64_t length;
};

// A place in a layout of rank 1 or more.
struct Cursor {
  int64_t offset;
  int64_t index[kMaxDims];

  Cursor() = default;

  POSTOPS_INLINE Cursor(const Layout& layout, int64_t number) {
    offset = index[0] = 0;
    for (int d = 0; d < layout.rank; ++d) {
      const int64_t outer = number < layout.size[d] ? 0 : number / layout.size[d];
      index[d] = number - outer * layout.size[d];
      offset += index[d] * layout.stride[d];
      number = outer;
    }
  }
};

// Calls function(offset in the layout, position in the buffer, length) for `count` elements.
template <class Function>
POSTOPS_INLINE void for_each_run(const Layout& layout, Cursor at, int64_t count,
                                 Function function) {
  const int64_t run = layout.size[0];
  const int64_t rows = layout.rank > 1 ? layout.size[1] : 1;
  const int64_t row_stride = layout.rank > 1 ? layout.stride[1] : 0;
  int64_t row = layout.rank > 1 ? at.index[1] : 0;
  int64_t row_offset = at.offset - at.index[0] * layout.stride[0];
  int64_t position = smaller(run - at.index[0], count);
  function(at.offset, 0, position);
  ++row, row_offset += row_stride;
  while (position < count) {
    // Whole runs have a loop of their own, out of which the tests of their length can move.
    for (; row < rows && position + run <= count; ++row) {
      function(row_offset, position, run);
      position += run, row_offset += row_stride;
    }
    if (position == count) return;
    if (row < rows) return function(row_offset, position, count - position);
    row = 0;
    row_offset -= rows * row_stride;
    for (int d = 2; d < layout.rank; ++d) {
      row_offset += layout.stride[d];
      if (++at.index[d] < layout.size[d]) break;
      at.index[d] = 0;
      row_offset -= layout.size[d] * layout.stride[d];
    }
  }
}

// Moving an element needs only its size.
template <class Function>
POSTOPS_INLINE void with_element(DType dtype, Function function) {
  switch (element_bytes(dtype)) {
    case 1:
      return function(uint8_t{});
    case 2:
      return function(uint16_t{});
    case 4:
      return function(uint32_t{});
    default:
      return function(uint64_t{});
  }
}

// May write up to four vectors past the end.
template <class E>
POSTOPS_INLINE void fill(E* buffer, int64_t count, E value) {
  const NativeVector<E> values = Vec<E>(value).native;
  write(buffer, values);
  for (int64_t i = kLanes<E>; i < count; i += 3 * kLanes<E>) {
    POSTOPS_UNROLL
    for (int j = 0; j < 3; ++j) write(buffer + i + j * kLanes<E>, values);
  }
}
constexpr int kFillOverrunBytes = 4 * kVectorBytes;

// In pieces of the widest size that fits, of which the last may overlap the one before. A call of
// memcpy would cost more than a short run.
template <class E, int kPiece = kLanes<E>>
POSTOPS_INLINE void copy_run(E* to, const E* from, int64_t length) {
  using Piece = NativeVector<E, kPiece * sizeof(E)>;
  if constexpr (kPiece > 1) {
    if (length < kPiece) return copy_run<E, kPiece / 2>(to, from, length);
  }
  const int64_t last = length - kPiece;
  if constexpr (kPiece == kLanes<E>) {
    for (int64_t i = 0; i < last; i += kPiece) write(to + i, read<Piece>(from + i));
  } else if (last > 0) {
    write(to, read<Piece>(from));
  }
  write(to + last, read<Piece>(from + last));
}

template <class E>
POSTOPS_INLINE void copy_strided(E* to, int64_t to_stride, const E* from, int64_t from_stride,
                                 int64_t length) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < length; ++i) write(to + i * to_stride, read<E>(from + i * from_stride));
}

void gather(const View& view, const Layout& layout, const Cursor& at, int64_t count, void* buffer,
            bool prefetches = false) {
  with_element(view.dtype, [&](auto element) {
    using E = decltype(element);
    const E* data = static_cast<const E*>(view.data);
    E* dense = static_cast<E*>(buffer);
    const int64_t stride = layout.stride[0];
    const auto each_run = [&](auto copy) {
      for_each_run(layout, at, count, [=](int64_t offset, int64_t position, int64_t length) {
        copy(dense + position, data + offset, length);
      });
    };
    if (stride == 0) {
      each_run([](E* to, const E* from, int64_t length) { fill(to, length, read<E>(from)); });
    } else if (stride == 1 && prefetches && layout.rank > 1) {
      const int64_t rows_ahead = kPrefetchBytes / (layout.size[0] * sizeof(E)) + 1;
      const int64_t ahead = rows_ahead * layout.stride[1];
      each_run([=](E* to, const E* from, int64_t length) {
        for (int64_t i = 0; i < length; i += kLineBytes / sizeof(E))
          __builtin_prefetch(from + ahead + i);
        copy_run(to, from, length);
      });
    } else if (stride == 1) {
      each_run([](E* to, const E* from, int64_t length) { copy_run(to, from, length); });
    } else {
      each_run([=](E* to, const E* from, int64_t n) { copy_strided(to, 1, from, stride, n); });
    }
  });
}

void scatter(const View& view, const Layout& layout, const Cursor& at, int64_t count,
             const void* buffer) {
  with_element(view.dtype, [&](auto element) {
    using E = decltype(element);
    E* data = static_cast<E*>(view.data);
    const E* dense = static_cast<const E*>(buffer);
    const int64_t stride = layout.stride[0];
    for_each_run(layout, at, count, [=](int64_t offset, int64_t position, int64_t length) {
      if (stride == 1) return copy_run(data + offset, dense + position, length);
      copy_strided(data + offset, stride, dense + position, 1, length);
    });
  });
}

template <class T, int kBytes>
POSTOPS_INLINE T horizontal_sum(NativeVector<T, kBytes> x) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return x[0] + x[1];
  } else {
    NativeVector<T, kBytes / 2> halves[2];
    write(halves, x);
    return horizontal_sum<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

// May read one vector past the end.
template <class T>
POSTOPS_INLINE T total_of(const T* terms, int64_t count) {
  const int64_t whole = count - uint64_t(count) % kLanes<T>;
  Vec<T> total =
      select(mask_of<T>((1u << (count - whole)) - 1), read_vector<T>(terms + whole), Vec<T>(0));
  int64_t i = 0;
  const auto next = [&](int j) { return read_vector<T>(terms + i + j * kLanes<T>); };
  for (; i + 4 * kLanes<T> <= whole; i += 4 * kLanes<T>)
    total = total + ((next(0) + next(1)) + (next(2) + next(3)));
  for (; i < whole; i += kLanes<T>) total = total + next(0);
  return horizontal_sum<T, kVectorBytes>(total.native);
}

template <class Sum, class T>
POSTOPS_INLINE void add_to(Sum* sums, const T* terms, int64_t count) {
  POSTOPS_VECTORIZE
  for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
}

// Adds terms that lie a whole number of periods apart, in halves, down to the first period.
template <class T>
void fold(T* terms, int64_t count, int64_t period) {
  int64_t kept = period;
  while (2 * kept < count) kept *= 2;
  for (; count > period; count = kept, kept /= 2) add_to(terms, terms + kept, count - kept);
}

// Adds `count` terms, from element `first` on, to their sums, and leaves the terms spoilt. A sum is
// dense, so its innermost stride is 0 or 1.
template <class T>
void accumulate(const Layout& layout, int64_t first, int64_t count, T* terms, double* sums) {
  if (layout.stride[0] == 0) {
    return for_each_run(layout, Cursor(layout, first), count,
                        [=](int64_t offset, int64_t position, int64_t length) {
                          sums[offset] += total_of(terms + position, length);
                        });
  }
  const int64_t run = layout.size[0];
  // Rows that have the same sums, as under an image's gate, are cheaper to add to each other first.
  const bool folds =
      layout.rank > 1 && layout.stride[1] == 0 && run * layout.size[1] >= kShortestFold;
  for (int64_t done = 0, length; done < count; done += length) {
    const Cursor at(layout, first + done);
    length = count - done;
    if (folds) {
      length = smaller(length, (layout.size[1] - at.index[1]) * run - at.index[0]);
      fold(terms + done, length, run);
    }
    for_each_run(layout, at, folds ? smaller(length, run) : length,
                 [=](int64_t offset, int64_t position, int64_t n) {
                   add_to(sums + offset, terms + done + position, n);
                 });
  }
}

}  // namespace
}  // namespace postops::cpu
