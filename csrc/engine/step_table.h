// The list of steps, with every trait that does not follow from a formula. Python reads it too.
#pragma once

#include "engine/conversions.h"
#include "engine/derivatives.h"
#include "engine/formulas.h"

namespace postops {

// Beside moving the element. A `high` cost, as of a division or an exponential, gets threads
// sooner.
enum class Cost : uint8_t { low, high };

// The second derivative in PyTorch's graph. Where it is `zero`, a gradient penalty still reaches
// what lies upstream, and gives it zeros. Where it is `absent`, the penalty does not go that way.
enum class Curvature : uint8_t { absent, zero, nonzero };

// What Inductor's CPU code for the step is slow at, so that a compiled graph keeps our kernels:
// saving the `booleans` that stand for our masks, the `forward` pass alone, or both passes.
enum class Inductor : uint8_t { fast, booleans, forward, always };

// How `backend="postops"` finds the step. With the last three, it takes PyTorch's function of the
// same name and arguments: `chained` only beside another step, `alone` without one too, and
// `alone32` likewise except in float64 on the CPU. `custom` leaves it to match/patterns.py.
enum class Backend : uint8_t { custom, chained, alone, alone32 };

// Exported programs hold the codes: add new ones, and never renumber or reuse one. `function` is
// the one in torch_postops.steps that makes the step.
// clang-format off
#define POSTOPS_STEPS(STEP) \
  /* code, name, function, formula, Cost, Curvature, Inductor, Backend */ \
  STEP(1,  relu,            relu,          Relu,            low,  zero,    booleans, chained) \
  STEP(2,  relu6,           relu6,         Clamp,           low,  zero,    booleans, chained) \
  STEP(3,  leaky_relu,      leaky_relu,    LeakyRelu,       low,  zero,    booleans, alone) \
  STEP(4,  elu,             elu,           Elu,             high, nonzero, fast,     alone32) \
  STEP(5,  hardtanh,        hardtanh,      Clamp,           low,  zero,    booleans, chained) \
  STEP(6,  hardswish,       hardswish,     Hardswish,       high, nonzero, fast,     chained) \
  STEP(7,  hardsigmoid,     hardsigmoid,   Hardsigmoid,     low,  zero,    booleans, chained) \
  STEP(8,  gelu,            gelu,          Gelu,            high, nonzero, fast,     alone) \
  STEP(9,  gelu_tanh,       gelu,          GeluTanh,        high, nonzero, always,   alone) \
  STEP(10, silu,            silu,          Silu,            high, nonzero, fast,     alone32) \
  STEP(11, mish,            mish,          Mish,            high, nonzero, always,   alone) \
  STEP(12, softplus,        softplus,      Softplus,        high, nonzero, fast,     alone32) \
  STEP(13, sigmoid,         sigmoid,       Sigmoid,         high, nonzero, fast,     alone32) \
  STEP(14, tanh,            tanh,          Tanh,            high, nonzero, forward,  alone32) \
  STEP(15, abs,             abs,           Abs,             low,  zero,    fast,     chained) \
  STEP(16, square,          square,        Square,          low,  nonzero, fast,     chained) \
  STEP(17, sqrt,            sqrt,          Sqrt,            high, nonzero, fast,     chained) \
  STEP(18, exp,             exp,           Exp,             high, nonzero, fast,     chained) \
  STEP(19, log,             log,           Log,             high, nonzero, fast,     chained) \
  STEP(20, clamp,           clamp,         Clamp,           low,  absent,  booleans, chained) \
  STEP(21, clamp_min,       clamp,         ClampMin,        low,  absent,  booleans, chained) \
  STEP(22, clamp_max,       clamp,         ClampMax,        low,  absent,  booleans, chained) \
  STEP(23, swish,           swish,         Swish,           high, nonzero, fast,     custom) \
  STEP(24, add,             add,           Add,             low,  absent,  fast,     custom) \
  STEP(25, sub,             sub,           Sub,             low,  absent,  fast,     custom) \
  STEP(26, sub_reverse,     sub,           SubReverse,      low,  absent,  fast,     custom) \
  STEP(27, mul,             mul,           Mul,             low,  absent,  fast,     custom) \
  STEP(28, div,             div,           Div,             high, absent,  fast,     custom) \
  STEP(29, div_reverse,     div,           DivReverse,      high, nonzero, fast,     custom) \
  STEP(30, minimum,         minimum,       Minimum,         low,  absent,  fast,     custom) \
  STEP(31, maximum,         maximum,       Maximum,         low,  absent,  fast,     custom) \
  STEP(32, prelu,           prelu,         Prelu,           low,  zero,    fast,     custom) \
  STEP(33, prelu_reverse,   prelu,         PreluReverse,    low,  zero,    fast,     custom) \
  STEP(34, masked_fill,     masked_fill,   MaskedFill,      low,  absent,  fast,     custom) \
  STEP(35, dropout,         dropout,       Dropout,         low,  absent,  fast,     custom) \
  STEP(36, parabola,        tanh,          Parabola,        low,  nonzero, fast,     custom) \
  STEP(37, silu_slope,      silu,          Slope<Silu>,     high, nonzero, fast,     custom) \
  STEP(38, silu_bend,       silu,          Bend<Silu>,      high, nonzero, fast,     custom) \
  STEP(39, gelu_slope,      gelu,          Slope<Gelu>,     high, nonzero, fast,     custom) \
  STEP(40, gelu_bend,       gelu,          Bend<Gelu>,      high, nonzero, fast,     custom) \
  STEP(41, gelu_tanh_slope, gelu,          Slope<GeluTanh>, high, nonzero, fast,     custom) \
  STEP(42, gelu_tanh_bend,  gelu,          Bend<GeluTanh>,  high, nonzero, fast,     custom) \
  STEP(43, round,           round,         Round,           low,  absent,  fast,     custom) \
  STEP(44, to_levels,       quantize,      ToLevels,        low,  absent,  fast,     custom) \
  STEP(45, shift_levels,    fake_quantize, ShiftLevels,     low,  absent,  fast,     custom) \
  STEP(46, bound_levels,    fake_quantize, BoundLevels,     low,  absent,  fast,     custom) \
  STEP(47, from_levels,     dequantize,    FromLevels,      low,  absent,  fast,     custom) \
  STEP(48, dequantize,      dequantize,    Dequantize,      low,  absent,  fast,     custom) \
  STEP(49, to_int8,         quantize,      ToInt8,          low,  absent,  fast,     custom) \
  STEP(50, to_uint8,        quantize,      ToUint8,         low,  absent,  fast,     custom) \
  STEP(51, to_int16,        quantize,      ToInt16,         low,  absent,  fast,     custom) \
  STEP(52, to_float32,      to,            To<DType::f32>,  low,  absent,  fast,     custom) \
  STEP(53, to_float64,      to,            To<DType::f64>,  low,  absent,  fast,     custom) \
  STEP(54, to_float16,      to,            To<DType::f16>,  low,  absent,  fast,     custom) \
  STEP(55, to_bfloat16,     to,            To<DType::bf16>, low,  absent,  fast,     custom) \
  STEP(56, elu_slope,       elu,           Slope<Elu>,      high, nonzero, fast,     custom) \
  STEP(57, hardswish_slope, hardswish,     Slope<Hardswish>, low, nonzero, fast,     custom) \
  STEP(58, softplus_slope,  softplus,      Slope<Softplus>, high, nonzero, fast,     custom)
// clang-format on

enum class Code : uint8_t {
#define POSTOPS_ENUMERATOR(code, name, ...) name = code,
  POSTOPS_STEPS(POSTOPS_ENUMERATOR)
#undef POSTOPS_ENUMERATOR
};

// A row of the table with its formula's constants, for use at run time.
struct Traits {
  Code code;
  const char *name, *function;
  Cost cost;
  Curvature curvature;
  Inductor inductor;
  Backend backend;
  Role role;
  DType result;
  bool binary, takes_mask, integers, halves, saturates, from_output, exact_value, exact_grad;
  int mask_bits;
  unsigned grad_reads, operand_grad_reads;
};

// In the order of the codes, which count from 1.
inline constexpr Traits kStepTraits[] = {
#define POSTOPS_ROW(code, name, function, F, cost, curvature, inductor, backend) \
  {Code::name,                                                                   \
   #name,                                                                        \
   #function,                                                                    \
   Cost::cost,                                                                   \
   Curvature::curvature,                                                         \
   Inductor::inductor,                                                           \
   Backend::backend,                                                             \
   F::kRole,                                                                     \
   F::kResult,                                                                   \
   F::kBinary,                                                                   \
   F::kTakesMask,                                                                \
   F::kIntegers,                                                                 \
   F::kHalves,                                                                   \
   F::kSaturates,                                                                \
   F::kFromOutput,                                                               \
   F::kExactValue,                                                               \
   F::kExactGrad,                                                                \
   F::kMaskBits,                                                                 \
   F::kGradReads,                                                                \
   F::kOperandGradReads},
    POSTOPS_STEPS(POSTOPS_ROW)
#undef POSTOPS_ROW
};
constexpr int kLastCode = sizeof(kStepTraits) / sizeof(Traits);

static constexpr const Traits& traits_of(Code code) { return kStepTraits[int(code) - 1]; }

#define POSTOPS_CHECK_ORDER(number, name, ...) \
  static_assert(traits_of(Code::name).code == Code::name, #name " must have the next code");
POSTOPS_STEPS(POSTOPS_CHECK_ORDER)
#undef POSTOPS_CHECK_ORDER

// Calls `visitor` with an instance of the step's formula.
template <class Visitor>
POSTOPS_INLINE void visit(Code code, Visitor&& visitor) {
  switch (code) {
#define POSTOPS_CASE(code, name, function, F, ...) \
  case Code::name:                                 \
    return visitor(F{});
    POSTOPS_STEPS(POSTOPS_CASE)
#undef POSTOPS_CASE
  }
  __builtin_unreachable();
}

}  // namespace postops
