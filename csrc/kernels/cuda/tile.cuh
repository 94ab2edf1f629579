// One thread's share of a pass: U packs, equally spaced. See interpreter.cuh.
#pragma once

#include <c10/util/Exception.h>
// The generator's header needs the one above.
#include <ATen/core/PhiloxRNGEngine.h>

#include "kernels/cuda/memory.cuh"

// The simulated grid of the tests counts the work here.
#ifndef POSTOPS_ON_TILE
#define POSTOPS_ON_TILE(elements)
#endif

namespace postops::cuda {

// Where a thread's slice lies. See cut.h.
template <class Index>
struct Slice {
  Index skipped;  // the elements of earlier slices, less their first rows
  Index end;
};

template <class T, int U, class Index>
class Tile {
  static constexpr int N = kPackSize<T>;

 public:
  using Scalar = Computed<T>;
  using V = Lane<Scalar>;
  static constexpr int kCount = N * U;
  // Pack u has bits 8u to 8u + N, so that neighbouring threads' bits merge into whole bytes.
  using Bits = uint32_t;
  template <class F>
  static constexpr bool kTakes = F::kHalves || !kIsHalf<T>;

  // `start` is where the block's first thread would start if nothing were skipped. `sums` is the
  // thread's first accumulator in shared memory. The next is kThreads further.
  POSTOPS_INLINE Tile(const Arguments<Index>& arguments, Index start, Index spacing,
                      Slice<Index> slice, Scalar* sums)
      : arguments_(arguments),
        start_(start + threadIdx.x * N + slice.skipped),
        spacing_(spacing),
        end_(slice.end),
        ragged_(arguments.numel % N != 0 &&
                start + (U - 1) * spacing + kThreads * N > arguments.numel),
        sums_(sums) {
    POSTOPS_ON_TILE(kCount);
  }

  POSTOPS_INLINE void load(int index, V (&values)[kCount]) const {
    const DeviceView<Index>& view = arguments_.views[index];
    with_chains_storage(view.dtype, [&](auto stored) { load_as<decltype(stored)>(view, values); });
  }

  POSTOPS_INLINE void store(int index, const V (&values)[kCount]) const {
    const DeviceView<Index>& view = arguments_.views[index];
    with_chains_storage(view.dtype, [&](auto stored) { store_as<decltype(stored)>(view, values); });
  }

  POSTOPS_INLINE void load_input(V (&values)[kCount]) const {
    const DeviceView<Index>& view = arguments_.views[kSource];
    if constexpr (std::is_same_v<T, float>) {
      if (view.dtype == DType::i32) return load_as<int32_t>(view, values);
    }
    with_any_storage(view.dtype, [&](auto stored) { load_as<decltype(stored)>(view, values); });
  }

  POSTOPS_INLINE void store_output(int index, const V (&values)[kCount]) const {
    const DeviceView<Index>& view = arguments_.views[index];
    with_any_storage(view.dtype, [&](auto stored) { store_as<decltype(stored)>(view, values); });
  }

  POSTOPS_INLINE void load_operand(int index, V (&values)[kCount]) const {
    const DeviceView<Index>& view = arguments_.views[index];
    with_storage(view.dtype, [&](auto stored) { load_as<decltype(stored)>(view, values); });
  }

  template <bool kInForward>
  POSTOPS_INLINE void load_operand_or_mask(int index, V (&values)[kCount]) const {
    const DeviceView<Index>& view = arguments_.views[index];
    if (std::is_same_v<T, uint8_t> || view.dtype != DType::u8) return load_operand(index, values);
    Bits bits;
    if (!kInForward || view.access < Access::kBits) {
      bits = read_booleans(view);
    } else if (view.access == Access::kBits) {
      bits = merge(read_mask(static_cast<const uint8_t*>(view.data)));
    } else {
      bits = draw(view.draw);
    }
    POSTOPS_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = Scalar(get_bit(bits, i));
  }

  POSTOPS_INLINE void store_operand_grad(int index, const V (&values)[kCount]) const {
    const DeviceView<Index>& view = arguments_.views[index];
    if (view.access >= Access::kSum) return accumulate(view, values);
    with_storage(view.dtype, [&](auto stored) { store_as<decltype(stored)>(view, values); });
  }

