// Eight vectors of a block, held in registers. See engine/interpreter.h.
#pragma once

#include "cpu/math.h"
#include "engine/pass.h"

namespace postops::cpu {
namespace {

constexpr int kTileVectors = 8;
template <class T>
constexpr int kTileSize = kTileVectors * kLanes<T>;

// Where a block finds a view's elements, side by side.
struct Stream {
  char* data;
  int32_t tile_bytes;  // from one tile to the next; 0 where they all have the same values
  DType dtype;
};

struct Block {
  Stream streams[kMaxViews];
  uint8_t* masks;
  int64_t plane_bytes;
  int tiles;
  int mask_bytes_per_tile;  // fewer than a whole tile's only in the last block, which has one tile
};

// T is the computed type.
template <class T>
class Tile {
 public:
  using V = Vec<T>;
  static constexpr int kCount = kTileVectors;

  POSTOPS_INLINE Tile(const Block& block, int64_t index) : block_(block), index_(index) {}

  POSTOPS_INLINE void load(int view, V (&values)[kCount]) const {
    const Stream& stream = block_.streams[view];
    const char* data = stream.data + index_ * stream.tile_bytes;
    if constexpr (std::is_same_v<T, float>) {
      if (stream.dtype == DType::bf16) {
        return each([&](int i) { values[i] = read_bfloat16(data + i * kVectorBytes / 2); });
      }
      if (stream.dtype == DType::f16) {
        return each([&](int i) { values[i] = read_float16(data + i * kVectorBytes / 2); });
      }
    }
    each([&](int i) { values[i].native = read<typename V::Native>(data + i * kVectorBytes); });
  }

  POSTOPS_INLINE void store(int view, const V (&values)[kCount]) const {
    const Stream& stream = block_.streams[view];
    char* data = stream.data + index_ * stream.tile_bytes;
    if constexpr (std::is_same_v<T, float>) {
      if (stream.dtype == DType::bf16) {
        return each([&](int i) { write_bfloat16(data + i * kVectorBytes / 2, values[i]); });
      }
      if (stream.dtype == DType::f16) {
        return each([&](int i) { write_float16(data + i * kVectorBytes / 2, values[i]); });
      }
    }
    each([&](int i) { write(data + i * kVectorBytes, values[i].native); });
  }

  POSTOPS_INLINE void load_operand(int view, V (&values)[kCount]) const { load(view, values); }
  POSTOPS_INLINE void store_operand_grad(int view, const V (&values)[kCount]) const {
    store(view, values);
  }

  // Little-endian words, so their bytes are those of the plane.
  struct Bits {
    uint64_t words[(kTileSize<T> + 63) / 64];
  };

  static POSTOPS_INLINE void set_bit(Bits& bits, int i, typename V::Mask mask) {
    bits.words[i * kLanes<T> / 64] |= bits_of(mask) << i * kLanes<T> % 64;
  }
  static POSTOPS_INLINE typename V::Mask get_bit(const Bits& bits, int i) {
    return mask_of<T>(bits.words[i * kLanes<T> / 64] >> i * kLanes<T> % 64);
  }

  POSTOPS_INLINE void store_mask(int plane, const Bits& bits) const {
    uint8_t* bytes = mask_bytes(plane);
    if (block_.mask_bytes_per_tile == kMaskBytes) {
      constexpr int kWordBytes = kMaskBytes < 8 ? kMaskBytes : 8;
      POSTOPS_UNROLL
      for (int w = 0; w < kMaskBytes / kWordBytes; ++w) {
        const uint64_t word = bits.words[w];
        std::memcpy(bytes + 8 * w, &word, kWordBytes);
      }
      return;
    }
    POSTOPS_UNROLL
    for (int i = 0; i < kMaskBytes; ++i) {
      if (i < block_.mask_bytes_per_tile) bytes[i] = bits.words[i / 8] >> i % 8 * 8;
    }
  }

  POSTOPS_INLINE Bits load_mask(int plane) const {
    const uint8_t* bytes = mask_bytes(plane);
    Bits bits{};
    if (block_.mask_bytes_per_tile == kMaskBytes) {
      std::memcpy(&bits, bytes, kMaskBytes);
      return bits;
    }
    POSTOPS_UNROLL
    for (int i = 0; i < kMaskBytes; ++i) {
      if (i < block_.mask_bytes_per_tile) bits.words[i / 8] |= uint64_t(bytes[i]) << i % 8 * 8;
    }
    return bits;
  }

 private:
  static constexpr int kMaskBytes = kTileSize<T> / 8;

  template <class Function>
  static POSTOPS_INLINE void each(Function function) {
    POSTOPS_UNROLL
    for (int i = 0; i < kCount; ++i) function(i);
  }

  POSTOPS_INLINE uint8_t* mask_bytes(int plane) const {
    return block_.masks + plane * block_.plane_bytes + index_ * kMaskBytes;
  }

  const Block& block_;
  int64_t index_;
};

}  // namespace
}  // namespace postops::cpu
