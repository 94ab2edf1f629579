// Runs a chain just behind the product that writes its input, while that is still in the cache.
#pragma once

#include <optional>

#include "kernels/cpu/chain/runner.h"
#include "kernels/cpu/product/product_pass.h"

namespace postops::cpu {
namespace {

class Follower {
 public:
  // The product writes `elements` in order. There may be no chain.
  Follower(const Pass* chain, Range elements)
      : next_((elements.begin + kLongestTile - 1) / kLongestTile * kLongestTile) {
    if (chain) runner_.emplace(*chain, elements.size());
  }
  ~Follower() {
    if (runner_) runner_->finish();
  }

  // All before this element have been written.
  void catch_up(int64_t element) {
    const int64_t stop = element - element % kLongestTile;
    if (!runner_ || stop <= next_) return;
    runner_->run(next_, stop);
    next_ = stop;
  }

 private:
  std::optional<Runner<float, true>> runner_;
  int64_t next_;
};

}  // namespace
}  // namespace postops::cpu
