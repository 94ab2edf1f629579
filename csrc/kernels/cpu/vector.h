// The vector type, and the few operations on it that need an instruction set's own intrinsics.
//
// This and the other headers of kernel_table.h have internal linkage. Otherwise the linker could
// keep a function's AVX-512 copy for every caller.
#pragma once

// GCC 12 warns of the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <ATen/cpu/vec/vec.h>
#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#pragma GCC diagnostic pop

#include <cmath>
#include <cstring>

#include "kernels/common/lanes.h"
#include "kernels/cpu/thresholds.h"

// Before a loop that the compiler must turn into vector instructions, and not unroll first.
#define POSTOPS_VECTORIZE _Pragma("omp simd")

namespace postops::cpu {
namespace {

constexpr int kLineBytes = 64;
constexpr int kPrefetchBytes = 2048;  // ahead of what is being read

#if defined(CPU_CAPABILITY_AVX512)
constexpr int kVectorBytes = 64;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int kBytes = kVectorBytes>
using NativeVector [[gnu::vector_size(kBytes)]] = T;

template <class T>
struct VectorComparisons : Comparisons<NativeVector<T>> {};

#ifdef CPU_CAPABILITY_AVX512
// Here a mask is its own bits, which GCC's vectors would expand and pack again.
template <>
struct VectorComparisons<float> {
  using Mask = __mmask16;
  static POSTOPS_INLINE Mask less(__m512 x, __m512 y) {
    return _mm512_cmp_ps_mask(x, y, _CMP_LT_OQ);
  }
  static POSTOPS_INLINE Mask less_equal(__m512 x, __m512 y) {
    return _mm512_cmp_ps_mask(x, y, _CMP_LE_OQ);
  }
  static POSTOPS_INLINE Mask unequal(__m512 x, __m512 y) {
    return _mm512_cmp_ps_mask(x, y, _CMP_NEQ_UQ);
  }
  static POSTOPS_INLINE __m512 select(Mask mask, __m512 x, __m512 y) {
    return _mm512_mask_blend_ps(mask, y, x);
  }
};
#endif

template <class T>
struct Vector : VectorComparisons<T> {
  using Scalar = T;
  using Native = NativeVector<T>;
  using Wrapping =
      NativeVector<typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                               std::common_type<T>>::type>;
};

template <class T>
using Vec = Lanes<Vector<T>>;
using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = NativeVector<uint32_t>;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
POSTOPS_INLINE T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

template <class T>
POSTOPS_INLINE void write(void* address, T value) {
  std::memcpy(address, &value, sizeof(value));
}

template <class T>
POSTOPS_INLINE Vec<T> read_vector(const void* address) {
  return Vec<T>::of(read<NativeVector<T>>(address));
}

template <int kCount, class Function>
POSTOPS_INLINE void unrolled(Function function) {
  POSTOPS_UNROLL
  for (int i = 0; i < kCount; ++i) function(i);
}

// GCC would otherwise load it again for each instruction that uses it.
POSTOPS_INLINE void keep_in_register([[maybe_unused]] Floats& x) {
#ifdef __x86_64__
  asm("" : "+v"(x.native));
#endif
}

// Lane i is lane `indices[i]` of x. With two vectors, the indices are constants that count on into
// y.
#ifdef __clang__
template <class V, class Indices>
POSTOPS_INLINE V shuffled(V x, Indices indices) {
  return __builtin_shufflevector(x, indices);
}
template <class V, class Indices>
POSTOPS_INLINE V shuffled(V x, V y, Indices indices) {
  constexpr int kCount = sizeof(x) / sizeof(x[0]);
  V result{};
  unrolled<kCount>([&](int i) { result[i] = (indices[i] < kCount ? x : y)[indices[i] % kCount]; });
  return result;
}
#else
template <class V, class Indices>
POSTOPS_INLINE V shuffled(V x, Indices indices) {
  return __builtin_shuffle(x, indices);
}
template <class V, class Indices>
POSTOPS_INLINE V shuffled(V x, V y, Indices indices) {
  return __builtin_shuffle(x, y, indices);
}
#endif

// Applies one of at::vec's functions.
template <class T, class Function>
POSTOPS_INLINE Vec<T> with_aten(Vec<T> x, Function function) {
  function(at::vec::Vectorized<T>::loadu(&x.native, kLanes<T>)).store(&x.native, kLanes<T>);
  return x;
}

template <class T>
POSTOPS_INLINE Vec<T> fma(Vec<T> x, Vec<T> y, Vec<T> z) {
  return x * y + z;
}

// These pass on a NaN in `v`. Like PyTorch on the CPU, at_least(-0.0, 0.0) is -0.0.
template <class T>
POSTOPS_INLINE Vec<T> at_least(Vec<T> v, Vec<T> bound) {
  return select(v < bound, bound, v);
}
template <class T>
POSTOPS_INLINE Vec<T> at_most(Vec<T> v, Vec<T> bound) {
  return select(v > bound, bound, v);
}

// Lane i is bit i.
template <class Mask>
POSTOPS_INLINE uint64_t bits_of(Mask mask) {
  uint64_t bits = 0;
  POSTOPS_UNROLL
  for (size_t i = 0; i < sizeof(mask) / sizeof(mask[0]); ++i) bits |= mask[i] & (1 << i);
  return bits;
}

template <class T>
POSTOPS_INLINE typename Vec<T>::Mask mask_of(uint64_t bits) {
  typename Vec<T>::Mask own_bit{};
  POSTOPS_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) own_bit[i] = 1 << i;
  return (own_bit & int(bits)) != 0;
}

#if defined(CPU_CAPABILITY_AVX512)

POSTOPS_INLINE Floats fma(Floats x, Floats y, Floats z) {
  return Floats::of(_mm512_fmadd_ps(x.native, y.native, z.native));
}
POSTOPS_INLINE Doubles fma(Doubles x, Doubles y, Doubles z) {
  return Doubles::of(_mm512_fmadd_pd(x.native, y.native, z.native));
}
POSTOPS_INLINE uint64_t bits_of(Floats::Mask mask) { return mask; }
template <>
POSTOPS_INLINE Floats::Mask mask_of<float>(uint64_t bits) {
  return bits;
}
POSTOPS_INLINE uint64_t bits_of(Doubles::Mask mask) { return _mm512_movepi64_mask(__m512i(mask)); }

POSTOPS_INLINE Floats at_least(Floats v, Floats bound) {
  return Floats::of(_mm512_max_ps(bound.native, v.native));
}
POSTOPS_INLINE Floats at_most(Floats v, Floats bound) {
  return Floats::of(_mm512_min_ps(bound.native, v.native));
}
POSTOPS_INLINE Words read_halfwords(const void* address) {
  return Words(_mm512_cvtepu16_epi32(read<__m256i>(address)));
}
POSTOPS_INLINE Words high_halves(Words first, Words second) {
  NativeVector<uint16_t> odd{};
  unrolled<32>([&](int i) { odd[i] = 2 * i + 1; });
  return Words(_mm512_permutex2var_epi16(__m512i(first), __m512i(odd), __m512i(second)));
}
POSTOPS_INLINE Floats read_float16(const void* address) {
  return Floats::of(_mm512_cvtph_ps(read<__m256i>(address)));
}
POSTOPS_INLINE Words pack_float16(Floats first, Floats second) {
  const __m256i low = _mm512_cvtps_ph(first.native, _MM_FROUND_TO_NEAREST_INT);
  const __m256i high = _mm512_cvtps_ph(second.native, _MM_FROUND_TO_NEAREST_INT);
  return Words(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
}

#elif defined(CPU_CAPABILITY_AVX2)

POSTOPS_INLINE Floats fma(Floats x, Floats y, Floats z) {
  return Floats::of(_mm256_fmadd_ps(x.native, y.native, z.native));
}
POSTOPS_INLINE Doubles fma(Doubles x, Doubles y, Doubles z) {
  return Doubles::of(_mm256_fmadd_pd(x.native, y.native, z.native));
}
POSTOPS_INLINE Floats at_least(Floats v, Floats bound) {
  return Floats::of(_mm256_max_ps(bound.native, v.native));
}
POSTOPS_INLINE Floats at_most(Floats v, Floats bound) {
  return Floats::of(_mm256_min_ps(bound.native, v.native));
}
POSTOPS_INLINE uint64_t bits_of(Floats::Mask mask) { return _mm256_movemask_ps(__m256(mask)); }
POSTOPS_INLINE uint64_t bits_of(Doubles::Mask mask) { return _mm256_movemask_pd(__m256d(mask)); }

POSTOPS_INLINE Words read_halfwords(const void* address) {
  return Words(_mm256_cvtepu16_epi32(read<__m128i>(address)));
}
POSTOPS_INLINE Words high_halves(Words first, Words second) {
  const __m256i by_halves = _mm256_packus_epi32(__m256i(first >> 16), __m256i(second >> 16));
  return Words(_mm256_permute4x64_epi64(by_halves, 0b11'01'10'00));
}
POSTOPS_INLINE Floats read_float16(const void* address) {
  return Floats::of(_mm256_cvtph_ps(read<__m128i>(address)));
}
POSTOPS_INLINE Words pack_float16(Floats first, Floats second) {
  return Words(_mm256_set_m128i(_mm256_cvtps_ph(second.native, _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(first.native, _MM_FROUND_TO_NEAREST_INT)));
}

#else

using Halfwords = NativeVector<uint16_t, kVectorBytes / 2>;
POSTOPS_INLINE Words read_halfwords(const void* address) {
  return __builtin_convertvector(read<Halfwords>(address), Words);
}
POSTOPS_INLINE Words high_halves(Words first, Words second) {
  using Halves = NativeVector<uint16_t>;
  return Words(shuffled(Halves(first), Halves(second), Halves{1, 3, 5, 7, 9, 11, 13, 15}));
}

#ifdef __aarch64__

POSTOPS_INLINE Floats fma(Floats x, Floats y, Floats z) {
  return Floats::of(vfmaq_f32(z.native, x.native, y.native));
}
POSTOPS_INLINE Doubles fma(Doubles x, Doubles y, Doubles z) {
  return Doubles::of(vfmaq_f64(z.native, x.native, y.native));
}
POSTOPS_INLINE uint64_t bits_of(Floats::Mask mask) {
  return vaddvq_u32(uint32x4_t(mask) & uint32x4_t{1, 2, 4, 8});
}
POSTOPS_INLINE Floats read_float16(const void* address) {
  return Floats::of(vcvt_f32_f16(read<float16x4_t>(address)));
}
POSTOPS_INLINE Words pack_float16(Floats first, Floats second) {
  return Words(vcvt_high_f16_f32(vcvt_f16_f32(first.native), second.native));
}

#else

[[gnu::noinline]] Floats read_float16(const void* address) {
  Floats x = 0;
  for (int i = 0; i < kLanes<float>; ++i)
    x.native[i] = read<c10::Half>(static_cast<const c10::Half*>(address) + i);
  return x;
}
[[gnu::noinline]] Words pack_float16(Floats first, Floats second) {
  c10::Half halves[2 * kLanes<float>];
  for (int i = 0; i < kLanes<float>; ++i) {
    halves[i] = first.native[i];
    halves[i + kLanes<float>] = second.native[i];
  }
  return read<Words>(halves);
}

#endif
#endif

// Writes aligned vectors straight to memory, without first fetching the lines that they replace.
#ifdef __x86_64__

POSTOPS_INLINE void write_past_cache(void* address, Words words) {
#if defined(CPU_CAPABILITY_AVX512)
  _mm512_stream_si512(static_cast<__m512i*>(address), __m512i(words));
#elif defined(CPU_CAPABILITY_AVX2)
  _mm256_stream_si256(static_cast<__m256i*>(address), __m256i(words));
#else
  _mm_stream_si128(static_cast<__m128i*>(address), __m128i(words));
#endif
}
POSTOPS_INLINE void finish_writes_past_cache() { _mm_sfence(); }
#else

POSTOPS_INLINE void write_past_cache(void* address, Words words) { write(address, words); }
POSTOPS_INLINE void finish_writes_past_cache() {}
#endif

POSTOPS_INLINE Floats read_bfloat16(const void* address) {
  return Floats::of(Floats::Native(read_halfwords(address) << 16));
}

// To nearest, ties to even, in the high halves. Rounding could carry a NaN's payload into its
// exponent.
POSTOPS_INLINE Words bfloat16_bits(Floats x) {
  const Words bits = Words(x.native);
  const Floats rounded = Floats::of(Floats::Native(bits + 0x7fff + (bits >> 16 & 1)));
  return Words(select(x != x, Floats(NAN), rounded).native);
}

POSTOPS_INLINE Words pack_bfloat16(Floats first, Floats second) {
  return high_halves(bfloat16_bits(first), bfloat16_bits(second));
}

}  // namespace
}  // namespace postops::cpu
