// Linear layers, and 1x1 and depthwise convolutions, as heads.
#pragma once

#include "head/head.h"

namespace postops {

// Its arguments are the form, the input, the weight and the bias, and then a convolution's stride,
// padding, dilation and groups. The forms are those of `Form` in _functional/products.py.
extern const HeadKind kProductHead;

}  // namespace postops
