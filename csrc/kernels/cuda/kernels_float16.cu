#include "kernels/cuda/kernels.cuh"

namespace postops::cuda {
POSTOPS_INSTANTIATE_FLOATING(Float16)
}  // namespace postops::cuda
