// Threads that share a row, and their sums. Every order of addition follows from the shapes alone.
#pragma once

#include <algorithm>

#include "kernels/cuda/memory.cuh"

namespace postops::cuda {

constexpr int kWarpSize = 32;
constexpr int kMostTeamThreads = 512;

// A block is so many teams. A team has a power of two threads within one warp, or whole warps.
struct Teams {
  int lanes, count;

  // The smallest that has a lane for each of `pieces`, in blocks of about `threads`.
  static Teams sharing(int64_t pieces, int threads, int most_lanes = kMostTeamThreads) {
    int lanes = 1;
    while (lanes < std::min<int64_t>(pieces, most_lanes)) lanes += std::min(lanes, kWarpSize);
    return {lanes, std::max(threads / lanes, 1)};
  }

  int threads() const { return lanes * count; }
};

// The shared memory that a Team needs.
constexpr size_t kTeamBytes = 2 * sizeof(double) * kMostTeamThreads / kWarpSize;

template <class T>
POSTOPS_INLINE T* shared() {
  extern __shared__ double shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// Every thread of the block must call a sum or a maximum, and every lane gets the same bits.
class Team {
 public:
  POSTOPS_INLINE explicit Team(const Teams& teams)
      : lanes(teams.lanes),
        level(threadIdx.x / teams.lanes),
        lane(threadIdx.x - level * teams.lanes),
        number(int64_t(blockIdx.x) * teams.count + level) {}

  template <class T, int kCount>
  POSTOPS_INLINE void add_up(T (&values)[kCount]) const {
    combine(values, [](T x, T y) { return x + y; });
  }

  template <class T>
  POSTOPS_INLINE T sum(T value) const {
    T values[] = {value};
    add_up(values);
    return values[0];
  }

  // No value may be NaN.
  template <class T>
  POSTOPS_INLINE T largest(T value) const {
    T values[] = {value};
    combine(values, [](T x, T y) { return x > y ? x : y; });
    return values[0];
  }

  const int lanes;
  const int level;  // the team's place in its block
  const int lane;
  const int64_t number;  // the team's place in the grid

 private:
  template <class T, int kCount, class Combine>
  POSTOPS_INLINE void combine(T (&values)[kCount], Combine combined) const {
    static_assert(kCount <= 2);
    POSTOPS_UNROLL
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      if (distance >= lanes) continue;
      POSTOPS_UNROLL
      for (int i = 0; i < kCount; ++i) {
        values[i] = combined(values[i], __shfl_xor_sync(0xffffffffu, values[i], distance));
      }
    }
    if (lanes <= kWarpSize) return;
    const int warps = lanes / kWarpSize;
    T* of_warps = shared<T>() + level * warps * kCount;
    POSTOPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (lane % kWarpSize == 0) of_warps[lane / kWarpSize * kCount + i] = values[i];
    }
    __syncthreads();
    POSTOPS_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = of_warps[i];
    for (int warp = 1; warp < warps; ++warp) {
      POSTOPS_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = combined(values[i], of_warps[warp * kCount + i]);
    }
    __syncthreads();
  }
};

// Adds up what the same lane of every team of the block holds, in packs of N. Lanes need not be a
// power of two here, and threads past the last team only help. It calls emit(column, total), where
// pack u of a lane starts at column (u * lanes + lane) * N. It needs shared memory for all values.
template <int N, class T, int kCount, class Emit>
POSTOPS_INLINE void add_up_teams(const Teams& teams, const T (&values)[kCount], Emit emit) {
  const Team team(teams);
  const int columns = kCount * teams.lanes;
  T* table = shared<T>();
  POSTOPS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (team.level >= teams.count) continue;
    table[team.level * columns + (i / N * teams.lanes + team.lane) * N + i % N] = values[i];
  }
  __syncthreads();
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    double total = table[column];  // There may be hundreds of teams.
    for (int level = 1; level < teams.count; ++level) total += table[level * columns + column];
    emit(column, T(total));
  }
  __syncthreads();
}

}  // namespace postops::cuda
