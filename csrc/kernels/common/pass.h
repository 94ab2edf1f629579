// One trip over memory, as the planner hands it to an engine. Plain data, free of ATen.
//
// Elements are numbered in the memory order of the chain's result. Each tensor has its own map
// from that number to an address, and masks hold element i at bit i % 8 of byte i / 8.
#pragma once

#include "kernels/common/step_table.h"

namespace postops {

// Longer chains are split. These limits keep a CUDA launch's arguments under 4 KB.
constexpr int kMaxPassSteps = 12;
constexpr int kMaxPassOperands = 4;
constexpr int kMaxDims = 6;
// Source, result, and for each operand itself, its gradient and a snapshot, plus one more. The
// last two leave a normalisation room on a GPU.
constexpr int kMaxViews = 3 + 3 * kMaxPassOperands + 2;

// Dimensions innermost first, with strides in elements. The pattern repeats after its last
// dimension, so outer broadcast dimensions are left out and a single value has rank 0.
struct Layout {
  int rank = 0;
  int64_t size[kMaxDims];
  int64_t stride[kMaxDims];
};

// On a GPU, a dropout's mask may be a plane of mask bits, or be drawn in the pass.
enum class Holds : uint8_t { values, bits, draws };

struct View {
  void* data;
  DType dtype;
  bool written;
  bool summed;  // a broadcast operand's gradient, which the engine adds up
  Layout layout;
  Holds holds = Holds::values;
  uint32_t threshold = 0;  // An element is kept if its 32 random bits are at least this.
};

// A parameter, already in the type that the chain computes in.
union Parameter {
  float f32;
  double f64;
  int64_t whole;

  template <class T>
  POSTOPS_INLINE T as() const {
    if constexpr (std::is_same_v<T, float>) {
      return f32;
    } else if constexpr (std::is_same_v<T, double>) {
      return f64;
    } else {
      return T(whole);
    }
  }
};

constexpr int8_t kNone = -1;

struct Instruction {
  Code code;
  bool saturate = false;
  int8_t operand = kNone;  // a view; without one, a binary step takes `a`
  int8_t mask = kNone;     // the first of the step's mask planes
  // Forward stores the entering value in this view. Backward loads it from there, as it entered
  // step `replay_from`, and recomputes up to this step.
  int8_t snapshot = kNone;
  int8_t replay_from = 0;
  bool from_output = false;  // the snapshot is this step's result
  bool grad_reads_operand = false;
  int8_t operand_grad = kNone;  // a view
  // For the value that enters the step, before any snapshot, and for that value's gradient.
  Rounding value_rounding = Rounding::none, grad_rounding = Rounding::none;
  Parameter a, b;
};

// View 0 is the input, or the incoming gradient.
constexpr int kSource = 0;

struct Program {
  int8_t first = 0;  // backward stops after this step
  int8_t count = 0;
  int8_t result = kNone;  // the view of the output, or of the input's gradient
  Instruction steps[kMaxPassSteps];
};

struct Pass {
  Program program;
  // What the engine specialises on. The source, the result and the snapshots have this dtype. But
  // under f32 they may be 16-bit floats, and forward's source and result may be i8, u8, i16 or i32.
  DType dtype;
  int64_t numel = 0;
  uint8_t* masks = nullptr;
  int mask_planes = 0;
  int64_t plane_bytes = 0;
  bool result_is_read_at_once = false;  // so it should stay in the cache
  int view_count = 0;
  View views[kMaxViews];
};

// The rest is host code. It is static so that no copy built for one instruction set serves another.

static inline bool is_costly(const Program& program) {
  for (int k = 0; k < program.count; ++k) {
    if (traits_of(program.steps[k].code).cost == Cost::high) return true;
  }
  return false;
}

// The number of elements after which the layout repeats.
static inline int64_t period_of(const Layout& layout) {
  int64_t period = 1;
  for (int d = 0; d < layout.rank; ++d) period *= layout.size[d];
  return period;
}

// The number of elements from the first address to just past the last.
static inline int64_t extent_of(const Layout& layout) {
  int64_t extent = 1;
  for (int d = 0; d < layout.rank; ++d) extent += (layout.size[d] - 1) * layout.stride[d];
  return extent;
}

// A pass that writes the first `length` elements of a view side by side into `table`. That stands
// in for the view afterwards, if `length` is a whole number of its periods.
static inline Pass tabulate(View& view, int64_t length, void* table, DType dtype) {
  Pass pass;
  pass.dtype = view.dtype;
  pass.numel = length;
  pass.view_count = 2;
  pass.views[kSource] = view;
  view = {table, dtype, false, false, {1, {length}, {1}}};
  pass.program.result = 1;
  pass.views[1] = view;
  pass.views[1].written = true;
  return pass;
}

}  // namespace postops
