// A few vectors of a block, held in registers. See engine/interpreter.h.
#pragma once

#include "cpu/math.h"
#include "engine/pass.h"

namespace postops::cpu {
namespace {

// The more vectors, the less the switch over steps costs each. AVX-512 has twice the registers.
template <class T>
constexpr int kForwardVectors = kVectorBytes == 64 && std::is_same_v<T, float> ? 16 : 8;
constexpr int kBackwardVectors = 8;

// Blocks are made of whole tiles of the larger kind.
template <class T>
constexpr int kTileSize = kForwardVectors<T> * kLanes<T>;

constexpr int kPrefetchBytes = 2048;

// Where a block finds a view's elements, side by side.
struct Stream {
  char* data;
  int32_t step;  // bytes for each element; 0 where all tiles have the same values
  DType dtype;
  bool past_cache = false;
};

struct Block {
  Stream streams[kMaxViews];
  uint8_t* masks;
  int64_t plane_bytes;
  int64_t size;
  // The streams that come from beyond the caches.
  int distant_count;
  Stream distant[kMaxViews];
};

// Reads kCount vectors of any stored dtype, and calls function(i, vector).
template <class T, int kCount, class Function>
POSTOPS_INLINE void read_vectors(const char* data, [[maybe_unused]] DType dtype,
                                 Function function) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::bf16) {
      return unrolled<kCount>(
          [&](int i) { function(i, read_bfloat16(data + i * kVectorBytes / 2)); });
    }
    if (dtype == DType::f16) {
      return unrolled<kCount>(
          [&](int i) { function(i, read_float16(data + i * kVectorBytes / 2)); });
    }
  }
  unrolled<kCount>([&](int i) { function(i, read_vector<T>(data + i * kVectorBytes)); });
}

template <class T, int kCount>
POSTOPS_INLINE void write_vectors(char* data, [[maybe_unused]] DType dtype,
                                  const Vec<T> (&values)[kCount]) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::bf16) {
      return unrolled<kCount>(
          [&](int i) { write_bfloat16(data + i * kVectorBytes / 2, values[i]); });
    }
    if (dtype == DType::f16) {
      return unrolled<kCount>(
          [&](int i) { write_float16(data + i * kVectorBytes / 2, values[i]); });
    }
  }
  unrolled<kCount>([&](int i) { write(data + i * kVectorBytes, values[i].native); });
}

// T is the computed type.
template <class T, int kVectors>
class Tile {
 public:
  using V = Vec<T>;
  static constexpr int kCount = kVectors;

  // `spare` has room for one tile.
  POSTOPS_INLINE Tile(const Block& block, int64_t start, T* spare)
      : block_(block), start_(start), spare_(spare) {}

  POSTOPS_INLINE void load(int view, V (&values)[kCount]) const {
    read_vectors<T, kCount>(data_of(view), block_.streams[view].dtype,
                            [&](int i, V value) { values[i] = value; });
  }

  POSTOPS_INLINE void store(int view, const V (&values)[kCount]) const {
    const Stream& stream = block_.streams[view];
    char* spare = reinterpret_cast<char*>(spare_);
    write_vectors(stream.past_cache ? spare : data_of(view), stream.dtype, values);
    if (!stream.past_cache) return;
    char* data = data_of(view);
    const int bytes = kCount * kLanes<T> * stream.step;
    for (int i = 0; i < bytes; i += kVectorBytes)
      write_past_cache(data + i, read<Words>(spare + i));
  }

  // Stays in memory, which leaves the registers to the running value.
  struct Operand {
    const T* data;
    POSTOPS_INLINE V operator[](int i) const { return read_vector<T>(data + i * kLanes<T>); }
  };

  POSTOPS_INLINE void load_operand(int view, Operand& operand) const {
    operand.data = reinterpret_cast<const T*>(data_of(view));
    const DType dtype = block_.streams[view].dtype;
    if (!std::is_same_v<T, float> || dtype == DType::f32) return;
    read_vectors<T, kCount>(data_of(view), dtype,
                            [&](int i, V value) { write(spare_ + i * kLanes<T>, value.native); });
    operand.data = spare_;
  }

  POSTOPS_INLINE void store_operand_grad(int view, const V (&values)[kCount]) const {
    store(view, values);
  }

  // A tile's accesses come in bursts, and memory would idle while the steps compute. So two of the
  // steps each ask for half of a later tile.
  POSTOPS_INLINE void before_step(int k, int count) const {
    if (block_.distant_count == 0 || count < 2 || (k != 0 && k != count / 2)) return;
    constexpr int kHalf = kCount * kLanes<T> / 2;
    for (int s = 0; s < block_.distant_count; ++s) {
      const Stream& stream = block_.distant[s];
      const char* data = stream.data + (start_ + (k != 0) * kHalf) * stream.step + kPrefetchBytes;
      POSTOPS_UNROLL
      for (int byte = 0; byte < kHalf * int(sizeof(T)); byte += 64) __builtin_prefetch(data + byte);
    }
  }

  // Bits are read and written in the plane itself, which is little-endian.
  using Bits = uint8_t*;

  static POSTOPS_INLINE void set_bit(Bits bytes, int i, typename V::Mask mask) {
    const int bit = i * kLanes<T>;
    if (bit % 8 == 0) {
      write(bytes + bit / 8, MaskWord(bits_of(mask)));
    } else {
      bytes[bit / 8] |= bits_of(mask) << bit % 8;
    }
  }
  static POSTOPS_INLINE typename V::Mask get_bit(Bits bytes, int i) {
    const int bit = i * kLanes<T>;
    return mask_of<T>(read<MaskWord>(bytes + bit / 8) >> bit % 8);
  }

  POSTOPS_INLINE Bits load_mask(int plane) const {
    return block_.masks + plane * block_.plane_bytes + start_ / 8;
  }
  POSTOPS_INLINE Bits start_mask(int plane) const { return load_mask(plane); }
  POSTOPS_INLINE void store_mask(int, Bits) const {}

 private:
  using MaskWord = std::conditional_t<(kLanes<T> > 8), uint16_t, uint8_t>;

  POSTOPS_INLINE char* data_of(int view) const {
    return block_.streams[view].data + start_ * block_.streams[view].step;
  }

  const Block& block_;
  uint64_t start_;
  T* spare_;
};

}  // namespace
}  // namespace postops::cpu
