// The CUDA kernels. They only place threads: the work is in the tile and the interpreter.
#pragma once

#include "kernels/cuda/interpreter.cuh"
#include "kernels/cuda/tile.cuh"

namespace postops::cuda {

// Without sums, a block takes a stretch of consecutive elements.
template <class T, int U, class Index>
POSTOPS_INLINE Index start_of_stretch() {
  return Index(blockIdx.x) * U * kThreads * kPackSize<T>;
}

// Left to choose, which 0 means, ptxas spills in some kernels to fit one more block on a
// multiprocessor. Three blocks leave a thread 168 registers, four 128, six 80 and seven 72.
template <class T, class Index, Kernel kKernel>
constexpr int resident_blocks() {
  if (sizeof(Index) == 8) return kIsHalf<T> && kKernel == Kernel::kBackwardFromMasks ? 3 : 4;
  if (kKernel == Kernel::kForward) return 0;
  if (kKernel == Kernel::kBackwardFromValues) return sizeof(T) == 8 ? 0 : 6;
  return sizeof(T) == 8 ? 6 : sizeof(T) == 4 ? 7 : 0;
}

template <class T, class Index, Kernel kKernel>
constexpr int kResidentBlocks = resident_blocks<T, Index, kKernel>();

template <class T, class Index>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, Index, Kernel::kForward>)
    forward_kernel(const __grid_constant__ Arguments<Index> arguments) {
  constexpr int U = kPacks<T, Kernel::kForward>;
  Tile<T, U, Index> tile(arguments, start_of_stretch<T, U, Index>(), kThreads * kPackSize<T>,
                         {0, arguments.numel}, nullptr);
  tile.prefetch_dense_views();
  run_forward(arguments.program, tile);
}

template <class Index>
POSTOPS_INLINE Slice<Index> slice_of(const Arguments<Index>& arguments, Index column) {
  const Index index = divide(column, arguments.row);
  return {index * (arguments.slice_length - arguments.row.size),
          (index + 1) * arguments.slice_length};
}

template <class T, class Index>
POSTOPS_INLINE void write_partials(const Arguments<Index>& arguments, Index column,
                                   const Computed<T>* sums) {
  constexpr int N = kPackSize<T>;
  for (int index = 0; index < arguments.view_count; ++index) {
    const DeviceView<Index>& view = arguments.views[index];
    auto* partials = static_cast<Computed<T>*>(view.data);
    if (view.access == Access::kPackSum) {
      write(partials + column / N, sums[view.first_sum * kThreads]);
    } else if (view.access == Access::kSum) {
      Lane<Computed<T>> values[N];
      POSTOPS_UNROLL
      for (int j = 0; j < N; ++j) values[j] = sums[(view.first_sum + j) * kThreads];
      write_pack<N>(partials + column, values);
    }
  }
}

template <bool kValues>
constexpr Kernel kBackward = kValues ? Kernel::kBackwardFromValues : Kernel::kBackwardFromMasks;

template <class T, class Index, bool kValues>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, Index, kBackward<kValues>>)
    backward_kernel(const __grid_constant__ Arguments<Index> arguments) {
  constexpr int U = kPacks<T, kBackward<kValues>>;
  // Which sum a step feeds is known only at run time, so they cannot live in registers. No thread
  // reads another's.
  extern __shared__ double shared_memory[];
  Computed<T>* sums = reinterpret_cast<Computed<T>*>(shared_memory) + threadIdx.x;
  for (int s = 0; s < arguments.sums_per_thread; ++s) sums[s * kThreads] = 0;

  const bool in_rows = arguments.columns != 0;
  const Index first_column = Index(blockIdx.x) * kThreads * kPackSize<T>;
  const Index column = first_column + threadIdx.x * kPackSize<T>;
  if (in_rows && column >= arguments.columns) return;
  const Slice<Index> slice =
      in_rows ? slice_of(arguments, column) : Slice<Index>{0, arguments.numel};
  const Index spacing = in_rows ? arguments.row.size : kThreads * kPackSize<T>;
  const Index start = in_rows ? first_column : start_of_stretch<T, U, Index>();
  Index walked = 0;
  do {
    Tile<T, U, Index> tile(arguments, start + walked, spacing, slice, sums);
    tile.prefetch_dense_views();
    run_backward<kValues>(arguments.program, tile);
    walked += U * spacing;
  } while (walked < arguments.slice_length);
  if (in_rows) write_partials<T>(arguments, column, sums);
}

template <class T, Kernel kKernel, class Index>
void launch(const Arguments<Index>& arguments, const Grid& grid) {
  void (*kernel)(Arguments<Index>);
  if constexpr (kKernel == Kernel::kForward) {
    kernel = forward_kernel<T, Index>;
  } else {
    kernel = backward_kernel<T, Index, kKernel == Kernel::kBackwardFromValues>;
  }
  void* pointers[] = {const_cast<Arguments<Index>*>(&arguments)};
  // The caller checks for an error.
  cudaLaunchKernel(kernel, grid.blocks, kThreads, pointers, grid.shared_bytes, grid.stream);
}

#define POSTOPS_INSTANTIATE(T, kernel)                                              \
  template void launch<T, Kernel::kernel>(const Arguments<uint32_t>&, const Grid&); \
  template void launch<T, Kernel::kernel>(const Arguments<uint64_t>&, const Grid&);

#define POSTOPS_INSTANTIATE_FLOATING(T)      \
  POSTOPS_INSTANTIATE(T, kForward)           \
  POSTOPS_INSTANTIATE(T, kBackwardFromMasks) \
  POSTOPS_INSTANTIATE(T, kBackwardFromValues)

}  // namespace postops::cuda
