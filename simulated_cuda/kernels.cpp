// The product's own kernels, compiled for the host against the headers in toolkit/.
#include "kernels/cuda/kernels_bfloat16.cu"
#include "kernels/cuda/kernels_float16.cu"
#include "kernels/cuda/kernels_float32.cu"
#include "kernels/cuda/kernels_float64.cu"
#include "kernels/cuda/kernels_integer.cu"
