// The table of steps as an enumeration, and with every trait for use at run time. Python reads it
// too.
#pragma once

#include "kernels/common/conversions.h"
#include "kernels/common/derivatives.h"
#include "kernels/common/formulas.h"
#include "torch_postops/step_list.h"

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
// `alone32` likewise except in float64 on the CPU. `custom` leaves it to chains/patterns.py.
enum class Backend : uint8_t { custom, chained, alone, alone32 };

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
#define POSTOPS_ROW(code, name, function, F, cost, curvature, inductor, backend, ...) \
  {Code::name,                                                                        \
   #name,                                                                             \
   #function,                                                                         \
   Cost::cost,                                                                        \
   Curvature::curvature,                                                              \
   Inductor::inductor,                                                                \
   Backend::backend,                                                                  \
   F::kRole,                                                                          \
   F::kResult,                                                                        \
   F::kBinary,                                                                        \
   F::kTakesMask,                                                                     \
   F::kIntegers,                                                                      \
   F::kHalves,                                                                        \
   F::kSaturates,                                                                     \
   F::kFromOutput,                                                                    \
   F::kExactValue,                                                                    \
   F::kExactGrad,                                                                     \
   F::kMaskBits,                                                                      \
   F::kGradReads,                                                                     \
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
