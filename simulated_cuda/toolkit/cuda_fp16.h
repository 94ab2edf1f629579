#pragma once

#include <c10/util/Half.h>

#include <array>

inline c10::Half __ushort_as_half(uint16_t bits) { return {bits, c10::Half::from_bits()}; }
inline uint16_t __half_as_ushort(c10::Half value) { return value.x; }
inline float __half2float(c10::Half value) { return value; }
inline c10::Half __float2half_rn(float value) { return value; }
inline std::array<c10::Half, 2> __floats2half2_rn(float low, float high) { return {low, high}; }
