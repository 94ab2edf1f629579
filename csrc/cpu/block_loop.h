// The loop over blocks. Each kernels_*.cpp compiles it for one instruction set.
#pragma once

#include <memory>

#include "cpu/instruction_sets.h"
#include "cpu/sequence.h"

namespace postops::cpu {
namespace {

constexpr int kMaxMaskPlanes = 2 * kMaxPassSteps;

// Runs the last, incomplete tile of a range, whose masks would reach past the end of their planes.
template <class T>
void run_remainder(const Sequence<T>& sequence, uint8_t** masks, int planes, int64_t count,
                   bool writes_masks) {
  uint8_t padded[kMaxMaskPlanes][kTileSize<T> / 8];
  uint8_t* real[kMaxMaskPlanes];
  const int64_t bytes = (count + 7) / 8;
  for (int p = 0; p < planes; ++p) {
    real[p] = masks[p];
    masks[p] = padded[p];
    std::memset(padded[p], 0, sizeof(padded[p]));
    if (!writes_masks) std::memcpy(padded[p], real[p], bytes);
  }
  sequence.run(kTileSize<T>);
  for (int p = 0; p < planes && writes_masks; ++p) std::memcpy(real[p], padded[p], bytes);
}

// A quarter of a megabyte, which a thread with a small stack would not have.
template <class T>
Stage<T>* own_stages() {
  thread_local const std::unique_ptr<Stage<T>[]> stages(new Stage<T>[kMaxViews]);
  return stages.get();
}

template <class T, bool kForward>
void run_blocks(const Pass& pass, int64_t begin, int64_t end, double* const* sums) {
  Stage<T>* const stages = own_stages<T>();
  for (int i = 0; i < pass.view_count; ++i) {
    const View& view = pass.views[i];
    stages[i].start(pass, view, end - begin, view.summed ? sums[i] : nullptr);
  }
  uint8_t* masks[kMaxMaskPlanes];
  Sequence<T> sequence(pass.program, stages, masks);
  if constexpr (kForward) {
    sequence.plan_forward();
  } else {
    sequence.plan_backward();
  }
  while (begin < end) {
    int64_t count = smaller(end - begin, kLongestBlock<T>);
    for (int i = 0; i < pass.view_count; ++i) count = smaller(count, stages[i].seek(begin));
    if (count >= kTileSize<T>) count -= count % kTileSize<T>;
    for (int p = 0; p < pass.mask_planes; ++p) {
      masks[p] = pass.masks + p * pass.plane_bytes + begin / 8;
    }
    for (int i = 0; i < pass.view_count; ++i) stages[i].open(begin, count);
    if (count >= kTileSize<T>) {
      sequence.run(count);
    } else {
      run_remainder(sequence, masks, pass.mask_planes, count, /*writes_masks=*/kForward);
    }
    for (int i = 0; i < pass.view_count; ++i) stages[i].close(begin, count);
    begin += count;
  }
  for (int i = 0; i < pass.view_count; ++i) stages[i].finish();
}

template <class T>
void forward_as(const Pass& pass, int64_t begin, int64_t end) {
  run_blocks<T, true>(pass, begin, end, nullptr);
}

void forward(const Pass& pass, int64_t begin, int64_t end) {
  switch (pass.views[kSource].dtype) {
    case DType::f32:
    case DType::f16:
    case DType::bf16:
      return forward_as<float>(pass, begin, end);
    case DType::f64:
      return forward_as<double>(pass, begin, end);
    case DType::i8:
      return forward_as<int8_t>(pass, begin, end);
    case DType::i16:
      return forward_as<int16_t>(pass, begin, end);
    case DType::i32:
      return forward_as<int32_t>(pass, begin, end);
    case DType::i64:
      return forward_as<int64_t>(pass, begin, end);
    case DType::u8:
      return forward_as<uint8_t>(pass, begin, end);
  }
}

void backward(const Pass& pass, int64_t begin, int64_t end, double* const* sums) {
  const bool is_double = pass.views[kSource].dtype == DType::f64;
  (is_double ? run_blocks<double, false> : run_blocks<float, false>)(pass, begin, end, sums);
}

}  // namespace
}  // namespace postops::cpu
