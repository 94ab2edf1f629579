// Turns a pass into a kernel launch. Needs no CUDA runtime, so tests run it unchanged on the host.
#pragma once

#include "kernels/common/engine.h"
#include "kernels/cuda/launch.h"

namespace postops::cuda {

struct Target {
  c10::Device device;
  CUstream_st* stream;
  Draw (*next_draw)();  // It advances the generator by one counter.
  // Sizes from which kernels index with 64 bits, and an extra launch pays. Tests lower them.
  int64_t narrow_index_limit = INT32_MAX;
  int64_t tables_from = 8 << 20;
};

void launch_forward(const Pass& pass, const Target& target);

// Returns each sum's partials, and where they belong, for sum_partials().
struct Partials {
  at::TensorBase values;
  Layout layout;
};
using AllPartials = c10::SmallVector<Partials, kMaxPassOperands>;
AllPartials launch_backward(const Pass& pass, const Target& target);

}  // namespace postops::cuda
