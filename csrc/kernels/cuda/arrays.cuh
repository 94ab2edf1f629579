// Loads and stores whose dtype is known only at run time, so that few kernels serve all dtypes.
#pragma once

#include <initializer_list>

#include "kernels/common/norm_work.h"
#include "kernels/cuda/memory.cuh"

namespace postops::cuda {

// A pack has this many elements, so a warp reads whole sectors in any dtype. Arrays that are not
// aligned to it run on kernels with packs of one.
constexpr int kWidePack = 4;

inline bool are_aligned(std::initializer_list<Array> arrays) {
  for (const Array& array : arrays) {
    const size_t bytes = array.dtype == DType::f64 ? 16 : kWidePack * element_bytes(array.dtype);
    if (reinterpret_cast<uintptr_t>(array.data) % bytes != 0) return false;
  }
  return true;
}

template <int N>
using PackSize = std::integral_constant<int, N>;

// Calls function(a number of the computed type, the size of a pack), for choosing a kernel.
template <class Function>
void with_kernel_types(DType dtype, bool is_wide, Function function) {
  const auto with_pack = [&](auto number) {
    is_wide ? function(number, PackSize<kWidePack>{}) : function(number, PackSize<1>{});
  };
  dtype == DType::f64 ? with_pack(double{}) : with_pack(float{});
}

// T is the computed type.
template <class T, class Function>
POSTOPS_INLINE void with_storage([[maybe_unused]] DType dtype, Function function) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::bf16) return function(BFloat16{});
    if (dtype == DType::f16) return function(Float16{});
  }
  function(T{});
}

template <class T>
POSTOPS_INLINE T read_element(const Array& array, int64_t index) {
  T value;
  with_storage<T>(array.dtype, [&](auto stored) {
    value = widen(read(static_cast<const decltype(stored)*>(array.data) + index));
  });
  return value;
}

template <class T>
POSTOPS_INLINE void write_element(const Array& array, int64_t index, T value) {
  with_storage<T>(array.dtype, [&](auto stored) {
    using S = decltype(stored);
    write(static_cast<S*>(array.data) + index, narrow<S>(value));
  });
}

// The whole grid copies `count` elements, if `to` is present.
template <class T>
POSTOPS_INLINE void copy_elements(const Array& from, const Array& to, int64_t count) {
  if (!to.data) return;
  const int64_t threads = int64_t(gridDim.x) * blockDim.x;
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += threads) {
    write_element(to, i, read_element<T>(from, i));
  }
}

// A thread's U packs of N elements, of which the first `present` exist.
template <int N, int U>
struct Packs {
  int64_t first, step;
  int present;

  POSTOPS_INLINE bool has(int u) const { return u < present; }
  POSTOPS_INLINE int64_t at(int u) const { return first + u * step; }
  // For a thread that takes U packs at a time, and counts all that are left as present.
  POSTOPS_INLINE Packs next() const { return {at(U), step, present - U}; }
  POSTOPS_INLINE Packs moved(int64_t by) const { return {first + by, step, present}; }

  // Those that start at `first` and stay below `end`.
  static POSTOPS_INLINE Packs within(int64_t first, int step, int64_t end) {
    const int64_t left = end - first;
    const bool is_whole = left > int64_t(U - 1) * step;
    return {first, step, is_whole ? U : left <= 0 ? 0 : (int(left) + step - 1) / step};
  }

  // Calls function(i) for each value that exists.
  template <class Function>
  POSTOPS_INLINE void for_each(Function function) const {
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      if (!has(u)) continue;
      POSTOPS_UNROLL
      for (int j = 0; j < N; ++j) function(u * N + j);
    }
  }
};

// Loads that are on their way. Nothing waits for them before unpack(), so a thread can ask for
// several arrays at once. A pack that does not exist gives zeros.
template <class T, int N, int U>
class Fetched {
  using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

