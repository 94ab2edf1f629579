// A block of logits, as the kernels of the loss see it. Plain data, free of ATen.
#pragma once

#include "kernels/common/dtype.h"

namespace postops {

// What is measured of a row. `x` is a logit, and `largest` is never below the lowest finite number.
enum Moment {
  kLargest,
  kSum,       // of exp(x - largest)
  kPicked,    // the logit of the row's label, or 0 where that lies in another block
  kSmoothed,  // the sum of smoothing * (x - largest)
  kMoments
};

// A logit's gradient is (softmax_scale * exp(x - shift) - smoothing - hit at the label) * incoming.
enum SlopeLine { kShift, kSoftmaxScale, kHit, kIncoming, kSlopes };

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

  // The gradient, which may take the logits' place. While measuring, a GPU may write a copy here.
  void* written = nullptr;
  LogitStrides written_strides = {};
};

}  // namespace postops
