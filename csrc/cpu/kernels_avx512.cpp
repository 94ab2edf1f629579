#include "cpu/block_loop.h"

namespace postops::cpu {
const Kernel kAvx512Kernel{"AVX-512", forward, backward};
}
