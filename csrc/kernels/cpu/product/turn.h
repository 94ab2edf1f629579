// Transposes float32 blocks, to pack a matrix or to bring planes into channels-last.
#pragma once

#include "kernels/cpu/chain/runs.h"

namespace postops::cpu {
namespace {

// These work on quartets of lanes, since shuffles across a wider vector are slow.
#if defined(CPU_CAPABILITY_AVX512)

POSTOPS_INLINE __m512 read_quartets(const float* from, int64_t stride) {
  __m512 all = _mm512_broadcast_f32x4(_mm_loadu_ps(from));
  all = _mm512_insertf32x4(all, _mm_loadu_ps(from + stride), 1);
  all = _mm512_insertf32x4(all, _mm_loadu_ps(from + 2 * stride), 2);
  return _mm512_insertf32x4(all, _mm_loadu_ps(from + 3 * stride), 3);
}
POSTOPS_INLINE __m512 zip_low(__m512 x, __m512 y) { return _mm512_unpacklo_ps(x, y); }
POSTOPS_INLINE __m512 zip_high(__m512 x, __m512 y) { return _mm512_unpackhi_ps(x, y); }

#elif defined(CPU_CAPABILITY_AVX2)

POSTOPS_INLINE __m256 read_quartets(const float* from, int64_t stride) {
  return _mm256_loadu2_m128(from + stride, from);
}
POSTOPS_INLINE __m256 zip_low(__m256 x, __m256 y) { return _mm256_unpacklo_ps(x, y); }
POSTOPS_INLINE __m256 zip_high(__m256 x, __m256 y) { return _mm256_unpackhi_ps(x, y); }

#else

using Quartet = NativeVector<float>;
POSTOPS_INLINE Quartet read_quartets(const float* from, int64_t) { return read<Quartet>(from); }
POSTOPS_INLINE Quartet zip_low(Quartet x, Quartet y) { return Quartet{x[0], y[0], x[1], y[1]}; }
POSTOPS_INLINE Quartet zip_high(Quartet x, Quartet y) { return Quartet{x[2], y[2], x[3], y[3]}; }

#endif

// Four elements of each of a vector's worth of lines.
POSTOPS_INLINE void turn_block(float* to, int64_t to_stride, const float* from, int64_t stride) {
  const auto line = [&](int i) { return read_quartets(from + i * stride, 4 * stride); };
  const auto a = line(0), b = line(1), c = line(2), d = line(3);
  const auto low_even = zip_low(a, c), low_odd = zip_low(b, d);
  const auto high_even = zip_high(a, c), high_odd = zip_high(b, d);
  write(to, zip_low(low_even, low_odd));
  write(to + to_stride, zip_high(low_even, low_odd));
  write(to + 2 * to_stride, zip_low(high_even, high_odd));
  write(to + 3 * to_stride, zip_high(high_even, high_odd));
}

// Element j of line i goes to to[j * to_stride + i]. The last blocks overlap those before them.
// One side is a buffer, and the other is prefetched.
template <bool kToBuffer>
[[gnu::noinline, gnu::flatten]] void turn(float* to, int64_t to_stride, const float* from,
                                          int64_t stride, int64_t lines, int64_t length) {
  if (lines < kLanes<float> || length < 4) {
    for (int64_t i = 0; i < lines; ++i) {
      for (int64_t j = 0; j < length; ++j) to[j * to_stride + i] = from[i * stride + j];
    }
    return;
  }
  constexpr int kLine = kLineBytes / sizeof(float), kAhead = 4 * kLine;
  for (int64_t next_line = 0; next_line < lines; next_line += kLanes<float>) {
    const int64_t i = smaller(next_line, lines - kLanes<float>);
    for (int64_t next = 0; next < length; next += 4) {
      const int64_t j = smaller(next, length - 4);
      if (kToBuffer && next % kLine == 0) {
        unrolled<kLanes<float>>(
            [&](int l) { __builtin_prefetch(from + (i + l) * stride + j + kAhead); });
      } else if (!kToBuffer && next_line % kLine == 0) {
        unrolled<4>([&](int l) { __builtin_prefetch(to + (j + l) * to_stride + i + kAhead); });
      }
      turn_block(to + j * to_stride + i, to_stride, from + i * stride + j, stride);
    }
  }
}

}  // namespace
}  // namespace postops::cpu
