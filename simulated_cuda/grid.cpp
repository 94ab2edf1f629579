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

Index block_index, thread_index;
std::vector<Region> regions;
size_t elements_visited, launches;
bool needs_fibers = true;

namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned char kPoison = 0xff;  // NaN in every floating type

struct Lane {
  ucontext_t context;
  bool finished;
  uint32_t offered, received;
  unsigned partner;
  char stack[256 * 1024];
};

Lane lanes[kWarpSize];
ucontext_t scheduler;
const std::function<void()>* body;
std::string fault;

Lane& this_lane() { return lanes[thread_index.x % kWarpSize]; }

void run_lane() {
  (*body)();
  this_lane().finished = true;
}

void stop_thread(std::string reason) {
  if (!needs_fibers) throw std::runtime_error("simulated grid: " + reason);
  fault = std::move(reason);
  setcontext(&scheduler);
}

void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(std::string("simulated grid: ") + what);
}

void run_warp(unsigned first_thread) {
  if (!needs_fibers) {
    for (thread_index.x = first_thread; thread_index.x < first_thread + kWarpSize; ++thread_index.x)
      (*body)();
    return;
  }
  for (Lane& lane : lanes) {
    getcontext(&lane.context);
    lane.context.uc_stack = {lane.stack, 0, sizeof(lane.stack)};
    lane.context.uc_link = &scheduler;
    lane.finished = false;
    makecontext(&lane.context, run_lane, 0);
  }
  while (true) {
    unsigned finished = 0;
    for (unsigned i = 0; i < kWarpSize; ++i) {
      thread_index.x = first_thread + i;
      swapcontext(&scheduler, &lanes[i].context);
      require(fault.empty(), fault.c_str());
      finished += lanes[i].finished;
    }
    if (finished == kWarpSize) return;
    require(finished == 0, "a shuffle waits for a thread that has exited");
    for (Lane& lane : lanes) lane.received = lanes[lane.partner].offered;
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& thread) {
  require(blocks > 0 && threads % kWarpSize == 0 && shared_bytes <= kSharedBytes,
          "invalid launch configuration");
  ++launches;
  body = &thread;
  fault.clear();
  auto* shared = reinterpret_cast<unsigned char*>(postops::cuda::shared_memory);
  static const std::vector<unsigned char> poison(kSharedBytes, kPoison);
  // Backwards, since nothing may depend on the order of blocks.
  for (block_index.x = blocks; block_index.x-- > 0;) {
    std::memcpy(shared, poison.data(), kSharedBytes);
    for (unsigned first = 0; first < threads; first += kWarpSize) run_warp(first);
    require(std::memcmp(shared + shared_bytes, poison.data(), kSharedBytes - shared_bytes) == 0,
            "a write past the block's shared memory");
  }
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

uint32_t exchange(uint32_t value, unsigned lane_mask) {
  require(needs_fibers, "a shuffle in a launch that should have none");
  Lane& lane = this_lane();
  lane.offered = value;
  lane.partner = (thread_index.x ^ lane_mask) % kWarpSize;
  swapcontext(&lane.context, &scheduler);
  return lane.received;
}

}  // namespace simulation
