// How a tile, a few vectors held in registers, reads and writes a block's elements.
#pragma once

#include <stdexcept>

#include "kernels/common/pass.h"
#include "kernels/cpu/vector.h"

namespace postops::cpu {
namespace {

template <class T>
using Tile = Vec<T>[kTileVectors];

template <class T>
constexpr int kTileSize = kTileVectors * kLanes<T>;

// Where a view's elements are, for one block. A position counts from the start of the block.
struct Stream {
  enum Kind : uint8_t {
    kElements,  // side by side, and repeating if there is a period
    kRuns,      // one value, or one vector of sums, for each run of `period` elements
  };

  char* data;
  uint32_t step;  // bytes for each element; 0 where every tile has the same place
  uint32_t period, reciprocal, phase;
  DType dtype;
  Kind kind;
  bool prefetched, past_cache;

  // At least 2, so that its reciprocal fits.
  POSTOPS_INLINE void set_period(uint32_t length) {
    period = length;
    reciprocal = UINT32_MAX / length + 1;
  }

  struct Place {
    uint32_t cycle, offset;
  };

  // Exact while position times period stays below 2^32.
  POSTOPS_INLINE Place place_of(uint32_t position) const {
    const uint32_t cycle = uint64_t(position + phase) * reciprocal >> 32;
    return {cycle, position + phase - cycle * period};
  }

  POSTOPS_INLINE char* address_of(uint32_t position) const {
    return data + place_of(position).offset * step;
  }

  // The same, to read a tile that is stored in so many vectors. Asks for a later tile too.
  template <int kVectors>
  POSTOPS_INLINE const char* fetch(uint32_t position) const {
    const char* tile = address_of(position);
    if (prefetched) {
      unrolled<kVectors * kVectorBytes / kLineBytes>(
          [&](int line) { __builtin_prefetch(tile + kPrefetchBytes + kLineBytes * line); });
    }
    return tile;
  }
};

// A source fills a tile, and a sink takes one. These two are both, for each way to store a value.

template <class T>
struct Computed {
  static POSTOPS_INLINE Vec<T> vector_at(const char* data, int i) {
    return read_vector<T>(data + i * kVectorBytes);
  }
  static constexpr int kStoredVectors = kTileVectors;
  static POSTOPS_INLINE Words packed(const Tile<T>& tile, int i) { return Words(tile[i].native); }
};

template <Floats (*kRead)(const void*), Words (*kPack)(Floats, Floats)>
struct Narrow {
  static POSTOPS_INLINE Floats vector_at(const char* data, int i) {
    return kRead(data + i * kVectorBytes / 2);
  }
  static constexpr int kStoredVectors = kTileVectors / 2;
  static POSTOPS_INLINE Words packed(const Tile<float>& tile, int i) {
    return kPack(tile[2 * i], tile[2 * i + 1]);
  }
};

// Integers in a floating chain: a step's mask, a quantised input or a quantised result.
template <class T, class S>
struct Integers {
  static POSTOPS_INLINE Vec<T> vector_at(const char* data, int i) {
    // Lane by lane, since GCC makes one widening load of this, and not of a vector conversion.
    NativeVector<int32_t, 4 * kLanes<T>> integers{};
    unrolled<kLanes<T>>(
        [&](int lane) { integers[lane] = read<S>(data + (i * kLanes<T> + lane) * sizeof(S)); });
    return Vec<T>::of(__builtin_convertvector(integers, NativeVector<T>));
  }
  static constexpr int kStoredVectors = kTileVectors * sizeof(S) / sizeof(T);

  // The values are whole, and in range.
  static POSTOPS_INLINE Words packed(const Tile<T>& tile, int i) {
    constexpr int kCount = kVectorBytes / sizeof(S);
    T values[kCount];
    S integers[kCount];
    std::memcpy(values, &tile[i * (sizeof(T) / sizeof(S))], sizeof(values));
    POSTOPS_VECTORIZE
    for (int j = 0; j < kCount; ++j) integers[j] = int32_t(values[j]);
    return read<Words>(integers);
  }
};

template <class T>
using Booleans = Integers<T, uint8_t>;

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float>     ? DType::f32
                           : std::is_same_v<T, double>  ? DType::f64
                           : std::is_same_v<T, uint8_t> ? DType::u8
                           : sizeof(T) == 1             ? DType::i8
                           : sizeof(T) == 2             ? DType::i16
                           : sizeof(T) == 4             ? DType::i32
                                                        : DType::i64;

// Calls `function` with the format of a dtype that an operand or a gradient may have.
template <class T, class Function>
POSTOPS_INLINE void with_format(DType dtype, Function function) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::bf16) return function(Narrow<read_bfloat16, pack_bfloat16>{});
    if (dtype == DType::f16) return function(Narrow<read_float16, pack_float16>{});
  }
  if (dtype != kDTypeOf<T>) throw std::invalid_argument("a pass cannot convert this dtype");
  function(Computed<T>{});
}

// The same for a source, a result or a mask.
template <class T, class Function>
POSTOPS_INLINE void with_any_format(DType dtype, Function function) {
  if constexpr (std::is_floating_point_v<T>) {
    if (dtype == DType::u8) return function(Integers<T, uint8_t>{});
  }
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::i8) return function(Integers<T, int8_t>{});
    if (dtype == DType::i16) return function(Integers<T, int16_t>{});
    if (dtype == DType::i32) return function(Integers<T, int32_t>{});
  }
  with_format<T>(dtype, function);
}

