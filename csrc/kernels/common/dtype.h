// The types of elements, as the engines name them.
#pragma once

#include <cstdint>

namespace postops {

enum class DType : uint8_t { f32, f64, f16, bf16, i8, i16, i32, i64, u8 };

// The 16-bit float that a value is rounded to in the middle of a chain, without leaving float32.
enum class Rounding : uint8_t { none, f16, bf16 };

// Host code. It is static so that no copy built for one instruction set serves another.

static inline int element_bytes(DType dtype) {
  constexpr int kBytes[] = {4, 8, 2, 2, 1, 2, 4, 8, 1};
  return kBytes[int(dtype)];
}

static inline DType computed_dtype(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16 ? DType::f32 : dtype;
}

}  // namespace postops
