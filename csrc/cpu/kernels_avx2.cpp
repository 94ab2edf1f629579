#include "cpu/kernel_table.h"

namespace postops::cpu {
const Kernel kAvx2Kernel{"AVX2", forward, backward, kNormKernels, draw};
}
