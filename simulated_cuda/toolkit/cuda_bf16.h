#pragma once

#include <c10/util/BFloat16.h>

#include <array>

inline uint16_t __bfloat16_as_ushort(c10::BFloat16 value) { return value.x; }
inline c10::BFloat16 __float2bfloat16_rn(float value) { return value; }
inline std::array<c10::BFloat16, 2> __floats2bfloat162_rn(float low, float high) {
  return {low, high};
}
