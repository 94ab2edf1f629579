// Attention, as the CPU kernels see it.
#pragma once

#include "kernels/cpu/product/product_pass.h"

namespace postops::cpu {

// A tensor of the shape [batch, head, row, column], whose columns are contiguous. The other strides
// are 0 where it broadcasts. Without `data`, it is absent.
struct Heads {
  void* data = nullptr;
  DType dtype = DType::f32;  // A boolean mask's is u8.
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0;

  constexpr int64_t index_of(int64_t batch, int64_t head, int64_t row) const {
    return batch * batch_stride + head * head_stride + row * row_stride;
  }
};

// A step of the chain on the scores. `operands` has a number for each head, or is null.
struct ScoreStep {
  Code code;
  float first, second;
  const float* operands;
};

struct Attention {
  int64_t batch, heads, key_heads, queries, keys, key_width, value_width;
  Heads query, key, value, mask, output;
  float scale;
  bool is_causal;
  // For each query, its largest score and then the reciprocal of its sum of exponentials. They stay
  // apart, since their log-sum-exp in float32 would lose the digits of large scores.
  float* statistics;
  // One bit for each weight in reading order, or null without dropout.
  const uint8_t* kept = nullptr;
  float kept_scale = 1;
  int step_count = 0;
  ScoreStep steps[kMaxPassSteps] = {};

  constexpr int64_t group_size() const { return heads / key_heads; }
};

// Any but the output's may be absent. The mask's is float32, starts as zeros, and has a row for
// each query.
struct AttentionGrads {
  Heads output, query, key, value, mask;
};

// A part of one sequence's scores.
struct ScoreRange {
  int64_t batch;
  Range heads, queries, keys;  // They start at multiples of a block's queries and keys.
};

// Each function runs on the calling thread.
struct AttentionKernels {
  // It takes all the keys.
  void (*forward)(const Attention& attention, const ScoreRange& range);
  // For the query's gradient it takes all the keys. For the key's or the value's it takes all the
  // queries, of all the heads that share one head of keys.
  void (*backward)(const Attention& attention, const AttentionGrads& grads,
                   const ScoreRange& range);
};

}  // namespace postops::cpu
