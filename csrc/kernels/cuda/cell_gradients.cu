// The backward of a batch or group norm, in two trips over memory with a small kernel between.
//
// With g the gradient of the norm's result and d the distance from the mean, the first trip sums g
// and g * d for each cell. The second writes g * scale + d * slope + offset.
#include "kernels/cuda/cell_activation.cuh"

namespace postops::cuda {
namespace {

struct CellBackwardWithSlopes : CellBackward {
  void* slopes;  // a slope and an offset for each statistic
};

template <class T>
constexpr int kGradientValues = 32 / sizeof(T);
template <class T>
constexpr int kGradientBlocks = sizeof(T) == 4 ? 4 : 1;

template <int N, int U>
POSTOPS_INLINE uint32_t read_mask(const uint8_t* mask, const Packs<N, U>& packs) {
  uint32_t bytes[U] = {}, bits = 0;
  POSTOPS_UNROLL
  for (int u = 0; u < U; ++u) {
    if (packs.has(u)) bytes[u] = read(mask + (packs.at(u) >> 3));
  }
  POSTOPS_UNROLL
  for (int u = 0; u < U; ++u) bits |= (bytes[u] >> (packs.at(u) & 7) & ((1u << N) - 1)) << u * N;
  return bits;
}

// Both trips compute g again, which costs less than storing it.
template <class T, int N, int U>
POSTOPS_INLINE void read_packs(const CellBackward& work, const Normaliser<T, N>& normaliser,
                               const Packs<N, U>& packs, Lane<T> (&d)[N * U], Lane<T> (&g)[N * U]) {
  const CellActivation& activation = work.activation;
  const Fetched<T, N, U> input(work.norm.input, packs), grad(work.grad, packs);
  // Memory would otherwise stand idle while the thread computes.
  if (N > 1) prefetch<T>(work.norm.input, packs.next()), prefetch<T>(work.grad, packs.next());
  ActivationTile tile{activation.mask ? read_mask(activation.mask, packs) : 0};
  input.unpack(d), grad.unpack(g);
  POSTOPS_UNROLL
  for (int i = 0; i < N * U; ++i) d[i] = normaliser.centred(i, d[i]);
  if (!activation.exists) return;
  Lane<T> values[N * U] = {};
  if (activation.mask) {
    differentiate</*kValues=*/false, /*kTensorOperand=*/false>(activation.step, tile, values, g);
  } else {
    POSTOPS_UNROLL
    for (int i = 0; i < N * U; ++i) values[i] = normaliser.from_centred(i, d[i]);
    round_values(activation.step.value_rounding, values);
    differentiate</*kValues=*/true, /*kTensorOperand=*/false>(activation.step, tile, values, g);
  }
  round_values(activation.step.grad_rounding, g);
}

template <class T, int N>
__global__ void __launch_bounds__(CellWalk::kThreads, kGradientBlocks<T>)
    cell_sums_kernel(const __grid_constant__ Walked<CellBackwardWithSlopes> arguments) {
  using V = Lane<T>;
  constexpr int U = kGradientValues<T> / N;
  const CellShare<N> share(arguments.work.norm, arguments.walk, /*starts_at_end=*/true);
  V plain[N] = {}, along[N] = {};
  if (!share.is_empty()) {
    const Normaliser<T, N> normaliser(arguments.work.norm, share);
    V d[N * U], g[N * U];
    share.template for_each<U>([&](const Packs<N, U>& packs) {
      read_packs(arguments.work, normaliser, packs, d, g);
      packs.for_each([&](int i) {
        plain[i % N] = plain[i % N] + g[i], along[i % N] = fma(g[i], d[i], along[i % N]);
      });
    });
  }
  double sums[2 * N];
  POSTOPS_UNROLL
  for (int j = 0; j < N; ++j) sums[j] = plain[j].native, sums[N + j] = along[j].native;
  share.leave_partials(sums);
}

// A team takes the statistic of its number, and then the channel of its number.
template <class T>
__global__ void __launch_bounds__(kMostTeamThreads)
    cell_slopes_kernel(const __grid_constant__ Walked<CellBackwardWithSlopes> arguments) {
  const CellBackwardWithSlopes& work = arguments.work;
  const CellNorm& norm = work.norm;
  const Team team(arguments.adding);
  const auto of_table = [&](CellRow line, int64_t cell) -> double {
    return read(table_entry<T>(norm, line, cell));
  };
  const Statistic of(norm, team.number);
  const SumPair scaled =
      add_up_partials(norm, arguments.walk, team, of.image, of.images, of.first_channel,
                      norm.per_statistic, [&](int64_t cell, SumPair pair) -> SumPair {
                        const double scale = of_table(kCellScale, cell);
                        return {pair.first * scale, pair.second * scale};
                      });
  if (of.images > 0 && team.lane == 0) {
    const double inverse_deviation = of_table(kInverseDeviation, of.first_cell);
    T* slopes = static_cast<T*>(work.slopes) + 2 * team.number;
    write(slopes, T(-scaled.second * inverse_deviation * inverse_deviation / of.terms));
    write(slopes + 1, T(-scaled.first / of.terms));
  }

  if (!work.weight_grad.data && !work.bias_grad.data) return;
  const bool has_channel = team.number < norm.channels;
  const SumPair sums =
      add_up_partials(norm, arguments.walk, team, 0, has_channel ? norm.images : 0, team.number, 1,
                      [&](int64_t cell, SumPair pair) -> SumPair {
                        return {pair.first, pair.second * of_table(kInverseDeviation, cell)};
                      });
  if (!has_channel || team.lane != 0) return;
  if (work.bias_grad.data) write_element(work.bias_grad, team.number, T(sums.first));
  if (work.weight_grad.data) write_element(work.weight_grad, team.number, T(sums.second));
}

template <class T, int N>
__global__ void __launch_bounds__(CellWalk::kThreads, kGradientBlocks<T>)
    cell_input_grad_kernel(const __grid_constant__ Walked<CellBackwardWithSlopes> arguments) {
  using V = Lane<T>;
  constexpr int U = kGradientValues<T> / N;
  const CellBackwardWithSlopes& work = arguments.work;
  const CellShare<N> share(work.norm, arguments.walk, /*starts_at_end=*/false);
  if (share.is_empty()) return;
  const Normaliser<T, N> normaliser(work.norm, share);
  V slope[N], offset[N];
  POSTOPS_UNROLL
  for (int j = 0; j < N; ++j) {
    const int64_t cells = work.norm.per_statistic;
    const T* slopes = static_cast<const T*>(work.slopes);
    slopes += 2 * (cells == 1 ? share.cell(j) : share.cell(j) / cells);
    slope[j] = read(slopes), offset[j] = read(slopes + 1);
  }
  V d[N * U], g[N * U];
  share.template for_each<U>([&](const Packs<N, U>& packs) {
    read_packs(work, normaliser, packs, d, g);
    if (work.activation_grad.data) store<T>(work.activation_grad, packs, g);
    POSTOPS_UNROLL
    for (int i = 0; i < N * U; ++i) {
      g[i] = fma(g[i], normaliser.scale(i), fma(d[i], slope[i % N], offset[i % N]));
    }
    store<T>(work.input_grad, packs, g);
  });
}

}  // namespace

void launch(const CellBackward& work, const Queue& queue) {
  const CellNorm& norm = work.norm;
  const CellWalk walk(
      norm, are_aligned({norm.input, work.grad, work.input_grad, work.activation_grad}), queue);
  const Teams adding =
      teams_for_partials(walk.parts * walk.pieces * std::max(norm.per_statistic, norm.images));
  const int64_t statistics = norm.images * norm.channels / norm.per_statistic;
  with_kernel_types(norm.input.dtype, walk.pack > 1, [&](auto number, auto pack) {
    using T = decltype(number);
    const Walked<CellBackwardWithSlopes> arguments{
        {work, queue.scratch(2 * statistics * sizeof(T))}, walk, adding};
    launch(cell_sums_kernel<T, pack()>, arguments, walk.grid(), queue);
    launch(cell_slopes_kernel<T>, arguments, blocks_of(adding, std::max(statistics, norm.channels)),
           queue);
    launch(cell_input_grad_kernel<T, pack()>, arguments, {walk.blocks, CellWalk::kThreads, 0},
           queue);
  });
}

}  // namespace postops::cuda
