// A rotary position embedding. A thread takes the same pack of both halves, in a few rows.
#include "kernels/cuda/work.cuh"

namespace postops::cuda {
namespace {

constexpr int kRowsOfAThread = 4;

template <class T, int N>
__global__ void __launch_bounds__(kThreads) rotation_kernel(const __grid_constant__ Rotation work) {
  constexpr int U = kRowsOfAThread;
  using V = Lane<T>;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t packs = work.half / N, groups = (work.sizes[2] + U - 1) / U;
  const int64_t group = thread / packs, line = group / groups, outer = line / work.sizes[1];
  if (outer >= work.sizes[0]) return;
  const int64_t row = (group - line * groups) * U, left = work.sizes[2] - row;
  const auto half_of = [&](const Rotation::Strided& tensor, bool is_second) {
    const int64_t* strides = tensor.strides;
    const int64_t start = outer * strides[0] + (line - outer * work.sizes[1]) * strides[1] +
                          row * strides[2] + (thread - group * packs) * N;
    return Packs<N, U>{start + is_second * work.half, strides[2], int(left < U ? left : U)};
  };

  const Fetched<T, N, U> first(work.input.array, half_of(work.input, false));
  const Fetched<T, N, U> second(work.input.array, half_of(work.input, true));
  POSTOPS_UNROLL
  for (const bool is_second : {false, true}) {
    V own[N * U], other[N * U];
    (is_second ? second : first).unpack(own), (is_second ? first : second).unpack(other);
    for_each_element<T>(work.cos.array, half_of(work.cos, is_second),
                        [&](int i, V cos) { own[i] = own[i] * cos; });
    // Backward is the transpose, in which a half meets the other's sines.
    const bool takes_second_sines = is_second != work.is_backward;
    for_each_element<T>(work.sin.array, half_of(work.sin, takes_second_sines),
                        [&](int i, V sin) { other[i] = other[i] * sin; });
    round_values(work.rounding, own), round_values(work.rounding, other);
    const V sign = takes_second_sines ? 1 : -1;
    POSTOPS_UNROLL
    for (int i = 0; i < N * U; ++i) own[i] = fma(other[i], sign, own[i]);
    store<T>(work.result.array, half_of(work.result, is_second), own);
  }
}

}  // namespace

void launch(const Rotation& work, const Queue& queue) {
  bool is_wide = work.half % kWidePack == 0;
  for (const Rotation::Strided* tensor : {&work.input, &work.cos, &work.sin, &work.result}) {
    is_wide &= are_aligned({tensor->array});
    for (const int64_t stride : tensor->strides) is_wide &= stride % kWidePack == 0;
  }
  with_kernel_types(work.input.array.dtype, is_wide, [&](auto number, auto pack) {
    const int64_t threads = work.sizes[0] * work.sizes[1] *
                            divide_up(work.sizes[2], kRowsOfAThread) * work.half / pack();
    launch(rotation_kernel<decltype(number), pack()>, work,
           {divide_up(threads, kThreads), kThreads, 0}, queue);
  });
}

}  // namespace postops::cuda
