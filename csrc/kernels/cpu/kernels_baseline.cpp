#include "kernels/cpu/kernel_table.h"

namespace postops::cpu {
const Kernel kBaselineKernel = kernel_named("baseline");
}
