// Notes each operator that runs, with the sizes of its tensors, and each launch of our own kernels.
// Unlike a dispatch mode, this changes nothing that the backend decides.
#pragma once

#include <cstddef>

namespace simulation {

bool is_tracing();

void trace_launches(const char* name, size_t launches, size_t bytes);

}  // namespace simulation
