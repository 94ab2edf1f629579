// Attention's forward pass. It rescales its sums whenever a block of keys has a larger score.
#pragma once

#include "kernels/cpu/attention/scores.h"

namespace postops::cpu {
namespace {
namespace attention {

class Forward {
 public:
  explicit Forward(const Attention& attention) : a_(attention) {}

  void run(int64_t batch, int64_t head, Range queries) {
    scores_.start(batch, head, queries);
    for (int64_t i = 0; i < kQueries; ++i) largest_[i] = -INFINITY, totals_[i] = 0;
    std::memset(sums_, 0, rounded_up(a_.value_width, kSliverRows) * kQueries * sizeof(float));
    for (int64_t first = 0; first < scores_.end_of_keys(); first += kKeys) {
      const Range keys = block_at(first, kKeys, scores_.end_of_keys());
      if (!scores_.compute(keys) || !turn_into_weights(keys.size())) continue;
      convert_rows<true>(a_.value, batch, head / a_.group_size(), keys, a_.value_width, rows_);
      multiply_block({rows_, 1, pitch_for(a_.value_width), 0}, a_.value_width, keys.size(),
                     scores_.values, kQueries, scores_.lanes(), sums_, /*adds=*/true);
    }
    finish(batch, head, queries);
  }

 private:
  // Returns false if all the weights are 0.
  [[gnu::noinline, gnu::flatten]] bool turn_into_weights(int64_t keys) {
    float* const scores = scores_.values;
    Floats of_block[kQueries / kStep];
    bool is_negligible = true;
    for (int64_t lane = 0; lane < scores_.lanes(); lane += kStep) {
      of_block[lane / kStep] = largest_of(scores + lane, keys);
      is_negligible &= all_lanes(of_block[lane / kStep] - load(largest_ + lane) < kNegligible);
    }
    if (is_negligible) return false;
    for (int64_t lane = 0; lane < scores_.lanes(); lane += kStep) {
      const Floats earlier = load(largest_ + lane),
                   largest = maximum(of_block[lane / kStep], earlier);
      const Floats offset = offset_for(largest), shrinking = weight_for(earlier - offset);
      Floats total = 0;
      scores_.for_each_key(lane, [&](int64_t i, auto dropped) {
        const Floats weight = weight_for(load(scores + i) - offset);
        total = total + weight;
        store(scores + i, dropped(weight));
      });
      store(largest_ + lane, largest),
          store(totals_ + lane, fma(load(totals_ + lane), shrinking, total));
      for (int64_t i = lane; i < a_.value_width * kQueries; i += kQueries)
        store(sums_ + i, load(sums_ + i) * shrinking);
    }
    return true;
  }

  void finish(int64_t batch, int64_t head, Range queries) {
    for (int64_t lane = 0; lane < scores_.lanes(); lane += kStep) {
      const Floats total = load(totals_ + lane), share = select(total <= 0, Floats(0), 1 / total);
      store(totals_ + lane, share);
      for (int64_t i = lane; i < a_.value_width * kQueries; i += kQueries)
        store(sums_ + i, load(sums_ + i) * share);
    }
    turn</*kToBuffer=*/true>(rows_, pitch_for(a_.value_width), sums_, kQueries, a_.value_width,
                             queries.size());
    convert_rows<false>(a_.output, batch, head, queries, a_.value_width, rows_);
    float* statistics =
        a_.statistics + 2 * ((batch * a_.heads + head) * a_.queries + queries.begin);
    for (int64_t i = 0; i < queries.size(); ++i)
      statistics[2 * i] = largest_[i], statistics[2 * i + 1] = totals_[i];
  }

  const Attention& a_;
  Buffers buffers_;
  Scores scores_{a_, buffers_, /*wants_slopes=*/false};
  float* const rows_ =
      buffers_.take(kKeys, pitch_for(a_.value_width));  // of the values, or of the output
  float* const sums_ = buffers_.take(a_.value_width, kQueries);
  float largest_[kQueries], totals_[kQueries];
};

void forward(const Attention& attention, const ScoreRange& range) {
  Forward pass(attention);
  for (int64_t head = range.heads.begin; head < range.heads.end; ++head) {
    for (int64_t first = range.queries.begin; first < range.queries.end; first += kQueries) {
      pass.run(range.batch, head, block_at(first, kQueries, range.queries.end));
    }
  }
}

}  // namespace attention
}  // namespace
}  // namespace postops::cpu
