// As kernels.cpp, for the kernels of csrc/kernels/cuda/work.h.
#include "kernels/cuda/cell_gradients.cu"
#include "kernels/cuda/cell_results.cu"
#include "kernels/cuda/cell_statistics.cu"
#include "kernels/cuda/rotation.cu"
#include "kernels/cuda/row_norms.cu"
#include "kernels/cuda/softmax.cu"