  // A 16-bit kernel rounds to its own dtype only.
  static POSTOPS_INLINE void round([[maybe_unused]] Rounding rounding,
                                   [[maybe_unused]] V (&values)[kCount]) {
    if constexpr (kIsHalf<T>) {
      if (rounding != Rounding::none) round_to<T>(values);
    } else {
      round_values(rounding, values);
    }
  }

  static POSTOPS_INLINE void set_bit(Bits& bits, int i, bool bit) {
    if (bit) bits |= 1u << (i / N * 8 + i % N);
  }
  static POSTOPS_INLINE bool get_bit(Bits bits, int i) {
    return bits & (1u << (i / N * 8 + i % N));
  }

  // The whole warp must arrive here.
  POSTOPS_INLINE void store_mask(int plane, Bits bits) const {
    bits <<= start_ % 8;
    POSTOPS_UNROLL
    for (int distance = 1; distance < 8 / N; distance *= 2) {
      bits |= __shfl_xor_sync(0xffffffffu, bits, distance);
    }
    if (start_ % 8 != 0) return;
    uint8_t* bytes = plane_of(plane);
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      if (exists(u)) write(bytes + first(u) / 8, uint8_t(bits >> 8 * u));
    }
  }

  // Widening a 16-bit gradient waits for it, and each step would then wait again for its mask. So
  // the planes that backward meets first are asked for along with the gradient, and held.
  POSTOPS_INLINE void load_gradient(V (&values)[kCount]) {
    if constexpr (kIsHalf<T>) {
      MaskBytes bytes[kHeldPlanes] = {};
      POSTOPS_UNROLL
      for (int i = 0; i < kHeldPlanes; ++i) {
        if (i < arguments_.mask_planes)
          bytes[i] = read_mask(plane_of(arguments_.mask_planes - 1 - i));
      }
      load(kSource, values);
      POSTOPS_UNROLL
      for (int i = 0; i < kHeldPlanes; ++i) held_[i] = opaque(merge(bytes[i]));
    } else {
      load(kSource, values);
    }
  }

  POSTOPS_INLINE Bits load_mask(int plane) const {
    const int from_last = arguments_.mask_planes - 1 - plane;
    if (kIsHalf<T> && from_last < kHeldPlanes) return from_last == 0 ? held_[0] : held_[1];
    return merge(read_mask(plane_of(plane)));
  }

  // Steps load their operands one after another. Asking for all at once overlaps the waits.
  POSTOPS_INLINE void prefetch_dense_views() const {
#pragma unroll 1
    for (uint32_t rest = arguments_.prefetched; rest != 0; rest &= rest - 1) {
      const T* data = static_cast<const T*>(arguments_.views[__ffs(rest) - 1].data);
      POSTOPS_UNROLL
      for (int u = 0; u < U; ++u) prefetch(data + readable(u));
    }
  }

 private:
  POSTOPS_INLINE Index first(int u) const { return opaque(start_) + u * spacing_; }
  POSTOPS_INLINE bool exists(int u) const { return first(u) < end_; }
  // Reads past the end go to element 0 instead, which is cheaper than a branch.
  POSTOPS_INLINE Index readable(int u) const { return exists(u) ? first(u) : 0; }

  POSTOPS_INLINE uint8_t* plane_of(int plane) const {
    return arguments_.masks + uint64_t(plane) * arguments_.plane_bytes;
  }

  static constexpr int kHeldPlanes = 2;

  struct MaskBytes {
    Bits of_pack[U];
  };

