// Layer and RMS norm. A team holds a row in its registers, so memory is read once. A row that is
// too long for that is taken in sweeps, and read again from the cache.
#include "kernels/cuda/work.cuh"

namespace postops::cuda {
namespace {

// The values of one array that a thread holds.
template <class T, int N>
constexpr int kForwardValues = (N > 1 ? 128 : 64) / sizeof(T);
template <class T>
constexpr int kBackwardValues = 64 / sizeof(T);

// A team's row. One past the last has no packs, but still takes part in the block's sums.
template <class T, int N, int U>
class Row {
 public:
  POSTOPS_INLINE Row(const RowNorm& norm, const Team& team, int64_t row)
      : exists(row < norm.rows), start(row * norm.width), norm_(norm), team_(team), row_(row) {}

  POSTOPS_INLINE bool fits() const { return norm_.width <= sweep(); }

  // Calls function(packs), whose places count from the row's start.
  template <class Function>
  POSTOPS_INLINE void for_each_sweep(Function function) const {
    int64_t column = 0;
    do {
      function(packs_from(column));
    } while ((column += sweep()) < norm_.width);
  }

  POSTOPS_INLINE Packs<N, U> packs_from(int64_t column) const {
    return Packs<N, U>::within(column + team_.lane * N, team_.lanes * N, exists ? norm_.width : 0);
  }

  POSTOPS_INLINE T* statistic(CellRow line) const {
    return static_cast<T*>(norm_.table) + line * norm_.rows + row_;
  }
  POSTOPS_INLINE T mean() const {
    return exists && norm_.subtracts_mean ? read(statistic(kCellMean)) : 0;
  }
  POSTOPS_INLINE T inverse_deviation() const {
    return exists ? read(statistic(kInverseDeviation)) : 0;
  }

  const bool exists;
  const int64_t start;

 private:
  POSTOPS_INLINE int sweep() const { return team_.lanes * N * U; }

