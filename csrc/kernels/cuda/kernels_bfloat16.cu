#include "kernels/cuda/kernels.cuh"

namespace postops::cuda {
POSTOPS_INSTANTIATE_FLOATING(BFloat16)
}  // namespace postops::cuda
