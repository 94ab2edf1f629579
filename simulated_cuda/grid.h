// A CUDA grid on one host thread. Each CUDA thread is a fiber, so warps can exchange values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace simulation {

struct Index {
  unsigned x;
};
extern Index block_index, thread_index, block_size, grid_size;

// Memory that kernels may touch.
struct Region {
  const char* begin;
  size_t bytes;
  bool writable;
  size_t bytes_written = 0;
};
extern std::vector<Region> regions;

// The size of all tiles that threads have worked on, idle packs included.
extern size_t elements_visited;

extern size_t launches;

// Without them a thread runs to its end at once, which is many times faster, and cannot wait for
// another.
extern bool needs_fibers;

// Throws, after stopping the grid, at a thread's first fault.
void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& thread);

void stop_thread(std::string reason);

void check_access(const void* address, size_t bytes, size_t alignment, bool written);

// A barrier for the whole warp, which returns the value of another lane.
uint64_t exchange(uint64_t value, unsigned lane_mask);

// A barrier for the whole block.
void barrier();

}  // namespace simulation
