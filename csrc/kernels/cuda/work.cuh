// What the .cu files of work.h share.
#pragma once

#include "kernels/cuda/arrays.cuh"
#include "kernels/cuda/team.cuh"
#include "kernels/cuda/work.h"

namespace postops::cuda {

// Sums are cut for this many multiprocessors on any GPU, so that their bits are the same on all.
constexpr int kMultiprocessors = 132;

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

struct Blocks {
  int64_t count;
  int threads;
  size_t shared_bytes = kTeamBytes;
};

inline Blocks blocks_of(const Teams& teams, int64_t count) {
  return {divide_up(count, teams.count), teams.threads()};
}

template <class Arguments>
void launch(void (*kernel)(Arguments), Arguments arguments, const Blocks& blocks,
            const Queue& queue) {
  void* pointers[] = {&arguments};
  cudaLaunchKernel(kernel, unsigned(blocks.count), unsigned(blocks.threads), pointers,
                   blocks.shared_bytes, queue.stream);
}

// A kernel's argument: a work, and the teams that share it.
template <class Work>
struct Shared {
  Work work;
  Teams teams;
};

}  // namespace postops::cuda
