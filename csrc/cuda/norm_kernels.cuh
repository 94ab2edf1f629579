// The kernels of engine/norm_cells.h. No thread reads what another writes.
#pragma once

#include "cuda/memory.cuh"

namespace postops::cuda {

template <class T>
POSTOPS_INLINE T read_parameter(DType dtype, const void* data, int64_t index) {
  if (dtype == DType::f16) return widen(read(static_cast<const Float16*>(data) + index));
  if (dtype == DType::bf16) return widen(read(static_cast<const BFloat16*>(data) + index));
  return read(static_cast<const T*>(data) + index);
}

template <class T>
POSTOPS_INLINE void write_parameter(DType dtype, void* data, int64_t index, T value) {
  if (dtype == DType::f16) {
    write(static_cast<Float16*>(data) + index, narrow<Float16>(float(value)));
  } else if (dtype == DType::bf16) {
    write(static_cast<BFloat16*>(data) + index, narrow<BFloat16>(float(value)));
  } else {
    write(static_cast<T*>(data) + index, value);
  }
}

POSTOPS_INLINE int64_t thread_number() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }

template <class T>
__global__ void __launch_bounds__(kThreads) start_norm_kernel(const NormStart start) {
  const NormCells& cells = start.cells;
  const DType dtype = cells.parameter_dtype;
  const int64_t i = thread_number();
  const auto copy = [&](const void* from, void* to) {
    if (to && i < cells.parameters)
      write_parameter(dtype, to, i, read_parameter<T>(dtype, from, i));
  };
  copy(start.weight, start.weight_copy);
  copy(start.bias, start.bias_copy);
  if (i >= cells.count) return;

  T* column = static_cast<T*>(cells.table) + i;
  const int64_t statistic = i / cells.per_statistic;
  const T spread = read(static_cast<const T*>(start.spread) + statistic);
  const T variance = start.mean ? spread : spread * spread / T(cells.terms);
  const T inverse_deviation = 1 / sqrt(Lane<T>(variance + T(start.eps))).native;
  write(column + kInverseDeviation * cells.count, inverse_deviation);
  if (!start.mean) return;
  const T mean = read(static_cast<const T*>(start.mean) + statistic);
  write(column + kCellMean * cells.count, mean);
  if (cells.rows <= kCellScale) return;
  const T weight = start.weight ? read_parameter<T>(dtype, start.weight, i % cells.parameters) : 1;
  write(column + kCellScale * cells.count, weight * inverse_deviation);
  if (!start.running_mean) return;
  const auto move = [&](void* running, T now) {
    const T share = T(start.momentum), old = read_parameter<T>(dtype, running, i);
    write_parameter(dtype, running, i, (1 - share) * old + share * now);
  };
  move(start.running_mean, mean);
  move(start.running_variance, variance * T(cells.terms / (cells.terms - 1)));
}

template <class T>
__global__ void __launch_bounds__(kThreads) end_group_norm_kernel(const GroupNormEnd end) {
  const NormCells& cells = end.cells;
  const int64_t i = thread_number(), count = cells.count;
  if (i >= count) return;
  const auto of_table = [&](CellRow row, int64_t cell) {
    return read(static_cast<const T*>(cells.table) + row * count + cell);
  };
  const T* centred_sums = static_cast<const T*>(end.sums);
  const T* plain_sums = centred_sums + count;

  T centred = 0, plain = 0;
  const int64_t first = i - i % cells.per_statistic;
  for (int64_t cell = first; cell < first + cells.per_statistic; ++cell) {
    const T scale = of_table(kCellScale, cell);
    centred += scale * read(centred_sums + cell), plain += scale * read(plain_sums + cell);
  }
  const T inverse_deviation = of_table(kInverseDeviation, i), share = T(-1 / cells.terms);
  write(static_cast<T*>(end.slopes) + i, centred * inverse_deviation * inverse_deviation * share);
  write(static_cast<T*>(end.slopes) + count + i, plain * share);
  if (i >= cells.parameters) return;

  centred = plain = 0;
  for (int64_t cell = i; cell < count; cell += cells.parameters) {
    centred += of_table(kInverseDeviation, cell) * read(centred_sums + cell);
    plain += read(plain_sums + cell);
  }
  if (end.weight_grad) write_parameter(cells.parameter_dtype, end.weight_grad, i, centred);
  if (end.bias_grad) write_parameter(cells.parameter_dtype, end.bias_grad, i, plain);
}

// The caller checks for an error.
template <class Work>
void launch_cells(void (*kernel)(Work), const Work& work, int64_t threads, CUstream_st* stream) {
  void* pointers[] = {const_cast<Work*>(&work)};
  cudaLaunchKernel(kernel, unsigned((threads + kThreads - 1) / kThreads), kThreads, pointers, 0,
                   stream);
}

}  // namespace postops::cuda
