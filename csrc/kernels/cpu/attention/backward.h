// Attention's backward pass. It computes each block of weights again, from the saved statistics.
//
// A query's gradient adds up its keys in order, and a key's adds up its queries in order. So the
// bits are the same whether one range gives both, or several give one each.
#pragma once

#include "kernels/cpu/attention/scores.h"

namespace postops::cpu {
namespace {
namespace attention {

class Backward {
 public:
  Backward(const Attention& attention, const AttentionGrads& grads, const ScoreRange& range)
      : a_(attention), grads_(grads), batch_(range.batch), keys_(range.keys) {}

  void run(int64_t head, Range queries) {
    if (a_.is_causal && queries.end <= keys_.begin) return;
    start(head, queries);
    const int64_t lanes = scores_.lanes(), end = smaller(keys_.end, scores_.end_of_keys());
    for (int64_t first = keys_.begin; first < end; first += kKeys) {
      const Range keys = block_at(first, kKeys, end);
      const int64_t count = keys.size(), row = first - keys_.begin;
      if (!scores_.compute(keys) || is_negligible(count)) continue;
      convert_rows<true>(a_.value, batch_, head / a_.group_size(), keys, a_.value_width, rows_);
      multiply_block({rows_, value_pitch_, 1, 0}, count, a_.value_width, grad_lanes_, kQueries,
                     lanes, of_scores_, /*adds=*/false);
      differentiate_softmax();
      if (grads_.mask.data) add_to_mask_grad(head, queries, keys);
      if (const float* slopes = scores_.slopes) {
        for_each_place(count, lanes, kQueries, [&](int64_t i) {
          store(of_scores_ + i, load(of_scores_ + i) * load(slopes + i));
        });
      }
      if (grads_.query.data) {
        multiply_block({scores_.key_rows, 1, key_pitch_, 0}, a_.key_width, count, of_scores_,
                       kQueries, lanes, of_queries_, /*adds=*/true);
      }
      if (of_keys_)
        add_to_keys(of_scores_, count, queries.size(), scores_.query_rows, key_pitch_,
                    of_keys_ + row * key_pitch_);
      if (of_values_)
        add_to_keys(scores_.values, count, queries.size(), grad_rows_, value_pitch_,
                    of_values_ + row * value_pitch_);
    }
    if (!grads_.query.data) return;
    for_each_place(a_.key_width, lanes, kQueries,
                   [&](int64_t i) { store(of_queries_ + i, load(of_queries_ + i) * a_.scale); });
    turn</*kToBuffer=*/true>(rows_, key_pitch_, of_queries_, kQueries, a_.key_width,
                             queries.size());
    convert_rows<false>(grads_.query, batch_, head, queries, a_.key_width, rows_);
  }

  void finish(int64_t key_head) {
    if (of_keys_) convert_rows<false>(grads_.key, batch_, key_head, keys_, a_.key_width, of_keys_);
    if (of_values_)
      convert_rows<false>(grads_.value, batch_, key_head, keys_, a_.value_width, of_values_);
  }

 private:
  float* zeros_for(const Heads& grad, int64_t pitch) {
    if (!grad.data) return nullptr;
    float* const sums = buffers_.take(keys_.size(), pitch);
    std::memset(sums, 0, rounded_up(keys_.size(), kSliverRows) * pitch * sizeof(float));
    return sums;
  }

  [[gnu::noinline]] void start(int64_t head, Range queries) {
    scores_.start(batch_, head, queries);
    convert_rows<true>(grads_.output, batch_, head, queries, a_.value_width, grad_rows_);
    convert_rows<true>(a_.output, batch_, head, queries, a_.value_width, rows_);
    lay_along_lanes(grad_lanes_, grad_rows_, queries.size(), a_.value_width);
    std::memset(of_queries_, 0, rounded_up(a_.key_width, kSliverRows) * kQueries * sizeof(float));
    // The weighted mean of a query's weights' gradients is its output times that output's gradient.
    lay_along_lanes(output_lanes_, rows_, queries.size(), a_.value_width);
    for (int64_t lane = 0; lane < scores_.lanes(); lane += kStep) {
      Floats mean = 0;
      for (int64_t i = lane; i < a_.value_width * kQueries; i += kQueries)
        mean = fma(load(output_lanes_ + i), load(grad_lanes_ + i), mean);
      store(means_ + lane, mean);
    }
    const float* statistics =
        a_.statistics + 2 * ((batch_ * a_.heads + head) * a_.queries + queries.begin);
    for (int64_t i = 0; i < kQueries; ++i) {
      const bool has_keys = i < queries.size() && statistics[2 * i] != -INFINITY;
      largest_[i] = has_keys ? statistics[2 * i] : kAboveAnyScore,
      shares_[i] = has_keys ? statistics[2 * i + 1] : 0;
    }
  }

