// Max pooling, as the CPU kernel sees it.
#pragma once

#include "kernels/cpu/product/product_pass.h"

namespace postops::cpu {

// Its tensors are dense: NCHW if `is_planar`, and otherwise channels-last. A window's taps are
// numbered in reading order, and there are at most 256.
struct MaxPool {
  DType dtype;
  bool is_planar;
  int64_t images, channels;
  Axis height, width;

  // The kernel takes some planes at a time, or else some rows of the output.
  constexpr int64_t units() const { return images * (is_planar ? channels : height.output); }
};

}  // namespace postops::cpu
