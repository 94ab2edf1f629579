// The softmax of a loss. A team reads each row once, and rescales its sum of exponentials whenever
// it meets a larger logit. Detailed passes have kernels of their own, which keeps the others lean.
#include <c10/macros/Macros.h>

#include <limits>

#include "kernels/cuda/work.cuh"

// The simulated grid of the tests throws instead.
#ifndef POSTOPS_ASSERT
#define POSTOPS_ASSERT CUDA_KERNEL_ASSERT
#endif

namespace postops::cuda {
namespace {

constexpr int kSoftmaxThreads = 256;
template <class T>
constexpr int kSoftmaxValues = 128 / sizeof(T);
template <class T>
constexpr T kLowest = std::numeric_limits<T>::lowest();

// Some classes of a row: where they lie in the logits, and in the tensor that is written.
template <int N, int U>
struct Classes {
  static constexpr int kCount = N * U, kPack = N;

  Packs<N, U> numbers, logits, written;

  POSTOPS_INLINE int64_t number(int i) const { return numbers.at(i / N) + i % N; }
};

template <class Some>
constexpr int kCountOf = std::decay_t<Some>::kCount;

template <class T>
class SoftmaxRow {
 public:
  POSTOPS_INLINE SoftmaxRow(const SoftmaxPass& pass, int64_t rows, const Team& team)
      : exists(team.number < rows),
        label(exists ? read(pass.labels + team.number) : -1),
        logits{const_cast<void*>(pass.logits), pass.dtype},
        written{pass.written, pass.dtype},
        pass_(pass),
        team_(team) {
    const int64_t outer = pass.inner == 1 ? team.number : team.number / pass.inner;
    const int64_t inner = team.number - outer * pass.inner;
    start_ = outer * pass.strides.outer + inner;
    written_start_ = outer * pass.written_strides.outer + inner;
  }

  // Calls function(classes) for this lane's share. A row may start anywhere, so its ends go one by
  // one. The packs between them are aligned in the tensor that is written, if there is one.
  template <class Function>
  POSTOPS_INLINE void for_each(Function function) const {
    const int head =
        written.data ? to_alignment(written, written_start_) : to_alignment(logits, start_);
    const bool is_wide = pass_.inner == 1 && pass_.classes >= 2 * kWidePack;
    if (!is_wide) return walk<1, kSoftmaxValues<T> / 2>(0, pass_.classes, function);
    const int64_t tail = pass_.classes - (pass_.classes - head) % kWidePack;
    walk<kWidePack, kSoftmaxValues<T> / kWidePack>(head, tail, function);
    walk<1, 1>(0, head, function);
    walk<1, 1>(tail, pass_.classes, function);
  }

  // Where the two tensors are not aligned alike, the L1 cache serves a pack's elements one by one.
  template <int N, int U>
  POSTOPS_INLINE void load_logits(const Classes<N, U>& some, Lane<T> (&values)[N * U]) const {
    if (N == 1 || to_alignment(logits, some.logits.first) == 0)
      return load<T>(logits, some.logits, values);
    with_storage<T>(logits.dtype, [&](auto stored) {
      const auto* data = static_cast<const decltype(stored)*>(logits.data);
      POSTOPS_UNROLL
      for (int u = 0; u < U; ++u) {
        // Reading the first pack again is cheaper than a branch.
        const auto* pack = data + some.logits.at(some.logits.has(u) ? u : 0);
        POSTOPS_UNROLL
        for (int j = 0; j < N; ++j) values[u * N + j] = widen(read(pack + j));
      }
    });
  }

  POSTOPS_INLINE void write_zeros() const {
    if (!exists || !written.data) return;
    for_each([&](const auto& classes) {
      const Lane<T> zeros[kCountOf<decltype(classes)>] = {};
      store<T>(written, classes.written, zeros);
    });
  }

  POSTOPS_INLINE T logit(int64_t index) const {
    return read_element<T>(logits, start_ + index * pass_.strides.classes);
  }
  POSTOPS_INLINE T smoothing(int64_t index) const {
    return read(static_cast<const T*>(pass_.smoothing) + index);
  }
  POSTOPS_INLINE T* number(int line) const {
    return static_cast<T*>(pass_.numbers) + line * pass_.numbers_stride + team_.number;
  }

  const bool exists;
  const int64_t label;  // negative for a row that is ignored
  const Array logits, written;

