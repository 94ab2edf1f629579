#include "kernels/cuda/kernels.cuh"

namespace postops::cuda {
POSTOPS_INSTANTIATE(int8_t, kForward)
POSTOPS_INSTANTIATE(int16_t, kForward)
POSTOPS_INSTANTIATE(int32_t, kForward)
POSTOPS_INSTANTIATE(int64_t, kForward)
POSTOPS_INSTANTIATE(uint8_t, kForward)
}  // namespace postops::cuda
