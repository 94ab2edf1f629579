// The backward of a batch or group norm, in two trips over memory with a small kernel between.
//
// With g the gradient of the norm's result and d the distance from the mean, the first trip sums g
// and g * d for each cell. The second writes g * scale + d * slope + offset.
#include "cuda/cell_walk.cuh"
#include "cuda/interpreter.cuh"

namespace postops::cuda {

// What the interpreter needs of a tile, in order to take a gradient through one activation.
struct ActivationTile {
  using Bits = uint32_t;
  template <class F>
  static constexpr bool kTakes =
      suits_cell_kernels(F::kBinary, F::kHalves, F::kFromOutput, F::kMaskBits, F::kRole);

  static POSTOPS_INLINE bool get_bit(Bits bits, int i) { return bits & (1u << i); }
  POSTOPS_INLINE Bits load_mask(int) const { return bits; }

  Bits bits;
};

namespace {

struct CellBackwardWithSlopes : CellBackward {
  void* slopes;  // a slope and an offset for each statistic
};

template <class T>
constexpr int kGradientValues = 64 / sizeof(T);
template <class T>
constexpr int kGradientBlocks = sizeof(T) == 4 ? 2 : 1;

// Both trips compute g again, which costs less than storing it.
template <class T, int N>
class CellGradients {
 public:
  static constexpr int U = kGradientValues<T> / N;
  using V = Lane<T>;

  POSTOPS_INLINE CellGradients(const CellBackward& work, const CellShare<N>& share) : work_(work) {
    const CellNorm& norm = work.norm;
    POSTOPS_UNROLL
    for (int j = 0; j < N; ++j) {
      mean_[j] = read(table_entry<T>(norm, kCellMean, share.cell(j)));
      scale[j] = read(table_entry<T>(norm, kCellScale, share.cell(j)));
      bias_[j] = norm.bias.data ? read_element<T>(norm.bias, share.channel(j)) : 0;
    }
  }

  POSTOPS_INLINE void read_packs(const Packs<N, U>& packs, V (&d)[N * U], V (&g)[N * U]) const {
    const Fetched<T, N, U> input(work_.norm.input, packs), grad(work_.grad, packs);
    // Few threads fit a multiprocessor, so memory would stand idle while they compute.
    if constexpr (N > 1) {
      const Packs<N, U> next{packs.at(U), packs.step, packs.present - U};
      prefetch<T>(work_.norm.input, next), prefetch<T>(work_.grad, next);
    }
    ActivationTile tile{work_.mask ? read_mask(packs) : 0};
    input.unpack(d), grad.unpack(g);
    POSTOPS_UNROLL
    for (int i = 0; i < N * U; ++i) d[i] = d[i] - mean_[i % N];
    if (!work_.has_activation) return;
    V normalised[N * U];
    POSTOPS_UNROLL
    for (int i = 0; i < N * U; ++i) normalised[i] = d[i] * scale[i % N] + bias_[i % N];
    round_values(work_.activation.value_rounding, normalised);
    differentiate</*kValues=*/true, /*kTensorOperand=*/false>(work_.activation, tile, normalised,
                                                              g);
    round_values(work_.activation.grad_rounding, g);
  }

  V scale[N];

 private:
  POSTOPS_INLINE uint32_t read_mask(const Packs<N, U>& packs) const {
    uint32_t bytes[U] = {}, bits = 0;
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      if (packs.has(u)) bytes[u] = read(work_.mask + (packs.at(u) >> 3));
    }
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) bits |= (bytes[u] >> (packs.at(u) & 7) & ((1u << N) - 1)) << u * N;
    return bits;
  }

  const CellBackward& work_;
  V mean_[N], bias_[N];
};

template <class T, int N>
__global__ void __launch_bounds__(CellWalk::kThreads, kGradientBlocks<T>)
    cell_sums_kernel(const __grid_constant__ Walked<CellBackwardWithSlopes> arguments) {
  using V = Lane<T>;
  constexpr int U = kGradientValues<T> / N;
  const CellShare<N> share(arguments.work.norm, arguments.walk, /*starts_at_end=*/true);
  V plain[N] = {}, along[N] = {};
  if (!share.is_empty()) {
    const CellGradients<T, N> gradients(arguments.work, share);
    V d[N * U], g[N * U];
    share.template for_each<U>([&](const Packs<N, U>& packs) {
      gradients.read_packs(packs, d, g);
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
  const CellGradients<T, N> gradients(work, share);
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
    gradients.read_packs(packs, d, g);
    if (work.activation_grad.data) store<T>(work.activation_grad, packs, g);
    POSTOPS_UNROLL
    for (int i = 0; i < N * U; ++i) {
      g[i] = fma(g[i], gradients.scale[i % N], fma(d[i], slope[i % N], offset[i % N]));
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