template <class T, class Format = Computed<T>>
struct Elements {
  static POSTOPS_INLINE void load(const Stream& stream, uint32_t position, Tile<T>& tile) {
    const char* data = stream.fetch<Format::kStoredVectors>(position);
    unrolled<kTileVectors>([&](int i) { tile[i] = Format::vector_at(data, i); });
  }

  static POSTOPS_INLINE void store(const Stream& stream, uint32_t position, const Tile<T>& tile) {
    char* data = stream.data + position * stream.step;
    Words words[Format::kStoredVectors];
    unrolled<Format::kStoredVectors>([&](int i) { words[i] = Format::packed(tile, i); });
    if (stream.past_cache) {
      unrolled<Format::kStoredVectors>(
          [&](int i) { write_past_cache(data + i * kVectorBytes, words[i]); });
    } else {
      unrolled<Format::kStoredVectors>([&](int i) { write(data + i * kVectorBytes, words[i]); });
    }
  }
};

// Signed integers as wide as a floating T, one for each lane.
template <class T>
using Indices = NativeVector<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>>;

template <class T>
POSTOPS_INLINE Indices<T> lane_numbers() {
  Indices<T> numbers{};
  unrolled<kLanes<T>>([&](int i) { numbers[i] = i; });
  return numbers;
}

// A channel's operand in NCHW, spread over its plane in the registers.
template <class T>
struct Runs {
  static POSTOPS_INLINE void load(const Stream& stream, uint32_t position, Tile<T>& tile) {
    const auto [run, offset] = stream.place_of(position);
    const T* values = reinterpret_cast<const T*>(stream.data) + run;
    const int left = stream.period - offset;
    if (left >= kTileSize<T>) {
      const Vec<T> value = *values;
      return unrolled<kTileVectors>([&](int i) { tile[i] = value; });
    }
    // Each lane picks its run's value, by a division in 16.16 fixed point. A longer run looks like
    // one of a tile's length that ends at the same place.
    const bool is_long = stream.period >= kTileSize<T>;
    const int first = is_long ? kTileSize<T> - left : offset;
    const int reciprocal = is_long ? 0x10000 / kTileSize<T> : (stream.reciprocal >> 16) + 1;
    const NativeVector<T> window = read<NativeVector<T>>(values);
    const Indices<T> stride = Indices<T>{} + kLanes<T> * reciprocal;
    Indices<T> scaled = (lane_numbers<T>() + first) * reciprocal;
    unrolled<kTileVectors>([&](int i) {
      tile[i] = Vec<T>::of(shuffled(window, scaled >> 16));
      scaled += stride;
    });
  }
};

// Adds each element to its own accumulator.
template <class T>
struct ElementSums {
  static POSTOPS_INLINE void store(const Stream& stream, uint32_t position, const Tile<T>& tile) {
    char* data = stream.address_of(position);
    unrolled<kTileVectors>([&](int i) {
      write(data + i * kVectorBytes, (Computed<T>::vector_at(data, i) + tile[i]).native);
    });
  }
};

// Adds each element to its run's vector. Runs are no shorter than a tile.
template <class T>
struct RunSums {
  static POSTOPS_INLINE void store(const Stream& stream, uint32_t position, const Tile<T>& tile) {
    const auto [run, offset] = stream.place_of(position);
    char* sums = stream.data + run * kVectorBytes;
    const int left = stream.period - offset;
    if (left >= kTileSize<T>) return add(sums, tile);
    Tile<T> before, after;
    unrolled<kTileVectors>([&](int i) {
      const Indices<T> in_run = lane_numbers<T>() < left - i * kLanes<T>;
      before[i] = Vec<T>::of(in_run ? tile[i].native : 0);
      after[i] = Vec<T>::of(in_run ? 0 : tile[i].native);
    });
    add(sums, before);
    add(sums + kVectorBytes, after);
  }

 private:
  static POSTOPS_INLINE void add(char* sum, const Tile<T>& t) {
    const Vec<T> total = ((t[0] + t[1]) + (t[2] + t[3])) + ((t[4] + t[5]) + (t[6] + t[7]));
    write(sum, (read_vector<T>(sum) + total).native);
  }
};

// A tile's bits in one plane of the masks, which is little-endian.
template <class T>
class MaskBits {
 public:
  POSTOPS_INLINE MaskBits(uint8_t* plane, uint32_t position) : bytes_(plane + position / 8) {}

  POSTOPS_INLINE void set(int i, typename Vec<T>::Mask mask) const {
    const int bit = i * kLanes<T>;
    if (bit % 8 == 0) {
      write(bytes_ + bit / 8, Word(bits_of(mask)));
    } else {
      bytes_[bit / 8] |= bits_of(mask) << bit % 8;
    }
  }

  POSTOPS_INLINE typename Vec<T>::Mask get(int i) const {
    const int bit = i * kLanes<T>;
    return mask_of<T>(read<Word>(bytes_ + bit / 8) >> bit % 8);
  }

 private:
  using Word = std::conditional_t<(kLanes<T> > 8), uint16_t, uint8_t>;
  uint8_t* bytes_;
};

}  // namespace
}  // namespace postops::cpu
