// A normalisation of a dense tensor, as the CPU kernels see it. Plain data, free of ATen.
#pragma once

#include "kernels/common/pass.h"

namespace postops::cpu {

// Memory is a series of sets. The elements of a set share their coefficients in one of three ways.
enum class Sets : uint8_t {
  kPlanes,  // all of them: a channel of one image, in NCHW
  kPixels,  // those a multiple of `width` apart: an image or the whole batch, in channels-last
  kRows,    // they share statistics, and have a weight and a bias each
};

// A part of one set, or of one of its columns. Forward leaves the mean and the sum of squared
// deviations here. Backward leaves the sums of the gradient, and of that times the centred input.
struct Slot {
  double count, first, second;
};

// Arrays in the computed type, with `width` values for each of the `distinct_sets`.
struct Coefficients {
  const void *center, *scale, *shift;  // the result is (x - center) * scale + shift
};

struct NormPass {
  Sets sets;
  DType dtype;
  int64_t numel, set_length, distinct_sets;
  int64_t width;  // 1 for planes
  const void* input;
  Coefficients coefficients;  // for rows, only the weight and the bias

  // For rows.
  double *mean, *inverse_deviation;
  bool is_centred;  // an RMS norm is not
  bool measures;    // or the statistics are given
  double eps;
};

// Each function runs the elements from `begin` to `end` on the calling thread. A range holds whole
// rows. Where there is a `chain`, a range begins at a multiple of kLongestTile.
struct NormKernels {
  // Not for rows. `slots` has `width` for each set that the range meets.
  void (*measure)(const NormPass& norm, int64_t begin, int64_t end, Slot* slots);

  // The chain takes the normalised values as its source. Without one, they go to `result`.
  void (*forward)(const NormPass& norm, const Pass* chain, void* result, int64_t begin,
                  int64_t end);

  // The chain's backward writes `grad`, which is then added to the zeroed `slots`. Rows have
  // `width` slots or none, and their `input_grad` is written at once. It may be the same as `grad`.
  void (*backward)(const NormPass& norm, const Pass* chain, double* const* chain_sums,
                   const void* grad, void* input_grad, int64_t begin, int64_t end, Slot* slots);

  // Not for rows. Writes `grad * factor`, plus what `norm.coefficients` make of the input.
  void (*finish_backward)(const NormPass& norm, const void* factor, const void* grad,
                          void* input_grad, int64_t begin, int64_t end);
};

}  // namespace postops::cpu
