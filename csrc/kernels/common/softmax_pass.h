// A block of logits, as the kernels of the loss see it. Plain data, free of ATen.
#pragma once

#include "kernels/common/dtype.h"

namespace postops {

// What is measured of a row. `x` is a logit, and `largest` is never below the lowest finite number.
// Cross-entropy needs only the plain moments. A detailed pass measures the others too.
enum Moment {
  kLargest,
  kSum,       // of exp(x - largest)
  kPicked,    // the logit of the row's label, or 0 where that lies in another block
  kSmoothed,  // the sum of smoothing * (x - largest)
  kPlainMoments,
  kTilted = kPlainMoments,  // the sum of exp(x - largest) * (x - largest)
  kTop,                     // the logit at argmax, which unlike `largest` may be NaN or -inf
  kTopGroup,                // argmax / kClassesInAGroup
  kTopPlace,                // argmax % kClassesInAGroup
  kMoments
};

// A class is stored as two floating numbers, since float32 cannot count beyond 2^24.
constexpr int64_t kClassesInAGroup = 1 << 16;

// Its exponential is 0 in any dtype. It stands in for lower values of x - largest in a product,
// where 0 * -inf would be NaN.
constexpr int kVanishingExponent = -1000;

// With d = x - shift, a logit's gradient is
//   exp(d) * (softmax_scale + tilt * d) - smoothing * smoothing_scale - hit at the label.
// Only the entropy has a tilt, and only a detailed pass reads it.
enum SlopeLine {
  kShift,
  kSoftmaxScale,
  kHit,
  kSmoothingScale,
  kPlainSlopes,
  kTilt = kPlainSlopes,
  kSlopes
};

// Of a tensor with the shape [outer, classes, inner], whose last long dimension has a stride of 1.
struct LogitStrides {
  int64_t outer, classes;
};

// A row is the classes at one outer and one inner index. Rows are numbered in that order.
struct SoftmaxPass {
  DType dtype;
  int64_t classes, inner;
  const void* logits;
  LogitStrides strides;

  const int64_t* labels;  // negative for a row that is ignored
  int64_t first_class;    // the label of the block's first class; 0 on a GPU

  // These two have the computed type.
  const void* smoothing;  // for each class, or null
  void* numbers;          // a line for each Moment or SlopeLine, with an element for each row
  int64_t numbers_stride;
  bool is_detailed;  // whether `numbers` has more than the plain lines

  // The gradient, which may take the logits' place. While measuring, a GPU may write a copy here.
  void* written = nullptr;
  LogitStrides written_strides = {};
};

}  // namespace postops
