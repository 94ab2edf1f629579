#include "cpu/kernel_table.h"

namespace postops::cpu {
const Kernel kAvx512Kernel{"AVX-512", forward, backward, kNormKernels, draw};
}
