#include "grid.h"

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

constexpr size_t kSharedBytes = 48 * 1024;

// What the kernels declare as extern __shared__.
namespace postops::cuda {
double shared_memory[kSharedBytes / sizeof(double)];
}

namespace simulation {

Index block_index, thread_index, block_size, grid_size;
std::vector<Region> regions;
size_t elements_visited, launches;
bool needs_fibers = true;

namespace {

constexpr unsigned kWarpSize = 32, kMostThreads = 512;
constexpr unsigned char kPoison = 0xff;  // NaN in every floating type

enum class Stop { at_shuffle, at_barrier, at_end };

struct Thread {
  ucontext_t context;
  Stop stop;
  uint64_t offered, received;
  unsigned partner;
  char stack[256 * 1024];
};

Thread threads[kMostThreads];
ucontext_t scheduler;
const std::function<void()>* body;
std::string fault;

void run_thread() {
  (*body)();
  threads[thread_index.x].stop = Stop::at_end;
}

void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(std::string("simulated grid: ") + what);
}

Thread& wait(Stop stop) {
  require(needs_fibers, "a shuffle or a barrier in a launch that should have none");
  Thread& thread = threads[thread_index.x];
  thread.stop = stop;
  swapcontext(&thread.context, &scheduler);
  return thread;
}

// Runs one warp as far as it can go without the others.
Stop run_warp(unsigned first, bool is_reversed) {
  Thread* lanes = threads + first;
  while (true) {
    for (unsigned i = 0; i < kWarpSize; ++i) {
      thread_index.x = first + (is_reversed ? kWarpSize - 1 - i : i);
      swapcontext(&scheduler, &threads[thread_index.x].context);
      require(fault.empty(), fault.c_str());
    }
    const auto is_alike = [&](const Thread& lane) { return lane.stop == lanes->stop; };
    require(std::all_of(lanes, lanes + kWarpSize, is_alike),
            "a shuffle or a barrier waits for a thread that does not come");
    if (lanes->stop != Stop::at_shuffle) return lanes->stop;
    for (unsigned i = 0; i < kWarpSize; ++i) lanes[i].received = lanes[lanes[i].partner].offered;
  }
}

// Between barriers, one warp runs ahead of all the others. With both orders, that shows a missing
// barrier, whether it belongs before a read or after one.
void run_block(bool is_reversed) {
  if (!needs_fibers) {
    for (thread_index.x = 0; thread_index.x < block_size.x; ++thread_index.x) (*body)();
    return;
  }
  for (Thread* thread = threads; thread != threads + block_size.x; ++thread) {
    getcontext(&thread->context);
    thread->context.uc_stack = {thread->stack, 0, sizeof(thread->stack)};
    thread->context.uc_link = &scheduler;
    makecontext(&thread->context, run_thread, 0);
  }
  const unsigned warps = block_size.x / kWarpSize;
  for (unsigned ended = 0; ended == 0;) {
    for (unsigned i = 0; i < warps; ++i) {
      ended += run_warp((is_reversed ? warps - 1 - i : i) * kWarpSize, is_reversed) == Stop::at_end;
    }
    require(ended == 0 || ended == warps, "a barrier waits for a warp that has exited");
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& thread) {
  require(blocks > 0 && threads > 0 && threads <= kMostThreads && threads % kWarpSize == 0 &&
              shared_bytes <= kSharedBytes,
          "invalid launch configuration");
  ++launches;
  body = &thread, grid_size.x = blocks, block_size.x = threads;
  fault.clear();
  auto* shared = reinterpret_cast<unsigned char*>(postops::cuda::shared_memory);
  static const std::vector<unsigned char> poison(kSharedBytes, kPoison);
  // Backwards, since nothing may depend on the order of blocks.
  for (block_index.x = blocks; block_index.x-- > 0;) {
    std::memcpy(shared, poison.data(), kSharedBytes);
    run_block(/*is_reversed=*/(block_index.x + blocks + threads / kWarpSize) % 2);
    require(std::memcmp(shared + shared_bytes, poison.data(), kSharedBytes - shared_bytes) == 0,
            "a write past the block's shared memory");
  }
}

void stop_thread(std::string reason) {
  if (!needs_fibers) throw std::runtime_error("simulated grid: " + reason);
  fault = std::move(reason);
  setcontext(&scheduler);
}

void check_access(const void* address, size_t bytes, size_t alignment, bool written) {
  const char* begin = static_cast<const char*>(address);
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0) {
    stop_thread("a misaligned access of " + std::to_string(bytes) + " bytes");
  }
  for (Region* region = regions.data(); region != regions.data() + regions.size(); ++region) {
    if (begin < region->begin || begin + bytes > region->begin + region->bytes) continue;
    if (written && !region->writable) continue;
    region->bytes_written += written * bytes;
    return;
  }
  stop_thread(written ? "a write out of bounds" : "a read out of bounds");
}

uint64_t exchange(uint64_t value, unsigned lane_mask) {
  Thread& thread = threads[thread_index.x];
  thread.offered = value;
  thread.partner = (thread_index.x ^ lane_mask) % kWarpSize;
  return wait(Stop::at_shuffle).received;
}

void barrier() { wait(Stop::at_barrier); }

}  // namespace simulation
