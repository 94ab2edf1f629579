// The statistics of a batch or group norm: one kernel reads the input, and one fills the table.
#include "kernels/cuda/cell_walk.cuh"

namespace postops::cuda {
namespace {

// Sums are of distances from the statistic's first element, so a constant has no variance at all.
template <class T>
POSTOPS_INLINE double origin_of(const CellNorm& norm, int64_t image, int64_t channel) {
  const int64_t first = norm.per_statistic == 1 ? channel : channel - channel % norm.per_statistic;
  return read_element<T>(norm.input, (image * norm.rows * norm.channels + first) * norm.plane);
}

template <class T, int N>
__global__ void __launch_bounds__(CellWalk::kThreads, sizeof(T) == 4 && N > 1 ? 3 : 2)
    cell_moments_kernel(const __grid_constant__ Walked<CellForward> arguments) {
  constexpr int U = 128 / sizeof(T) / N;
  using V = Lane<T>;
  const CellNorm& norm = arguments.work.norm;
  const CellShare<N> share(norm, arguments.walk, /*starts_at_end=*/true);

  // A thread measures from its own first pack. Few terms share that, so an outlier costs little.
  V x[N * U], own[N], distances[N] = {}, squares[N] = {};
  const Fetched<T, N, 1> first(norm.input, share.first_pack());
  share.template for_each<U>([&](const Packs<N, U>& packs) {
    load<T>(norm.input, packs, x);
    first.unpack(own);
    packs.for_each([&](int i) {
      const int j = i % N;
      const V distance = x[i] - own[j];
      distances[j] = distances[j] + distance, squares[j] = fma(distance, distance, squares[j]);
    });
  });

  double sums[2 * N] = {};
  POSTOPS_UNROLL
  for (int j = 0; j < N; ++j) {
    if (share.is_empty()) continue;
    const double shift = own[j].native - origin_of<T>(norm, share.image(), share.channel(j));
    sums[j] = distances[j].native + share.count() * shift;
    sums[N + j] = squares[j].native + shift * (distances[j].native + sums[j]);
  }
  share.leave_partials(sums);
}

template <class T>
__global__ void __launch_bounds__(kMostTeamThreads)
    cell_table_kernel(const __grid_constant__ Walked<CellForward> arguments) {
  const CellForward& work = arguments.work;
  const CellNorm& norm = work.norm;
  copy_elements<T>(norm.weight, work.weight_copy, norm.channels);
  copy_elements<T>(norm.bias, work.bias_copy, norm.channels);

  const Team team(arguments.adding);
  const Statistic of(norm, team.number);
  const SumPair sums =
      add_up_partials(norm, arguments.walk, team, of.image, of.images, of.first_channel,
                      norm.per_statistic, [](int64_t, SumPair pair) { return pair; });
  if (of.images == 0 || team.lane >= norm.per_statistic) return;
  const double distance = sums.first / of.terms;
  const T mean = T(origin_of<T>(norm, of.image, of.first_channel) + distance);
  const T variance =
      at_least(Lane<T>(sums.second / of.terms - distance * distance), Lane<T>(0)).native;
  const T inverse_deviation = 1 / sqrt(Lane<T>(variance + T(work.eps))).native;
  for (int64_t i = team.lane; i < norm.per_statistic; i += team.lanes) {
    const T weight = norm.weight.data ? read_element<T>(norm.weight, of.first_channel + i) : 1;
    write(table_entry<T>(norm, kInverseDeviation, of.first_cell + i), inverse_deviation);
    write(table_entry<T>(norm, kCellMean, of.first_cell + i), mean);
    write(table_entry<T>(norm, kCellScale, of.first_cell + i), weight * inverse_deviation);
  }
  if (!work.running_mean.data) return;
  const auto move = [&](const Array& running, T now) {
    const T share = T(work.momentum), old = read_element<T>(running, of.first_channel);
    write_element(running, of.first_channel, (1 - share) * old + share * now);
  };
  move(work.running_mean, mean);
  move(work.running_variance, variance * T(of.terms / (of.terms - 1)));
}

}  // namespace

void launch(const CellForward& work, const Queue& queue) {
  const CellNorm& norm = work.norm;
  const CellWalk walk(norm, are_aligned({norm.input}), queue);
  const Teams adding = teams_for_partials(walk.parts * norm.per_statistic * walk.pieces);
  const int64_t statistics = norm.images * norm.channels / norm.per_statistic;
  with_kernel_types(norm.input.dtype, walk.pack > 1, [&](auto number, auto pack) {
    using T = decltype(number);
    launch(cell_moments_kernel<T, pack()>, {work, walk, adding}, walk.grid(), queue);
    launch(cell_table_kernel<T>, {work, walk, adding}, blocks_of(adding, statistics), queue);
  });
}

}  // namespace postops::cuda
