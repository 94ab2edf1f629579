#include "cpu/kernels.h"

namespace postops::cpu {
const Kernel kBaselineKernel{"baseline", forward, backward};
}
