// What the kernels of a batch or group norm share, in order to run one activation.
#pragma once

#include "kernels/cuda/cell_walk.cuh"
#include "kernels/cuda/interpreter.cuh"

namespace postops::cuda {

// What the interpreter needs of a tile for that. Bit i is the mask bit of value i.
struct ActivationTile {
  using Bits = uint32_t;
  template <class F>
  static constexpr bool kTakes =
      suits_cell_kernels(F::kBinary, F::kHalves, F::kFromOutput, F::kMaskBits, F::kRole);

  static POSTOPS_INLINE void set_bit(Bits& bits, int i, bool bit) { bits |= Bits(bit) << i; }
  static POSTOPS_INLINE bool get_bit(Bits bits, int i) { return bits & (1u << i); }
  POSTOPS_INLINE void store_mask(int, Bits stored) { bits = stored; }
  POSTOPS_INLINE Bits load_mask(int) const { return bits; }

  Bits bits;
};

// The numbers of a thread's N cells. These are the operations of the steps that normalise in a
// pass, so the bits are the same.
template <class T, int N>
class Normaliser {
 public:
  using V = Lane<T>;

  POSTOPS_INLINE Normaliser(const CellNorm& norm, const CellShare<N>& share) {
    POSTOPS_UNROLL
    for (int j = 0; j < N; ++j) {
      mean_[j] = read(table_entry<T>(norm, kCellMean, share.cell(j)));
      scale_[j] = read(table_entry<T>(norm, kCellScale, share.cell(j)));
      // Adding -0.0 changes no value.
      bias_[j] = norm.bias.data ? read_element<T>(norm.bias, share.channel(j)) : T(-0.0);
    }
  }

  // For value i of some packs.
  POSTOPS_INLINE V scale(int i) const { return scale_[i % N]; }
  POSTOPS_INLINE V centred(int i, V x) const { return x - mean_[i % N]; }
  POSTOPS_INLINE V from_centred(int i, V d) const { return d * scale_[i % N] + bias_[i % N]; }

 private:
  V mean_[N], scale_[N], bias_[N];
};

}  // namespace postops::cuda
