// The part of CUDA's language and runtime that the kernels use, on the simulated grid.
#pragma once

#include <math.h>
#include <string.h>

#include "grid.h"

#define __global__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define blockIdx simulation::block_index
#define threadIdx simulation::thread_index
#define blockDim simulation::block_size
#define gridDim simulation::grid_size
#define __syncthreads simulation::barrier

#define POSTOPS_ON_ACCESS(address, written) \
  simulation::check_access(address, sizeof(*address), alignof(decltype(*address)), written)

#define POSTOPS_ASSERT(condition) \
  if (!(condition)) simulation::stop_thread("an assertion failed: " #condition)

#define POSTOPS_ON_TILE(elements) simulation::elements_visited += elements

template <class Arguments>
void cudaLaunchKernel(void (*kernel)(Arguments), unsigned blocks, unsigned threads,
                      void** arguments, size_t shared_bytes, void* /*stream*/) {
  simulation::run_grid(blocks, threads, shared_bytes,
                       [&] { kernel(*static_cast<Arguments*>(arguments[0])); });
}

template <class T>
T __shfl_xor_sync(unsigned /*all lanes*/, T value, int lane_mask) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = simulation::exchange(bits, lane_mask);
  memcpy(&value, &bits, sizeof(T));
  return value;
}
inline uint32_t __umulhi(uint32_t x, uint32_t y) { return uint64_t(x) * y >> 32; }
inline uint64_t __umul64hi(uint64_t x, uint64_t y) { return __uint128_t(x) * y >> 64; }
inline int __ffs(uint32_t x) { return __builtin_ffs(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
