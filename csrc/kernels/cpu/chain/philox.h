// Dropout's generator: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). Element i takes word
// i % 4 of counter i / 4, so a mask depends on neither the threads nor the instruction set.
#pragma once

#include "kernels/cpu/chain/stream.h"

namespace postops::cpu {
namespace {

// One counter in each lane. Its words are the lanes' low halves, and the high ones are ignored.
using Counters = NativeVector<uint64_t>;

POSTOPS_INLINE Counters times_low_half(Counters x, uint64_t factor) {
  const Counters factors = Counters{} + factor;
#if defined(CPU_CAPABILITY_AVX512)
  return Counters(_mm512_mul_epu32(__m512i(x), __m512i(factors)));
#elif defined(CPU_CAPABILITY_AVX2)
  return Counters(_mm256_mul_epu32(__m256i(x), __m256i(factors)));
#elif defined(__x86_64__)
  return Counters(_mm_mul_epu32(__m128i(x), __m128i(factors)));
#else
  return (x & UINT32_MAX) * factors;
#endif
}

// Writes a byte for each of its 4 words a lane: 1 if the word is at least `threshold`.
POSTOPS_INLINE void draw_vector(uint64_t seed, uint64_t threshold, Counters counters,
                                uint8_t* kept) {
  Counters words[4] = {counters, counters >> 32, {}, {}};
  uint32_t keys[2] = {uint32_t(seed), uint32_t(seed >> 32)};
  unrolled<10>([&](int) {
    const Counters low = times_low_half(words[0], 0xd2511f53);
    const Counters high = times_low_half(words[2], 0xcd9e8d57);
    words[0] = high >> 32 ^ words[1] ^ keys[0], words[1] = high;
    words[2] = low >> 32 ^ words[3] ^ keys[1], words[3] = low;
    keys[0] += 0x9e3779b9, keys[1] += 0xbb67ae85;
  });
  Counters flags{};
  unrolled<4>([&](int i) { flags |= (threshold - 1 - (words[i] & UINT32_MAX)) >> 63 << 8 * i; });
  write(kept, __builtin_convertvector(flags, NativeVector<uint32_t, kVectorBytes / 2>));
}

[[gnu::flatten]] void draw(uint64_t seed, uint64_t threshold, bool* kept, int64_t begin,
                           int64_t end) {
  // Several vectors at a time, since each round waits for the one before.
  constexpr int kElements = 4 * kLanes<uint64_t>, kVectors = 2;
  const Counters lanes = Counters(lane_numbers<double>());
  for (; begin < end; begin += kVectors * kElements) {
    uint8_t flags[kVectors * kElements];
    unrolled<kVectors>([&](int i) {
      draw_vector(seed, threshold, lanes + (begin + i * kElements) / 4, flags + i * kElements);
    });
    if (end - begin >= int64_t(sizeof(flags))) {
      std::memcpy(kept + begin, flags, sizeof(flags));
    } else {
      std::memcpy(kept + begin, flags, end - begin);
    }
  }
}

}  // namespace
}  // namespace postops::cpu