  POSTOPS_INLINE MaskBytes read_mask(const uint8_t* data) const {
    MaskBytes bytes;
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) bytes.of_pack[u] = read(data + readable(u) / 8);
    return bytes;
  }

  POSTOPS_INLINE Bits merge(const MaskBytes& bytes) const {
    Bits bits = 0;
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) bits |= bytes.of_pack[u] >> (N < 8 ? readable(u) % 8 : 0) << 8 * u;
    return bits;
  }

  // Unlike load_as, this has little code for the slow ways, which would double the time to compile.
  POSTOPS_INLINE Bits read_booleans(const DeviceView<Index>& view) const {
    const uint8_t* data = static_cast<const uint8_t*>(view.data);
    Bits bits = 0;
    if (view.access > Access::kUniform && !ragged_ && view.dims[0].size >= N)
      return read_booleans_of_two_rows(view, data);
    if (view.access > Access::kUniform || ragged_) {
#pragma unroll 1
      for (int i = 0; i < kCount; ++i) {
        const Index number = first(i / N) + i % N;
        Index offset[1];
        locate(view, {number < end_ ? number : 0}, offset);
        set_bit(bits, i, read(data + offset[0]));
      }
      return bits;
    }
    Index offsets[U];
    locate_packs(view, offsets);
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      if (view.access == Access::kUniform) {
        bits |= read(data + offsets[u]) ? ((1u << N) - 1) << 8 * u : 0;
      } else {
        const auto pack = read(reinterpret_cast<const Pack<uint8_t, N>*>(data + offsets[u]));
        POSTOPS_UNROLL
        for (int j = 0; j < N; ++j) set_bit(bits, u * N + j, pack.elements[j]);
      }
    }
    return bits;
  }

  // Rows that are at least a pack long give each pack two at most, so only its ends are located.
  POSTOPS_INLINE Bits read_booleans_of_two_rows(const DeviceView<Index>& view,
                                                const uint8_t* data) const {
    const Dim<Index> row = view.dims[0];
    Bits bits = 0;
#pragma unroll 1
    for (int u = 0; u < U; ++u) {
      const Index last = readable(u) + (N - 1), last_in_row = last - divide(last, row) * row.size;
      Index ends[2];
      locate(view, {readable(u), last}, ends);
      Bits of_pack = 0;
      POSTOPS_UNROLL
      for (int j = 0; j < N; ++j) {
        const Index left = N - 1 - j;
        const Index offset =
            last_in_row >= left ? ends[1] - left * row.stride : ends[0] + j * row.stride;
        of_pack |= Bits(read(data + offset) != 0) << j;
      }
      bits |= of_pack << 8 * u;
    }
    return bits;
  }

  // Element i takes word i % 4 of subsequence i / 4, as PyTorch's kernels give each thread one.
  POSTOPS_INLINE Bits draw(const Draw& state) const {
    const uint64_t seed = state.graphs_seed ? read(state.graphs_seed) : state.seed;
    const uint64_t offset = state.offset + (state.graphs_seed ? read(state.graphs_offset) : 0);
    Bits bits = 0;
#pragma unroll 1
    for (int i = 0; i < kCount; i += N < 4 ? N : 4) {
      const Index number = first(i / N) + i % N;
      at::Philox4_32 generator(seed, number / 4, offset / 4);
      Bits kept = 0;
      POSTOPS_UNROLL
      for (int j = 0; j < 4; ++j) kept |= Bits(generator() >= state.threshold) << j;
      bits |= kept >> number % 4 << (i / N * 8 + i % N);
    }
    return bits;
  }

  // The planner converts operands of any other dtype beforehand.
  template <class Function>
  static POSTOPS_INLINE void with_storage([[maybe_unused]] DType dtype, Function function) {
    if constexpr (kIsHalf<T>) {
      if (dtype == DType::f32) return function(float{});
    } else if constexpr (std::is_same_v<T, float>) {
      if (dtype == DType::bf16) return function(BFloat16{});
      if (dtype == DType::f16) return function(Float16{});
    }
    function(T{});
  }

  // A chain that changes the dtype runs on the float32 kernels. The others have one dtype to
  // handle.
  template <class Function>
  static POSTOPS_INLINE void with_chains_storage([[maybe_unused]] DType dtype, Function function) {
    if constexpr (std::is_same_v<T, float>) {
      with_storage(dtype, function);
    } else {
      function(T{});
    }
  }

  template <class Function>
  static POSTOPS_INLINE void with_any_storage(DType dtype, Function function) {
    if constexpr (std::is_same_v<T, float>) {
      if (dtype == DType::i8) return function(int8_t{});
      if (dtype == DType::u8) return function(uint8_t{});
      if (dtype == DType::i16) return function(int16_t{});
    }
    with_chains_storage(dtype, function);
  }

  POSTOPS_INLINE void locate_packs(const DeviceView<Index>& view, Index (&offsets)[U]) const {
    Index numbers[U];
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) offsets[u] = numbers[u] = readable(u);
    if (view.access != Access::kDense) locate(view, numbers, offsets);
  }

  // Calls function(i, offset, exists) for each value. Few at a time, because the slowest path sets
  // the number of registers for all.
  template <class Function>
  POSTOPS_INLINE void for_each_element(const DeviceView<Index>& view, Function function) const {
    constexpr int kBatch = N < 4 ? N : 4;
    POSTOPS_UNROLL
    for (int i = 0; i < kCount; i += kBatch) {
      const Index number = first(i / N) + i % N;
      Index numbers[kBatch], offsets[kBatch];
      POSTOPS_UNROLL
      for (int j = 0; j < kBatch; ++j) numbers[j] = number + j < end_ ? number + j : 0;
      locate(view, numbers, offsets);
      POSTOPS_UNROLL
      for (int j = 0; j < kBatch; ++j) function(i + j, offsets[j], number + j < end_);
    }
  }

  template <class S>
  POSTOPS_INLINE void load_as(const DeviceView<Index>& view, V (&values)[kCount]) const {
    const S* data = static_cast<const S*>(view.data);
    if (view.access == Access::kScattered || ragged_) {
      return for_each_element(
          view, [&](int i, Index offset, bool) { values[i] = widen(read(data + offset)); });
    }
    Index offsets[U];
    locate_packs(view, offsets);
    if (view.access <= Access::kWide) {
      POSTOPS_UNROLL
      for (int u = 0; u < U; ++u) read_pack<N>(data + offsets[u], values + u * N);
    } else if (view.access == Access::kUniform) {
      POSTOPS_UNROLL
      for (int u = 0; u < U; ++u) {
        const V value = widen(read(data + offsets[u]));
        POSTOPS_UNROLL
        for (int j = 0; j < N; ++j) values[u * N + j] = value;
      }
    } else {
      load_two_values(view, data, offsets, values);
    }
  }

  template <class S>
  POSTOPS_INLINE void load_two_values(const DeviceView<Index>& view, const S* data,
                                      const Index (&offsets)[U], V (&values)[kCount]) const {
    Index ends[U], end_offsets[U];
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) ends[u] = readable(u) + (N - 1);
    locate(view, ends, end_offsets);
    const Dim<Index> run = view.dims[0];
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      const V before = widen(read(data + offsets[u]));
      const V after = widen(read(data + end_offsets[u]));
      const Index end_in_run = ends[u] - divide(ends[u], run) * run.size;
      POSTOPS_UNROLL
      for (int j = 0; j < N; ++j) {
        values[u * N + j] = select(end_in_run >= Index(N - 1 - j), after, before);
      }
    }
  }

  template <class S>
  POSTOPS_INLINE void store_as(const DeviceView<Index>& view, const V (&values)[kCount]) const {
    S* data = static_cast<S*>(view.data);
    if (view.access > Access::kWide || ragged_) {
      return for_each_element(view, [&](int i, Index offset, bool exists) {
        if (exists) write(data + offset, narrow<S>(values[i].native));
      });
    }
    Index offsets[U];
    locate_packs(view, offsets);
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      if (exists(u)) write_pack<N>(data + offsets[u], values + u * N);
    }
  }

  POSTOPS_INLINE void accumulate(const DeviceView<Index>& view, const V (&values)[kCount]) const {
    Scalar column[N] = {};
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      if (ragged_) {
        const Index number = first(u);
        POSTOPS_UNROLL
        for (int j = 0; j < N; ++j) {
          if (number + j < end_) column[j] += values[u * N + j].native;
        }
      } else if (exists(u)) {
        POSTOPS_UNROLL
        for (int j = 0; j < N; ++j) column[j] += values[u * N + j].native;
      }
    }
    Scalar* sums = sums_ + view.first_sum * kThreads;
    if (view.access == Access::kPackSum) {
      POSTOPS_UNROLL
      for (int j = 1; j < N; ++j) column[0] += column[j];
      sums[0] += column[0];
    } else {
      POSTOPS_UNROLL
      for (int j = 0; j < N; ++j) sums[j * kThreads] += column[j];
    }
  }

  const Arguments<Index>& arguments_;
  Index start_;
  Index spacing_;
  Index end_;
  bool ragged_;  // one of the block's packs may be cut short; then there is only one slice
  Scalar* sums_;
  Bits held_[kHeldPlanes] = {};  // the last plane first
};

}  // namespace postops::cuda
