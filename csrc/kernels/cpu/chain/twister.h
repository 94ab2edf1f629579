// The Mersenne Twister of PyTorch's CPU generator, a vector at a time.
#pragma once

#include "kernels/cpu/chain/runs.h"
#include "kernels/cpu/instruction_sets.h"

namespace postops::cpu {
namespace {

// Each word depends on words at least 227 places away, or on the next one's old value.
POSTOPS_INLINE void twist(uint32_t* words) {
  constexpr int kCount = Twister::kWords, kApart = 397;
  const auto mixed = [](auto own, auto next, auto far) {
    const auto joined = (own & 0x80000000u) | (next & 0x7fffffffu);
    return far ^ (joined >> 1) ^ (-(next & 1u) & 0x9908b0dfu);
  };
  const auto advance = [&](int i, int end, int to_far) {
    for (; i + kLanes<uint32_t> <= end; i += kLanes<uint32_t>) {
      write(words + i, mixed(read<Words>(words + i), read<Words>(words + i + 1),
                             read<Words>(words + i + to_far)));
    }
    for (; i < end; ++i) words[i] = mixed(words[i], words[i + 1], words[i + to_far]);
  };
  advance(0, kCount - kApart, kApart);
  advance(kCount - kApart, kCount - 1, kApart - kCount);
  words[kCount - 1] = mixed(words[kCount - 1], words[0], words[kApart - 1]);
}

POSTOPS_INLINE void draw_words(Twister& twister, uint32_t* __restrict to, int64_t count) {
  while (count > 0) {
    if (twister.next == Twister::kWords) twist(twister.words), twister.next = 0;
    const int64_t some = smaller(count, Twister::kWords - twister.next);
    const uint32_t* __restrict from = twister.words + twister.next;
    for (int64_t i = 0; i < some; ++i) {
      uint32_t y = from[i];
      y ^= y >> 11, y ^= y << 7 & 0x9d2c5680u, y ^= y << 15 & 0xefc60000u;
      to[i] = y ^ y >> 18;
    }
    twister.next += some, to += some, count -= some;
  }
}

// Each element takes two words, the first as the high one, and compares their low 53 bits.
[[gnu::flatten]] void draw_like_pytorch(Twister& twister, int64_t threshold, uint8_t* bits,
                                        int64_t count) {
  using Pairs = NativeVector<uint64_t>;
  constexpr int64_t kAtOnce = 1024;
  uint32_t words[2 * kAtOnce] = {};
  for (int64_t first = 0; first < count; first += kAtOnce) {
    const int64_t some = smaller(kAtOnce, count - first);
    draw_words(twister, words, 2 * some);
    for (int64_t i = 0; i < some; i += 8) {
      uint64_t byte = 0;
      unrolled<8 / kLanes<uint64_t>>([&](int part) {
        const Pairs pairs = read<Pairs>(words + 2 * (i + part * kLanes<uint64_t>));
        const Pairs low_bits = (pairs << 32 | pairs >> 32) & ((uint64_t(1) << 53) - 1);
        byte |= bits_of(Doubles::Mask(NativeVector<int64_t>(low_bits) < threshold))
                << part * kLanes<uint64_t>;
      });
      bits[(first + i) / 8] = byte;
    }
  }
}

}  // namespace
}  // namespace postops::cpu