 private:
  // The elements before the first whole pack.
  static POSTOPS_INLINE int to_alignment(const Array& array, int64_t start) {
    const int shift = sizeof(T) == 8 ? 3 : array.dtype == DType::f32 ? 2 : 1;
    return -((reinterpret_cast<uintptr_t>(array.data) >> shift) + start) % kWidePack;
  }

  template <int N, int U, class Function>
  POSTOPS_INLINE void walk(int64_t begin, int64_t end, Function function) const {
    const int step = team_.lanes * N;
#pragma unroll 1
    for (int64_t first = begin + team_.lane * N; first < end; first += U * step) {
      const auto numbers = Packs<N, U>::within(first, step, end);
      const auto placed = [&](int64_t start, int64_t stride) {
        return N > 1 ? numbers.moved(start)
                     : Packs<N, U>{start + first * stride, step * stride, numbers.present};
      };
      function(Classes<N, U>{numbers, placed(start_, pass_.strides.classes),
                             placed(written_start_, pass_.written_strides.classes)});
    }
  }

  const SoftmaxPass& pass_;
  const Team& team_;
  int64_t start_, written_start_;
};

// The moments beyond the plain ones. They take a second read, for which the largest logit is known.
template <class T>
POSTOPS_INLINE void measure_details(const SoftmaxRow<T>& row, const Team& team, int64_t classes,
                                    T largest) {
  using V = Lane<T>;
  // As in PyTorch, a NaN is above every number. So its place is counted from -classes.
  int64_t own_top = classes;
  V own_tilted = 0;
  if (row.label >= 0) {
    row.for_each([&](const auto& some) {
      V x[kCountOf<decltype(some)>];
      row.load_logits(some, x);
      V terms = 0;
      some.numbers.for_each([&](int i) {
        const V below = at_least(x[i] - largest, V(kVanishingExponent));
        terms = fma(exp(below), below, terms);
        if (x[i] < largest) return;
        const int64_t place = x[i] != x[i] ? some.number(i) - classes : some.number(i);
        own_top = place < own_top ? place : own_top;
      });
      own_tilted = own_tilted + terms;
    });
  }
  const T tilted = team.sum(own_tilted.native);
  const int64_t place = -int64_t(team.largest(-double(own_top)));
  if (!row.exists || team.lane != 0) return;
  // In a row of -inf, no logit reaches the largest.
  const int64_t top = place < 0 ? place + classes : place < classes ? place : 0;
  write(row.number(kTilted), tilted);
  write(row.number(kTop), row.logit(top));
  write(row.number(kTopGroup), T(top / kClassesInAGroup));
  write(row.number(kTopPlace), T(top % kClassesInAGroup));
}

template <class T, bool kIsDetailed>
__global__ void __launch_bounds__(kSoftmaxThreads, sizeof(T) == 4 ? 3 - kIsDetailed : 1)
    softmax_moments_kernel(const __grid_constant__ Shared<SoftmaxMoments> arguments) {
  using V = Lane<T>;
  const SoftmaxPass& pass = arguments.work.pass;
  const Team team(arguments.teams);
  const SoftmaxRow<T> row(pass, arguments.work.rows, team);
  const bool counts = row.label >= 0;

  // A NaN is never the largest, and reaches the sum instead.
  T own_largest = kLowest<T>;
  V own_sum = 0;
  if (counts) {
    row.for_each([&](const auto& classes) {
      V x[kCountOf<decltype(classes)>];
      row.load_logits(classes, x);
      if (row.written.data) store<T>(row.written, classes.written, x);
      const T before = own_largest;
      classes.numbers.for_each([&](int i) { own_largest = ::fmax(own_largest, x[i].native); });
      V terms = 0;
      classes.numbers.for_each([&](int i) { terms = terms + exp(x[i] - own_largest); });
      own_sum = fma(own_sum, exp(V(before - own_largest)), terms);
    });
  } else {
    row.write_zeros();
  }
  const T largest = team.largest(own_largest);
  T sums[] = {(own_sum * exp(V(own_largest - largest))).native, 0};
  if (counts && pass.smoothing) {
#pragma unroll 4
    for (int64_t index = team.lane; index < pass.classes; index += team.lanes) {
      sums[1] += (row.logit(index) - largest) * row.smoothing(index);
    }
  }
  team.add_up(sums);
  if constexpr (kIsDetailed) measure_details(row, team, pass.classes, largest);
  if (!row.exists || team.lane != 0) return;
  write(row.number(kLargest), counts ? largest : 0);
  write(row.number(kSum), counts ? sums[0] : 1);
  write(row.number(kPicked), counts ? row.logit(row.label) : 0);
  write(row.number(kSmoothed), sums[1]);
}

template <class T, bool kIsDetailed>
__global__ void __launch_bounds__(kSoftmaxThreads, sizeof(T) == 4 ? 3 - kIsDetailed : 1)
    softmax_gradient_kernel(const __grid_constant__ Shared<SoftmaxGradient> arguments) {
  using V = Lane<T>;
  const SoftmaxPass& pass = arguments.work.pass;
  const Team team(arguments.teams);
  const SoftmaxRow<T> row(pass, arguments.work.rows, team);
  if (row.label < 0) return row.write_zeros();
  const V shift = read(row.number(kShift)), scale = read(row.number(kSoftmaxScale));
  const V hit = read(row.number(kHit)), smoothing_scale = read(row.number(kSmoothingScale));
  const V tilt = kIsDetailed ? read(row.number(kTilt)) : 0;
  row.for_each([&](const auto& classes) {
    V x[kCountOf<decltype(classes)>];
    row.load_logits(classes, x);
    POSTOPS_UNROLL
    for (V& value : x) {
      const V below = value - shift;
      value = exp(below) *
              (kIsDetailed ? fma(at_least(below, V(kVanishingExponent)), tilt, scale) : scale);
    }
    if (pass.smoothing) {
      classes.numbers.for_each(
          [&](int i) { x[i] = x[i] - smoothing_scale * row.smoothing(classes.number(i)); });
    }
    if (classes.number(0) <= row.label && row.label <= classes.number(classes.kCount - 1)) {
      const int place = int(row.label - classes.number(0)), step = int(classes.numbers.step);
      POSTOPS_UNROLL
      for (int i = 0; i < classes.kCount; ++i) {
        if (i / classes.kPack * step + i % classes.kPack == place) x[i] = x[i] - hit;
      }
    }
    store<T>(row.written, classes.written, x);
  });
}

template <class Work>
void launch_softmax(void (*for_float)(Shared<Work>), void (*for_double)(Shared<Work>),
                    const Work& work, const Queue& queue) {
  const SoftmaxPass& pass = work.pass;
  // Where the classes lie apart, neighbouring threads should have neighbouring rows, as long as
  // there are enough rows to fill the GPU.
  const int most_lanes = pass.inner == 1                                    ? kSoftmaxThreads
                         : work.rows >= kMultiprocessors * kMostTeamThreads ? 1
                                                                            : 4;
  const Teams teams =
      Teams::sharing(divide_up(pass.classes, kSoftmaxValues<float>), 128, most_lanes);
  launch(pass.dtype == DType::f64 ? for_double : for_float, {work, teams},
         blocks_of(teams, work.rows), queue);
}

template <class T, class Work>
__global__ void criterion_kernel(const Work work) {
  const int64_t row = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const bool target_is_within_bounds = row >= work.rows || run_row<T>(work, row);
  POSTOPS_ASSERT(target_is_within_bounds);
}

template <class Work>
void launch_criterion(const Work& work, const Queue& queue) {
  launch(
      work.computed == DType::f64 ? criterion_kernel<double, Work> : criterion_kernel<float, Work>,
      work, {divide_up(work.rows, kThreads), kThreads, 0}, queue);
}

}  // namespace

void launch(const SoftmaxMoments& work, const Queue& queue) {
  if (work.pass.is_detailed) {
    launch_softmax(softmax_moments_kernel<float, true>, softmax_moments_kernel<double, true>, work,
                   queue);
  } else {
    launch_softmax(softmax_moments_kernel<float, false>, softmax_moments_kernel<double, false>,
                   work, queue);
  }
}

void launch(const SoftmaxGradient& work, const Queue& queue) {
  if (work.pass.is_detailed) {
    launch_softmax(softmax_gradient_kernel<float, true>, softmax_gradient_kernel<double, true>,
                   work, queue);
  } else {
    launch_softmax(softmax_gradient_kernel<float, false>, softmax_gradient_kernel<double, false>,
                   work, queue);
  }
}

void launch(const RowLabels& work, const Queue& queue) { launch_criterion(work, queue); }
void launch(const RowLosses& work, const Queue& queue) { launch_criterion(work, queue); }
void launch(const RowSlopes& work, const Queue& queue) { launch_criterion(work, queue); }

}  // namespace postops::cuda
