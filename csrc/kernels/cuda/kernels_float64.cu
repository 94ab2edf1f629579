#include "kernels/cuda/kernels.cuh"

namespace postops::cuda {
POSTOPS_INSTANTIATE_FLOATING(double)
}  // namespace postops::cuda
