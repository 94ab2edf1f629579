// As kernels.cpp, for the kernels of csrc/cuda/work.h.
#include "cuda/cell_gradients.cu"
#include "cuda/cell_results.cu"
#include "cuda/cell_statistics.cu"
#include "cuda/rotation.cu"
#include "cuda/row_norms.cu"
#include "cuda/softmax.cu"