  const RowNorm& norm_;
  const Team& team_;
  const int64_t row_;
};

template <class T, int N>
__global__ void __launch_bounds__(kMostTeamThreads, sizeof(T) == 4 ? 2 : 1)
    row_forward_kernel(const __grid_constant__ Shared<RowForward> arguments) {
  constexpr int U = kForwardValues<T, N> / N;
  using V = Lane<T>;
  const RowForward& work = arguments.work;
  const RowNorm& norm = work.norm;
  copy_elements<T>(norm.weight, work.weight_copy, norm.width);
  copy_elements<T>(work.bias, work.bias_copy, norm.width);

  const Team team(arguments.teams);
  const Row<T, N, U> row(norm, team, team.number);
  V x[N * U];
  bool is_held = false;
  const auto for_each_sweep = [&](auto function) {
    row.for_each_sweep([&](const Packs<N, U>& packs) {
      if (!is_held) load<T>(norm.input, packs.moved(row.start), x);
      function(packs);
    });
    is_held = row.fits();
  };

  T mean = 0, inverse_deviation;
  if (work.measures) {
    const T width = T(norm.width);
    if (norm.subtracts_mean) {
      for_each_sweep(
          [&](const auto& packs) { packs.for_each([&](int i) { mean += x[i].native; }); });
      mean = team.sum(mean) / width;
    }
    // The distances also give what rounding took from the mean.
    V distances = 0, squares = 0;
    for_each_sweep([&](const auto& packs) {
      packs.for_each([&](int i) {
        const V distance = x[i] - mean;
        distances = distances + distance, squares = fma(distance, distance, squares);
      });
    });
    T sums[] = {distances.native, squares.native};
    team.add_up(sums);
    const T lost = norm.subtracts_mean ? sums[0] / width : 0;
    const V variance = at_least(V(sums[1] / width - lost * lost), V(0));
    mean += lost, inverse_deviation = 1 / sqrt(variance + T(work.eps)).native;
    if (row.exists && team.lane == 0) {
      write(row.statistic(kInverseDeviation), inverse_deviation);
      if (norm.subtracts_mean) write(row.statistic(kCellMean), mean);
    }
  } else {
    mean = row.mean(), inverse_deviation = row.inverse_deviation();
  }
  if (!work.result.data) return;

  // These are the operations of the steps that normalise in a pass, so the bits are the same.
  for_each_sweep([&](const Packs<N, U>& packs) {
    POSTOPS_UNROLL
    for (V& value : x) value = (value - mean) * inverse_deviation;
    round_values(norm.rounding, x);
    if (norm.weight.data) {
      for_each_element<T>(norm.weight, packs, [&](int i, V weight) { x[i] = x[i] * weight; });
    }
    if (work.bias.data) {
      for_each_element<T>(work.bias, packs, [&](int i, V bias) { x[i] = x[i] + bias; });
    }
    store<T>(work.result, packs.moved(row.start), x);
  });
}

// Each block leaves a row of partial sums for each parameter that has a gradient.
struct RowBackwardWithPartials : RowBackward {
  void *weight_partials, *bias_partials;
};

template <class T, int N, bool kHasBias>
__global__ void __launch_bounds__(kMostTeamThreads, 1)
    row_backward_kernel(const __grid_constant__ Shared<RowBackwardWithPartials> arguments) {
  constexpr int U = kBackwardValues<T> / N;
  using V = Lane<T>;
  const RowBackwardWithPartials& work = arguments.work;
  const RowNorm& norm = work.norm;
  const Team team(arguments.teams);
  const int64_t rows_at_once = int64_t(gridDim.x) * arguments.teams.count;
  const auto own = [&](void* partials) {
    return static_cast<T*>(partials) + blockIdx.x * norm.width;
  };

  T weight_sums[N * U] = {}, bias_sums[N * U] = {};
  for (int64_t number = team.number; number - team.level < norm.rows; number += rows_at_once) {
    const Row<T, N, U> row(norm, team, number);
    const T mean = row.mean(), inverse_deviation = row.inverse_deviation();
    V x[N * U], g[N * U], rounded[N * U];
    const auto read_sweep = [&](const Packs<N, U>& packs) {
      const Fetched<T, N, U> input(norm.input, packs.moved(row.start));
      const Fetched<T, N, U> grad(work.grad, packs.moved(row.start));
      // Few threads fit a multiprocessor, so memory would stand idle while they add up.
      if (N > 1 && row.fits() && number + rows_at_once < norm.rows) {
        const Packs<N, U> next = packs.moved(row.start + rows_at_once * norm.width);
        prefetch<T>(norm.input, next), prefetch<T>(work.grad, next);
      }
      input.unpack(x), grad.unpack(g);
      POSTOPS_UNROLL
      for (V& value : x) value = (value - mean) * inverse_deviation;
    };
    const auto pass_weight = [&](const Packs<N, U>& packs) {
      if (!norm.weight.data) return;
      for_each_element<T>(norm.weight, packs, [&](int i, V weight) { g[i] = g[i] * weight; });
      round_values(norm.rounding, g);
    };

    V along = 0, plain = 0;
    row.for_each_sweep([&](const Packs<N, U>& packs) {
      read_sweep(packs);
      if (work.weight_partials) {
        const auto add_products = [&](const auto& values) {
          POSTOPS_UNROLL
          for (int i = 0; i < N * U; ++i)
            weight_sums[i] = fma(g[i], values[i], V(weight_sums[i])).native;
        };
        if (kHasBias || norm.rounding == Rounding::none) {
          add_products(x);
        } else {
          POSTOPS_UNROLL
          for (int i = 0; i < N * U; ++i) rounded[i] = x[i];
          round_values(norm.rounding, rounded);
          add_products(rounded);
        }
      }
      if (kHasBias) packs.for_each([&](int i) { bias_sums[i] += g[i].native; });
      // A team of a long row has its block to itself, and keeps the sums in memory.
      const auto set_aside = [&](void* partials, T(&sums)[N* U]) {
        packs.for_each([&](int i) {
          T* partial = own(partials) + packs.at(i / N) + i % N;
          write(partial, number == team.number ? sums[i] : read(partial) + sums[i]);
          sums[i] = 0;
        });
      };
      if (!row.fits() && work.weight_partials) set_aside(work.weight_partials, weight_sums);
      if (!row.fits() && kHasBias) set_aside(work.bias_partials, bias_sums);
      pass_weight(packs);
      packs.for_each([&](int i) { along = fma(g[i], x[i], along), plain = plain + g[i]; });
    });

    T sums[] = {along.native, plain.native};
    team.add_up(sums);
    const V slope = -sums[0] / T(norm.width);
    const V offset = norm.subtracts_mean ? sums[1] / T(norm.width) : 0;
    row.for_each_sweep([&](const Packs<N, U>& packs) {
      if (!row.fits()) read_sweep(packs), pass_weight(packs);
      POSTOPS_UNROLL
      for (int i = 0; i < N * U; ++i) g[i] = fma(x[i], slope, g[i] - offset) * inverse_deviation;
      store<T>(work.input_grad, packs.moved(row.start), g);
    });
  }

  if (norm.width > team.lanes * N * U) return;
  const auto leave = [&](void* partials, const T(&sums)[N* U]) {
    add_up_teams<N>(arguments.teams, sums, [&](int column, T total) {
      if (column < norm.width) write(own(partials) + column, total);
    });
  };
  if (work.weight_partials) leave(work.weight_partials, weight_sums);
  if (kHasBias) leave(work.bias_partials, bias_sums);
}

struct ParameterSums {
  int64_t parts, width;
  const void* partials[2];
  Array grads[2];
};

template <class T>
__global__ void parameter_sums_kernel(const __grid_constant__ Shared<ParameterSums> arguments) {
  const ParameterSums& work = arguments.work;
  const Teams& teams = arguments.teams;
  const Team team(teams);
  const int64_t first = int64_t(blockIdx.x) * teams.lanes, column = first + team.lane;
  T sums[2] = {};
  POSTOPS_UNROLL
  for (int k = 0; k < 2; ++k) {
    if (!work.partials[k] || column >= work.width) continue;
    const T* partials = static_cast<const T*>(work.partials[k]) + column;
    for (int64_t part = team.level; part < work.parts; part += teams.count) {
      sums[k] += read(partials + part * work.width);
    }
  }
  add_up_teams<1>(teams, sums, [&](int place, T total) {
    const Array& grad = work.grads[place / teams.lanes];
    const int64_t index = first + place % teams.lanes;
    if (grad.data && index < work.width) write_element(grad, index, total);
  });
}

}  // namespace

void launch(const RowForward& work, const Queue& queue) {
  const RowNorm& norm = work.norm;
  const bool is_wide =
      norm.width % kWidePack == 0 && are_aligned({norm.input, norm.weight, work.bias, work.result});
  with_kernel_types(norm.input.dtype, is_wide, [&](auto number, auto pack) {
    using T = decltype(number);
    const Teams teams = Teams::sharing(divide_up(norm.width, kForwardValues<T, pack()>), 128);
    launch(row_forward_kernel<T, pack()>, {work, teams}, blocks_of(teams, norm.rows), queue);
  });
}

void launch(const RowBackward& work, const Queue& queue) {
  // With fewer, the partial sums would be a good part of the input's size.
  constexpr int kFewestRowsOfABlock = 8;
  const RowNorm& norm = work.norm;
  const bool is_wide = norm.width % kWidePack == 0 &&
                       are_aligned({norm.input, norm.weight, work.grad, work.input_grad});
  with_kernel_types(norm.input.dtype, is_wide, [&](auto number, auto pack) {
    using T = decltype(number);
    const Teams teams = Teams::sharing(divide_up(norm.width, kBackwardValues<T>), 256);
    // The blocks stay for all rows, so there are only as many as can be resident.
    const int64_t parts =
        std::min<int64_t>(divide_up(norm.rows, std::max(teams.count, kFewestRowsOfABlock)),
                          kMultiprocessors * (kMostTeamThreads / teams.threads()));
    const auto partials_for = [&](const Array& grad) {
      return grad.data ? queue.scratch(parts * norm.width * sizeof(T)) : nullptr;
    };
    const RowBackwardWithPartials with{work, partials_for(work.weight_grad),
                                       partials_for(work.bias_grad)};
    const size_t bytes = std::max(kTeamBytes, teams.threads() * kBackwardValues<T> * sizeof(T));
    launch(with.bias_partials ? row_backward_kernel<T, pack(), true>
                              : row_backward_kernel<T, pack(), false>,
           {with, teams}, {parts, teams.threads(), bytes}, queue);
    if (!with.weight_partials && !with.bias_partials) return;

    const Teams columns{16, parts > 16 ? 32 : 2};
    const ParameterSums sums{parts,
                             norm.width,
                             {with.weight_partials, with.bias_partials},
                             {work.weight_grad, work.bias_grad}};
    launch(parameter_sums_kernel<T>, {sums, columns},
           {divide_up(norm.width, columns.lanes), columns.threads(),
            2 * sizeof(T) * columns.threads()},
           queue);
  });
}

}  // namespace postops::cuda
