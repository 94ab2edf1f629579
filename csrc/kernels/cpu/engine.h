// What the CPU engine offers beyond kernels/common/engine.h: to run a chain inside another
// operation.
#pragma once

#include <c10/util/FunctionRef.h>

#include "kernels/common/engine.h"

namespace postops::cpu {

// Calls `run` with the pass as the kernels should get it.
void host_forward(const Pass& pass, c10::function_ref<void(const Pass&)> run);

// Backward goes chunk by chunk, each with its own accumulators.
struct BackwardHost {
  // Returns the length of a chunk. It depends on `least` and the shapes alone.
  c10::function_ref<int64_t(int64_t least)> plan_chunks;
  c10::function_ref<void(const Pass&, int64_t begin, int64_t end, double* const* sums)> run_chunk;
};

void host_backward(const Pass& pass, c10::ArrayRef<at::TensorBase> sums, const BackwardHost& host);

// Fills a dense boolean tensor, in the order of its memory, with true at a rate of 1 - p.
void draw_keep_mask(const at::TensorBase& mask, uint64_t seed, double p);

// Writes 8 booleans for each byte of mask bits.
void unpack_bits(const uint8_t* bytes, int64_t length, bool* booleans);

}  // namespace postops::cpu
