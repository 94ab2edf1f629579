// A chain as the operators receive it, and as they read it.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/common/pass.h"

namespace postops {

// The schemas' encoding, which exported programs hold. For each step, `codes` has
//   [code, flags, dim, first as an integer, second as an integer]
// and `numbers` has [first, second]. `first` is a binary step's operand, unless that is a tensor.
constexpr size_t kCodesPerStep = 5;
constexpr size_t kNumbersPerStep = 2;

enum Flags : int64_t {
  kTensorOperand = 1,  // the next of `operands`
  kHasDim = 2,
  kSaturate = 4,
  kFirstIsInteger = 8,
  kSecondIsInteger = 16,
  // The backend sets these where eager PyTorch would hold the step's input in 16 bits.
  kFromFloat16 = 32,
  kFromBFloat16 = 64,
  kRoundsNumbers = 128,  // to the same 16 bits
  kAllFlags = 255,
};

// Each of a chain's 32 entries may stand for five steps, as `fake_quantize` does.
constexpr size_t kMaxEntries = 32;
constexpr size_t kMaxSteps = 5 * kMaxEntries;

struct Encoded {
  at::IntArrayRef codes;
  at::ArrayRef<double> numbers;
};

struct Number {
  double real;
  std::optional<int64_t> whole;  // the same number, where it is exactly an int64
};

struct Step {
  Code code;
  bool saturate;
  int operand;  // an index into the operands, or kNone
  std::optional<int64_t> dim;
  Number first, second;
  Rounding rounding = Rounding::none;  // of the value that enters the step, and of its gradient

  const Traits& traits() const { return traits_of(code); }
};

// A dropout's operand is a boolean mask, or one of these.

// The rate at which a GPU's pass is to draw the mask, as a float64 CPU tensor of rank 0.
inline bool is_rate(const Step& step, const at::Tensor& operand) {
  return step.code == Code::dropout && operand.scalar_type() == at::kDouble;
}

// The plane of mask bits that an earlier pass wrote, for a result with the same memory order.
inline bool is_mask_bits(const Step& step, const at::Tensor& operand) {
  return step.code == Code::dropout && operand.scalar_type() == at::kByte;
}

using Chain = c10::SmallVector<Step, kMaxPassSteps>;

// Refuses a malformed encoding. `op` names the operator in messages.
C10_EXPORT Chain decode(const char* op, Encoded encoded, size_t operand_count);

inline bool fits_one_pass(size_t steps, size_t operands) {
  return steps <= kMaxPassSteps && operands <= kMaxPassOperands;
}

// Also refuses a chain that does not fit one pass.
C10_EXPORT Chain decode_one_pass(Encoded encoded, size_t operand_count);

// Some steps of a longer chain, which fit one pass.
struct ChainPiece {
  Chain steps;
  Encoded encoded;
  size_t first_operand, operand_count;

  at::TensorList operands_among(at::TensorList all) const {
    return all.slice(first_operand, operand_count);
  }
};

// It leaves out the steps before `begin`.
std::vector<ChainPiece> cut_into_passes(const Chain& chain, Encoded encoded, size_t begin = 0);

// A size that depends on data counts as different, since nothing can be asked about it.
inline bool known_equal(const c10::SymInt& x, const c10::SymInt& y) {
  // SymInt's own comparisons are calls into another library.
  if (!x.is_heap_allocated() && !y.is_heap_allocated()) {
    return x.as_int_unchecked() == y.as_int_unchecked();
  }
  return TORCH_GUARD_OR_FALSE(x.sym_eq(y));
}

// How a tensor lies over the input's dimensions.
struct Placement {
  int64_t rank;
  int64_t first_dim;  // the input's dimension that the tensor's first one lies along
  uint64_t varies;    // a bit for each of the input's dimensions where the tensor's size is not 1

  bool varies_along(int64_t dim) const { return varies >> dim & 1; }
};

constexpr int64_t kMaxRank = 64;

// `dim` and the shapes must have passed check_chain().
Placement place(const at::Tensor& tensor, int64_t input_rank, std::optional<int64_t> dim = {});

// A view of the step's operand that broadcasts to the input by PyTorch's own rules.
at::Tensor aligned(const at::Tensor& operand, const Placement& placement, int64_t input_rank);

// The four floating dtypes that chains take.
inline bool is_floating(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
         dtype == at::kDouble;
}

inline at::ScalarType computed_type(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 ? at::kFloat : dtype;
}

inline at::ScalarType scalar_type_of(DType dtype) {
  constexpr at::ScalarType kTypes[] = {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kChar,
                                       at::kShort, at::kInt,    at::kLong, at::kByte};
  return kTypes[int(dtype)];
}

inline at::ScalarType scalar_type_of(Rounding rounding) {
  constexpr at::ScalarType kTypes[] = {at::kFloat, at::kHalf, at::kBFloat16};
  return kTypes[int(rounding)];
}

inline Rounding rounding_to(at::ScalarType dtype) {
  return dtype == at::kHalf       ? Rounding::f16
         : dtype == at::kBFloat16 ? Rounding::bf16
                                  : Rounding::none;
}

inline bool dequantizes(const Chain& chain) {
  return !chain.empty() && chain[0].traits().role == Role::dequantizes;
}

inline bool gives_dtype(const Chain& chain) {
  return !chain.empty() && chain.back().traits().role == Role::gives_dtype;
}

// Then it has no gradient.
inline bool quantizes(const Chain& chain) {
  return gives_dtype(chain) && !is_floating(scalar_type_of(chain.back().traits().result));
}

inline bool converts(const Chain& chain) { return dequantizes(chain) || gives_dtype(chain); }

// The dtypes of a chain on an input.
struct Dtypes {
  Dtypes(const Chain& chain, at::ScalarType input)
      : value(dequantizes(chain) ? at::kFloat : input),
        result(gives_dtype(chain) ? scalar_type_of(chain.back().traits().result) : value),
        computed(result == at::kDouble ? result : computed_type(value)) {}

  at::ScalarType value;  // the input's, or what `dequantize` makes of that
  at::ScalarType result, computed;
};

// The first steps, which stand for `dequantize`. Their result is float32 whatever follows.
inline size_t dequantizing_steps(const Chain& chain) {
  return dequantizes(chain) ? 1 + (chain.size() > 1 && chain[1].code == Code::from_levels) : 0;
}

// The lowest and highest value of an integer dtype.
inline std::pair<int64_t, int64_t> integer_range(at::ScalarType dtype) {
  if (dtype == at::kByte) return {0, UINT8_MAX};
  const int64_t high = INT64_MAX >> (64 - 8 * c10::elementSize(dtype));
  return {-high - 1, high};
}

}  // namespace postops
