// The loop over blocks and tiles. Each kernels_*.cpp compiles it for one instruction set.
#pragma once

#include "cpu/kernel.h"
#include "cpu/stage.h"
#include "engine/interpreter.h"

namespace postops::cpu {
namespace {

using BlockFunction = void (*)(const Program&, const Block&);

// Flattening is what keeps a tile in registers.
template <class T>
[[gnu::flatten]] void forward_block(const Program& program, const Block& block) {
  alignas(64) T spare[kTileSize<T>];
  for (int64_t start = 0; start < block.size; start += kTileSize<T>) {
    Tile<T, kForwardVectors<T>> tile(block, start, spare);
    run_forward(program, tile);
  }
}

template <class T, bool kValues>
[[gnu::flatten]] void backward_block(const Program& program, const Block& block) {
  alignas(64) T spare[kTileSize<T>];
  for (int64_t start = 0; start < block.size; start += kBackwardVectors * kLanes<T>) {
    Tile<T, kBackwardVectors> tile(block, start, spare);
    run_backward<kValues>(program, tile);
  }
}

// Runs the last, incomplete tile of a range, whose masks would reach past the end of their planes.
template <class T>
void run_tail(BlockFunction function, const Pass& pass, Block block, int64_t count,
              bool writes_masks) {
  uint8_t padded[2 * kMaxPassSteps][kTileSize<T> / 8];
  uint8_t* const planes = block.masks;
  const int64_t bytes = (count + 7) / 8;
  for (int p = 0; p < pass.mask_planes && !writes_masks; ++p) {
    std::memset(padded[p], 0, sizeof(padded[p]));
    std::memcpy(padded[p], planes + p * pass.plane_bytes, bytes);
  }
  block.masks = padded[0];
  block.plane_bytes = sizeof(padded[0]);
  block.size = kTileSize<T>;
  function(pass.program, block);
  for (int p = 0; p < pass.mask_planes && writes_masks; ++p) {
    std::memcpy(planes + p * pass.plane_bytes, padded[p], bytes);
  }
}

template <class T>
void run_blocks(BlockFunction function, const Pass& pass, int64_t begin, int64_t end,
                double* const* sums = nullptr) {
  Stage<T> stages[kMaxViews];
  for (int i = 0; i < pass.view_count; ++i) {
    const View& view = pass.views[i];
    stages[i].start(pass, view, smaller(end - begin, kBlockSize<T>),
                    view.summed ? sums[i] : nullptr);
  }
  Block block;
  block.plane_bytes = pass.plane_bytes;
  while (begin < end) {
    int64_t count = end - begin;
    for (int i = 0; i < pass.view_count; ++i) count = smaller(count, stages[i].seek(begin));
    if (count >= kTileSize<T>) count -= count % kTileSize<T>;
    block.size = count;
    block.masks = pass.masks ? pass.masks + begin / 8 : nullptr;
    block.distant_count = 0;
    for (int i = 0; i < pass.view_count; ++i) {
      block.streams[i] = stages[i].open(count);
      if (stages[i].is_distant()) block.distant[block.distant_count++] = block.streams[i];
    }
    if (count >= kTileSize<T>) {
      function(pass.program, block);
    } else {
      run_tail<T>(function, pass, block, count, /*writes_masks=*/function == forward_block<T>);
    }
    for (int i = 0; i < pass.view_count; ++i) stages[i].close(count);
    begin += count;
  }
  for (int i = 0; i < pass.view_count; ++i) stages[i].finish();
}

template <class T>
void forward_as(const Pass& pass, int64_t begin, int64_t end) {
  run_blocks<T>(forward_block<T>, pass, begin, end);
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

template <class T>
void backward_as(const Pass& pass, int64_t begin, int64_t end, double* const* sums) {
  run_blocks<T>(reads_values(pass.program) ? backward_block<T, true> : backward_block<T, false>,
                pass, begin, end, sums);
}

void backward(const Pass& pass, int64_t begin, int64_t end, double* const* sums) {
  if (pass.views[kSource].dtype == DType::f64) return backward_as<double>(pass, begin, end, sums);
  backward_as<float>(pass, begin, end, sums);
}

}  // namespace
}  // namespace postops::cpu
