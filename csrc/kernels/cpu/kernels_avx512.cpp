#include "kernels/cpu/kernel_table.h"

namespace postops::cpu {
const Kernel kAvx512Kernel = kernel_named("AVX-512");
}
