#pragma once

#include <memory>

#include "kernels/cpu/thresholds.h"

namespace postops::cpu {
namespace {

// The thread's working memory for one product at a time. Only the pages that are needed are
// touched.
float* own_scratch() {
  struct Memory {
    alignas(64) float floats[kScratchFloats];
  };
  thread_local const std::unique_ptr<Memory> memory(new Memory);
  return memory->floats;
}

}  // namespace
}  // namespace postops::cpu
