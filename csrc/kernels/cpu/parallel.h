// `at::parallel_for`, on PyTorch's own threads whatever compiles this.
//
// That function is inline OpenMP. Clang would send it to a second OpenMP runtime, which knows
// nothing of PyTorch's thread count.
#pragma once

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

namespace postops::cpu {

// Calls function(first, last) on ranges that cover `count`.
template <class Function>
void parallel_for(int64_t count, int64_t grain, const Function& function) {
  if (count <= 0) return;
  if (count <= grain) return function(0, count);
  struct Job {
    const Function& function;
    std::atomic<bool> has_failed;
    std::exception_ptr error;  // The C interface would keep only a code.
  } job{function, false, nullptr};
  const auto run = [](int64_t first, int64_t last, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
      job.function(first, last);
    } catch (...) {
      if (!job.has_failed.exchange(true)) job.error = std::current_exception();
    }
  };
  TORCH_CHECK(torch_parallel_for(0, count, grain, run, &job) == AOTI_TORCH_SUCCESS,
              "torch_postops: PyTorch could not start its threads");
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace postops::cpu
