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
  for (int i = 0; i < block.tiles; ++i) {
    Tile<T> tile(block, i);
    run_forward(program, tile);
  }
}

template <class T, bool kValues>
[[gnu::flatten]] void backward_block(const Program& program, const Block& block) {
  for (int i = 0; i < block.tiles; ++i) {
    Tile<T> tile(block, i);
    run_backward<kValues>(program, tile);
  }
}

template <class T>
void run_blocks(BlockFunction function, const Pass& pass, int64_t begin, int64_t end,
                double* const* sums = nullptr) {
  const auto longest_from = [&](int64_t at) {
    return end - at < kBlockSize<T> ? end - at : kBlockSize<T>;
  };
  Stage<T> stages[kMaxViews];
  for (int i = 0; i < pass.view_count; ++i) {
    const View& view = pass.views[i];
    stages[i].start(view, pass.numel, longest_from(begin), view.summed ? sums[i] : nullptr);
  }
  Block block;
  block.plane_bytes = pass.plane_bytes;
  while (begin < end) {
    int64_t count = longest_from(begin);
    const bool whole = count >= kTileSize<T>;
    if (whole) count -= count % kTileSize<T>;
    block.tiles = whole ? count / kTileSize<T> : 1;
    block.mask_bytes_per_tile = whole ? kTileSize<T> / 8 : (count + 7) / 8;
    block.masks = pass.masks ? pass.masks + begin / 8 : nullptr;
    for (int i = 0; i < pass.view_count; ++i) block.streams[i] = stages[i].open(begin, count);
    function(pass.program, block);
    for (int i = 0; i < pass.view_count; ++i) stages[i].close(begin, count);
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