 public:
  POSTOPS_INLINE Fetched(const Array& array, const Packs<N, U>& packs) : dtype_(array.dtype) {
    if (sizeof(T) == 8 || dtype_ == DType::f32) {
      fetch<Word, N>(static_cast<const Word*>(array.data), packs);
    } else if constexpr (N == 1) {
      fetch<uint16_t, 1>(static_cast<const uint16_t*>(array.data), packs);
    } else {
      fetch<uint32_t, N / 2>(static_cast<const uint16_t*>(array.data), packs);
    }
  }

  POSTOPS_INLINE void unpack(Lane<T> (&values)[N * U]) const {
    with_storage<T>(dtype_, [&](auto stored) {
      using S = decltype(stored);
      POSTOPS_UNROLL
      for (int i = 0; i < N * U; ++i) {
        if constexpr (kIsHalf<S>) {
          values[i] = widen_half<S>(words_[i / N * N + i % N / 2], /*is_high=*/i % N % 2);
        } else {
          memcpy(&values[i].native, &words_[i], sizeof(T));
        }
      }
    });
  }

 private:
  template <class Part, int kParts, class Element>
  POSTOPS_INLINE void fetch(const Element* data, const Packs<N, U>& packs) {
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      if (!packs.has(u)) continue;
      const auto pack = read(reinterpret_cast<const Pack<Part, kParts>*>(data + packs.at(u)));
      POSTOPS_UNROLL
      for (int j = 0; j < kParts; ++j) words_[u * N + j] = pack.elements[j];
    }
  }

  DType dtype_;
  Word words_[N * U] = {};
};

template <class T, int N, int U>
POSTOPS_INLINE void load(const Array& array, const Packs<N, U>& packs, Lane<T> (&values)[N * U]) {
  Fetched<T, N, U>(array, packs).unpack(values);
}

// Calls function(i, element) for each value that exists. It takes fewer registers than a load, and
// suits a parameter, which is in the cache.
template <class T, int N, int U, class Function>
POSTOPS_INLINE void for_each_element(const Array& array, const Packs<N, U>& packs,
                                     Function function) {
  with_storage<T>(array.dtype, [&](auto stored) {
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      if (!packs.has(u)) continue;
      Lane<T> elements[N];
      read_pack<N>(static_cast<const decltype(stored)*>(array.data) + packs.at(u), elements);
      POSTOPS_UNROLL
      for (int j = 0; j < N; ++j) function(u * N + j, elements[j]);
    }
  });
}

// As one integer, since after a branch nvcc would store a struct word by word.
template <int N, class S, class V>
POSTOPS_INLINE void write_whole_pack(S* address, const V* values) {
  if constexpr (N != kWidePack || N * sizeof(S) > 16) {
    write_pack<N>(address, values);
  } else {
    Pack<S, N> pack;
    pack.pack(values);
    std::conditional_t<sizeof(pack) == 8, uint64_t, unsigned __int128> whole;
    static_assert(sizeof(whole) == sizeof(pack));
    memcpy(&whole, &pack, sizeof(pack));
    write(reinterpret_cast<decltype(whole)*>(address), whole);
  }
}

template <class T, int N, int U>
POSTOPS_INLINE void store(const Array& array, const Packs<N, U>& packs,
                          const Lane<T> (&values)[N * U]) {
  with_storage<T>(array.dtype, [&](auto stored) {
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      if (!packs.has(u)) continue;
      write_whole_pack<N>(static_cast<decltype(stored)*>(array.data) + packs.at(u), values + u * N);
    }
  });
}

// Brings the packs into the L2 cache.
template <class T, int N, int U>
POSTOPS_INLINE void prefetch(const Array& array, const Packs<N, U>& packs) {
  const int bytes = sizeof(T) == 4 && array.dtype != DType::f32 ? 2 : sizeof(T);
  POSTOPS_UNROLL
  for (int u = 0; u < U; ++u) {
    if (packs.has(u)) prefetch(static_cast<const char*>(array.data) + packs.at(u) * bytes);
  }
}

}  // namespace postops::cuda
