// What all products need to divide their work among threads.
#pragma once

#include <ATen/ceil_div.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/parallel.h"

namespace postops::cpu {

inline int64_t threads_for(double multiplications) {
  const double most = at::in_parallel_region() ? 1 : at::get_num_threads();
  return std::clamp(multiplications / kMultiplicationsPerThread, 1.0, most);
}

// One of `count` nearly equal parts of `total`, which begin at multiples of `unit`.
inline Range part_of(int64_t total, int64_t index, int64_t count, int64_t unit = 1) {
  const int64_t units = at::ceil_div(total, unit);
  const auto start = [&](int64_t i) { return std::min(units * i / count * unit, total); };
  return {start(index), start(index + 1)};
}

template <class Function>
void in_parallel(int64_t count, int64_t threads, const Function& function) {
  parallel_for(count, at::ceil_div(count, threads), [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) function(i);
  });
}

// For tasks of unequal lengths. Each thread takes the next one that is left.
template <class Function>
void take_turns(int64_t count, int64_t threads, const Function& function) {
  std::atomic<int64_t> next = 0;
  threads = std::clamp<int64_t>(count, 1, threads);
  in_parallel(threads, threads, [&](int64_t) {
    for (int64_t task; (task = next++) < count;) function(task);
  });
}

// A chain leaves out the tiles that two threads write. `first_element(i)` is where part i begins.
template <class Function>
void run_seams(const Pass& chain, int64_t parts, Function first_element) {
  int64_t done = 0;
  for (int64_t i = 0; i < parts; ++i) {
    const int64_t begin = at::round_up(first_element(i), kLongestTile);
    const int64_t end = first_element(i + 1) / kLongestTile * kLongestTile;
    if (end <= begin) continue;
    if (done < begin) best_kernel().forward(chain, done, begin);
    done = end;
  }
  if (done < chain.numel) best_kernel().forward(chain, done, chain.numel);
}

// For a product that a chain cannot follow.
inline void run_afterwards(const Pass& chain) {
  const int64_t threads = threads_for(double(chain.numel) * kMultiplicationsPerElement);
  in_parallel(threads, threads, [&](int64_t i) {
    const auto [begin, end] = part_of(chain.numel, i, threads, kRangeAlignment);
    if (begin < end) best_kernel().forward(chain, begin, end);
  });
}

// A long sum is taken in parts, whose number depends on the shapes alone.
class PartialTotals {
 public:
  PartialTotals(float* result, int64_t size, int64_t most_parts) : result_(result), size_(size) {
    while (2 * parts_ <= std::min(most_parts, kMostPartialProducts)) parts_ *= 2;
    memory_ = c10::GetCPUAllocator()->allocate((parts_ - 1) * size * sizeof(float));
  }

  int64_t parts() const { return parts_; }
  float* of(int64_t part) const {
    return part == 0 ? result_ : static_cast<float*>(memory_.get()) + (part - 1) * size_;
  }

  void add_up() const {
    const int64_t grain = kBytesPerThread / sizeof(float) / parts_;
    parallel_for(parts_ > 1 ? size_ : 0, grain, [&](int64_t begin, int64_t end) {
      for (int64_t apart = 1; apart < parts_; apart *= 2) {
        for (int64_t part = 0; part < parts_; part += 2 * apart) {
          float *total = of(part), *other = of(part + apart);
          for (int64_t i = begin; i < end; ++i) total[i] += other[i];
        }
      }
    });
  }

 private:
  float* result_;
  int64_t size_, parts_ = 1;
  c10::DataPtr memory_;
};

}  // namespace postops::cpu
