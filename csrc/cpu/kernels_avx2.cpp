#include "cpu/block_loop.h"

namespace postops::cpu {
const Kernel kAvx2Kernel{"AVX2", forward, backward};
}
