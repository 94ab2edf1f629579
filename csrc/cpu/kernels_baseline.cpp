#include "cpu/block_loop.h"

namespace postops::cpu {
const Kernel kBaselineKernel{"baseline", forward, backward};
}
