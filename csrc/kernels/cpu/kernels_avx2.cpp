#include "kernels/cpu/kernel_table.h"

namespace postops::cpu {
const Kernel kAvx2Kernel = kernel_named("AVX2");
}
