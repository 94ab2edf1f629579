#include "kernels/cuda/kernels.cuh"

namespace postops::cuda {
POSTOPS_INSTANTIATE_FLOATING(float)
}  // namespace postops::cuda
