#include "cpu/kernel_table.h"

namespace postops::cpu {
const Kernel kBaselineKernel{"baseline", forward, backward, kNormKernels, draw};
}
