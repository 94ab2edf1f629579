// Every access to global memory, and the conversions between stored and computed values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/launch.h"

// The simulated grid of the tests checks bounds and alignment here.
#ifndef POSTOPS_ON_ACCESS
#define POSTOPS_ON_ACCESS(address, written)
#endif

namespace postops::cuda {

template <class S>
POSTOPS_INLINE S read(const S* address) {
  POSTOPS_ON_ACCESS(address, false);
  return *address;
}

template <class S>
POSTOPS_INLINE void write(S* address, const S& value) {
  POSTOPS_ON_ACCESS(address, true);
  *address = value;
}

template <class S>
constexpr bool kIsHalf = std::is_same_v<S, Float16> || std::is_same_v<S, BFloat16>;

template <class S>
using Computed = std::conditional_t<kIsHalf<S>, float, S>;

template <class S>
POSTOPS_INLINE Computed<S> widen(S stored) {
  if constexpr (std::is_same_v<S, Float16>) {
    return __half2float(__ushort_as_half(stored.bits));
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return __uint_as_float(uint32_t(stored.bits) << 16);
  } else {
    return stored;
  }
}

// One half of a word.
template <class S>
POSTOPS_INLINE float widen_half(uint32_t pair, bool is_high) {
  if (is_high && std::is_same_v<S, BFloat16>) return __uint_as_float(pair & 0xffff0000u);
  return widen(S{uint16_t(is_high ? pair >> 16 : pair)});
}

// A float that becomes an integer is whole, and in range.
template <class S, class T>
POSTOPS_INLINE S narrow(T value) {
  if constexpr (std::is_same_v<S, Float16>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else {
    return value;
  }
}

// N elements, moved in accesses of up to 16 bytes.
template <class S, int N, bool kInPairs = kIsHalf<S> && (N > 1)>
struct alignas(N * sizeof(S) < 16 ? N * sizeof(S) : 16) Pack {
  S elements[N];

  template <class V>
  POSTOPS_INLINE void unpack(V* values) const {
    POSTOPS_UNROLL
    for (int j = 0; j < N; ++j) values[j] = widen(elements[j]);
  }
  template <class V>
  POSTOPS_INLINE void pack(const V* values) {
    POSTOPS_UNROLL
    for (int j = 0; j < N; ++j) elements[j] = narrow<S>(values[j].native);
  }
};

// 16-bit floats are converted in pairs, which halves the instructions.
template <class S, int N>
struct alignas(N * sizeof(S)) Pack<S, N, true> {
  uint32_t pairs[N / 2];

  POSTOPS_INLINE void unpack(Float* values) const {
    POSTOPS_UNROLL
    for (int j = 0; j < N; ++j) values[j] = widen_half<S>(pairs[j / 2], j % 2);
  }
  POSTOPS_INLINE void pack(const Float* values) {
    POSTOPS_UNROLL
    for (int j = 0; j < N / 2; ++j) {
      if constexpr (std::is_same_v<S, BFloat16>) {
        const auto pair = __floats2bfloat162_rn(values[2 * j].native, values[2 * j + 1].native);
        memcpy(&pairs[j], &pair, sizeof(pair));
      } else {
        const auto pair = __floats2half2_rn(values[2 * j].native, values[2 * j + 1].native);
        memcpy(&pairs[j], &pair, sizeof(pair));
      }
    }
  }
};

template <int N, class S, class V>
POSTOPS_INLINE void read_pack(const S* address, V* values) {
  read(reinterpret_cast<const Pack<S, N>*>(address)).unpack(values);
}

template <int N, class S, class V>
POSTOPS_INLINE void write_pack(S* address, const V* values) {
  Pack<S, N> pack;
  pack.pack(values);
  write(reinterpret_cast<Pack<S, N>*>(address), pack);
}

// Rounds values as storing them in S would.
template <class S, int kCount>
POSTOPS_INLINE void round_to(Float (&values)[kCount]) {
  POSTOPS_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    Pack<S, 2> pair;
    pair.pack(values + i);
    pair.unpack(values + i);
  }
}

template <class V, int kCount>
POSTOPS_INLINE void round_values([[maybe_unused]] Rounding rounding,
                                 [[maybe_unused]] V (&values)[kCount]) {
  if constexpr (std::is_same_v<V, Float>) {
    if (rounding == Rounding::f16) round_to<Float16>(values);
    if (rounding == Rounding::bf16) round_to<BFloat16>(values);
  }
}

POSTOPS_INLINE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// The same value, but the compiler cannot tell. It would otherwise hoist what the steps derive
// from it out of the loop over steps, and spend half the registers on that.
template <class Index>
POSTOPS_INLINE Index opaque(Index value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Index) == 4) {
    asm volatile("" : "+r"(value));
  } else {
    asm volatile("" : "+l"(value));
  }
#endif
  return value;
}

POSTOPS_INLINE uint32_t divide(uint32_t n, const Dim<uint32_t>& dim) {
  return (__umulhi(n, dim.multiplier) + n) >> dim.shift;
}
POSTOPS_INLINE uint64_t divide(uint64_t n, const Dim<uint64_t>& dim) {
  return (__umul64hi(n, dim.multiplier) + n) >> dim.shift;
}

// Turns element numbers into offsets in the view.
template <class Index, int kCount>
POSTOPS_INLINE void locate(const DeviceView<Index>& view, const Index (&numbers)[kCount],
                           Index (&offsets)[kCount]) {
  Index rest[kCount];
  POSTOPS_UNROLL
  for (int i = 0; i < kCount; ++i) rest[i] = numbers[i], offsets[i] = 0;
#pragma unroll 1
  for (int d = 0; d < view.rank; ++d) {
    const Dim<Index> dim = view.dims[d];
    POSTOPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Index outer = divide(rest[i], dim);
      offsets[i] += (rest[i] - outer * dim.size) * dim.stride;
      rest[i] = outer;
    }
  }
}

}  // namespace postops::cuda
