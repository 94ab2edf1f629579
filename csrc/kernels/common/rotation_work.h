// A rotary position embedding, as it is handed to a GPU's kernel. Plain data, free of ATen.
#pragma once

#include "kernels/common/norm_work.h"

namespace postops {

// Each row has two halves. Forward gives x * cos + cat(-second half, first half) * sin.
struct Rotation {
  static constexpr int kDims = 3;  // besides the row's own, whose stride is 1

  struct Strided {
    Array array;
    int64_t strides[kDims];
  };

  bool is_backward;
  Rounding rounding;     // of each product
  int64_t sizes[kDims];  // from the outermost in the result's memory
  int64_t half;
  Strided input, cos, sin, result;
};

}  // namespace postops
