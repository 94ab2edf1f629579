// The arguments of a CUDA kernel. They travel by value, so a launch copies and waits for nothing.
#pragma once

#include "kernels/common/pass.h"

struct CUstream_st;

namespace postops::cuda {

constexpr int kThreads = 128;

enum class Kernel { kForward, kBackwardFromMasks, kBackwardFromValues };

// A pack is 16 bytes of the input.
template <class T>
constexpr int kPackSize = 16 / sizeof(T);

// A thread takes several packs, to pay for the switch over steps, as far as registers allow.
template <class T, Kernel kKernel>
constexpr int kPacks = sizeof(T) >= 4                                                    ? 4
                       : std::is_integral_v<T> || kKernel == Kernel::kBackwardFromValues ? sizeof(T)
                                                                                         : 4;

// How a pack of a view is reached, fastest first.
enum class Access : uint8_t {
  kDense,      // one wide access, at the element's own number
  kWide,       // one wide access
  kUniform,    // one value fills the pack
  kTwoValues,  // runs of equal values are at least a pack long
  kScattered,  // element by element
  kBits,       // a plane of mask bits
  kDrawn,      // from the generator
  kSum,        // added to the thread's partial sums, one for each position in the pack
  kPackSum,    // likewise, where a whole pack belongs to one sum
};

// Division by `size` is a multiplication and a shift (Granlund and Montgomery, 1994).
template <class Index>
struct alignas(16) Dim {
  Index size, stride, multiplier;
  uint32_t shift;
};

// A state of PyTorch's generator. A CUDA graph writes a new one before each replay, so during a
// capture the seed and a part of the offset lie in device memory.
struct Draw {
  uint64_t seed, offset;
  const int64_t *graphs_seed, *graphs_offset;
  uint32_t threshold;
};

template <class Index>
struct DeviceView {
  void* data;  // of a sum: its partials
  DType dtype;
  Access access;
  uint8_t rank;
  uint16_t first_sum;  // of a sum: its place among the thread's accumulators
  union {
    Dim<Index> dims[kMaxDims];
    Draw draw;
  };
};

template <class Index>
struct Arguments {
  Program program;
  Index numel;
  Index plane_bytes;
  uint8_t* masks;
  // See cut.h. All 0 without sums.
  Index columns;  // in all slices together
  Index slice_length;
  Dim<Index> row;
  uint32_t prefetched;  // a bit for each view that is read whole, in the dtype of the input
  uint8_t mask_planes;
  uint8_t view_count;
  uint8_t sums_per_thread;
  DeviceView<Index> views[kMaxViews];
};
static_assert(sizeof(Arguments<uint64_t>) <= 4096);

struct Grid {
  unsigned blocks;
  unsigned shared_bytes;
  CUstream_st* stream;
};

// 16-bit floats, by name only: host code need not include the toolkit's headers.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Defined in kernels.cuh, and instantiated by one .cu file for each dtype.
template <class T, Kernel kKernel, class Index>
void launch(const Arguments<Index>& arguments, const Grid& grid);

}  // namespace postops::cuda
