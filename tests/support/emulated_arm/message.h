// What the tests' process asks of the emulated one. It lies at the start of the memory that they
// share, and all its pointers point into that memory, as the emulated process sees it.
#pragma once

#include "cpu/instruction_sets.h"

namespace postops::cpu {

constexpr size_t kSharedBytes = size_t(1) << 32;

enum class Entry {
  forward,
  backward,
  measure,
  norm_forward,
  norm_backward,
  finish_backward,
  multiply,
  convolve,
  add_weight_grad,
  measure_softmax,
  differentiate_softmax,
  draw
};

// Each entry reads the members that it has arguments for.
struct Message {
  Entry entry;
  Range first, second;
  bool has_chain, is_backward;
  Pass chain;
  double* sums[kMaxViews];
  NormPass norm;
  MatrixProduct product;
  Depthwise convolution;
  SoftmaxPass softmax;
  const void *from, *other;
  void* to;
  Slot* slots;
  uint64_t seed, threshold;
};

}  // namespace postops::cpu
