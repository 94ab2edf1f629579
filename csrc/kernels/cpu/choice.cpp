// The build says how many of the wider instruction sets it has compiled.
#include <ATen/Version.h>

#include "kernels/cpu/instruction_sets.h"

namespace postops::cpu {

const Kernel& best_kernel() {
  static const Kernel& kernel = []() -> const Kernel& {
    [[maybe_unused]] const std::string capability = at::get_cpu_capability();
#if POSTOPS_WIDER_SETS >= 2
    if (capability == "AVX512") return kAvx512Kernel;
#endif
#if POSTOPS_WIDER_SETS >= 1
    if (capability.rfind("AVX", 0) == 0) return kAvx2Kernel;
#endif
    return kBaselineKernel;
  }();
  return kernel;
}

}  // namespace postops::cpu
