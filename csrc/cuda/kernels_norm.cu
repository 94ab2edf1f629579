#include "cuda/norm_kernels.cuh"

namespace postops::cuda {

void launch(const NormStart& start, CUstream_st* stream) {
  const NormCells& cells = start.cells;
  launch_cells(cells.computed == DType::f64 ? start_norm_kernel<double> : start_norm_kernel<float>,
               start, cells.count > cells.parameters ? cells.count : cells.parameters, stream);
}

void launch(const GroupNormEnd& end, CUstream_st* stream) {
  const bool is_double = end.cells.computed == DType::f64;
  launch_cells(is_double ? end_group_norm_kernel<double> : end_group_norm_kernel<float>, end,
               end.cells.count, stream);
}

}  // namespace postops::cuda