  bool is_negligible(int64_t keys) const {
    for (int64_t lane = 0; lane < scores_.lanes(); lane += kStep) {
      if (!all_lanes(largest_of(scores_.values + lane, keys) - load(largest_ + lane) < kNegligible))
        return false;
    }
    return true;
  }

  // The scores become the weights after dropout, and the weights' gradients become the scores'.
  [[gnu::noinline, gnu::flatten]] void differentiate_softmax() const {
    float *const scores = scores_.values, *const grads = of_scores_;
    for (int64_t lane = 0; lane < scores_.lanes(); lane += kStep) {
      const Floats largest = load(largest_ + lane), share = load(shares_ + lane),
                   mean = load(means_ + lane);
      scores_.for_each_key(lane, [&](int64_t i, auto dropped) {
        const Floats weight = weight_for(load(scores + i) - largest) * share;
        store(scores + i, dropped(weight)),
            store(grads + i, weight * (dropped(load(grads + i)) - mean));
      });
    }
  }

  // The last sliver may reach keys that a later block of queries sees, so its spare rows add zeros.
  static void add_to_keys(float* block, int64_t keys, int64_t queries, const float* rows,
                          int64_t pitch, float* sums) {
    const int64_t whole = rounded_up(keys, kSliverRows);
    std::memset(block + keys * kQueries, 0, (whole - keys) * kQueries * sizeof(float));
    multiply_block({block, kQueries, 1, 0}, whole, queries, rows, pitch, pitch, sums,
                   /*adds=*/true);
  }

  [[gnu::noinline]] void add_to_mask_grad(int64_t head, Range queries, Range keys) const {
    turn</*kToBuffer=*/true>(turned_, kKeys, of_scores_, kQueries, keys.size(), queries.size());
    for (int64_t i = 0; i < queries.size(); ++i) {
      float* __restrict to = static_cast<float*>(grads_.mask.data) +
                             grads_.mask.index_of(batch_, head, queries.begin + i) + keys.begin;
      for (int64_t j = 0; j < keys.size(); ++j) to[j] += turned_[i * kKeys + j];
    }
  }

  static constexpr float kAboveAnyScore = 0x1p127;
  // None of the other buffers, of which there are 16 at most, is larger than a block of keys.
  static_assert(kMostKeySums + 16 * (kKeys + 1) * kWidestHead <= kScratchFloats);

  const Attention& a_;
  const AttentionGrads& grads_;
  int64_t batch_;
  Range keys_;
  const int64_t key_pitch_ = pitch_for(a_.key_width), value_pitch_ = pitch_for(a_.value_width);
  Buffers buffers_;
  Scores scores_{a_, buffers_, /*wants_slopes=*/true};
  float* const of_scores_ = buffers_.take(kKeys, kQueries);
  float* const rows_ =
      buffers_.take(kKeys, larger(key_pitch_, value_pitch_));  // for any tensor in turn
  float* const grad_rows_ = buffers_.take(kQueries, value_pitch_);
  float* const grad_lanes_ = buffers_.take(a_.value_width, kQueries);
  float* const of_queries_ = buffers_.take(a_.key_width, kQueries);
  float* const output_lanes_ = buffers_.take(a_.value_width, kQueries);
  float* const turned_ = buffers_.take(kQueries, kKeys);
  float* const of_keys_ = zeros_for(grads_.key, key_pitch_);
  float* const of_values_ = zeros_for(grads_.value, value_pitch_);
  float largest_[kQueries], shares_[kQueries], means_[kQueries];
};

void backward(const Attention& attention, const AttentionGrads& grads, const ScoreRange& range) {
  Backward pass(attention, grads, range);
  for (int64_t head = range.heads.begin; head < range.heads.end; ++head) {
    for (int64_t first = range.queries.begin; first < range.queries.end; first += kQueries) {
      pass.run(head, block_at(first, kQueries, range.queries.end));
    }
  }
  pass.finish(range.heads.begin / attention.group_size());
}

}  // namespace attention
}  // namespace
}  // namespace postops::cpu
