#include "ops/chain/checks.h"

#include <ATen/core/grad_mode.h>

#include <charconv>

#include "compat/internals.h"
#include "kernels/common/engine.h"
#include "ops/chain/overlap.h"

namespace postops {
namespace {

std::string text_of(const Number& number) {
  if (number.whole) return c10::str(*number.whole);
  char text[32];
  return std::string(text, std::to_chars(text, std::end(text), number.real).ptr);
}

struct Position {
  const char* op;
  size_t index;
  const Step& step;

  friend std::ostream& operator<<(std::ostream& out, const Position& at) {
    return out << at.op << ": step " << at.index << " (" << at.step.traits().function << "): ";
  }
};

bool is_integer(at::ScalarType dtype) {
  return dtype == at::kChar || dtype == at::kShort || dtype == at::kInt || dtype == at::kLong ||
         dtype == at::kByte;
}

void check_whole(const Position& at, const Number& number, at::ScalarType dtype) {
  const auto [low, high] = integer_range(dtype);
  TORCH_CHECK_VALUE(number.whole && low <= *number.whole && *number.whole <= high, at,
                    "numbers must be whole and fit the input's ", name_of(dtype), ", got ",
                    text_of(number));
}

void check_role(const Position& at, size_t length, at::ScalarType input) {
  const Traits& traits = at.step.traits();
  TORCH_CHECK_VALUE(traits.role != Role::gives_dtype || at.index + 1 == length, at,
                    "it sets the result's dtype, so it must be the last step");
  if (traits.role != Role::dequantizes) return;
  TORCH_CHECK_VALUE(at.index == 0, at, "it must be the first step");
  TORCH_CHECK_TYPE(!is_floating(input) && input != at::kLong, at,
                   "the input must be int8, uint8, int16 or int32, got ", name_of(input));
  check_whole(at, at.step.first, input);
}

void check_parameters(const Position& at, at::ScalarType dtype) {
  const Step& step = at.step;
  TORCH_CHECK_VALUE(step.code != Code::hardtanh || !(step.first.real > step.second.real), at,
                    "min_val must not exceed max_val, got ", text_of(step.first), " and ",
                    text_of(step.second));
  TORCH_CHECK_TYPE(step.operand != kNone || !step.traits().takes_mask, at,
                   "the mask must be a boolean tensor, got ", text_of(step.first));
  if (is_floating(dtype)) {
    TORCH_CHECK_TYPE(step.traits().halves || c10::elementSize(dtype) > 2, at,
                     "a derivative needs float32 or float64, got ", name_of(dtype));
    return;
  }
  TORCH_CHECK_TYPE(step.traits().integers, at, "the input must be floating, got ", name_of(dtype));
  check_whole(at, step.first, dtype);
  check_whole(at, step.second, dtype);
}

void check_operand_type(const Position& at, const at::Tensor& operand, const at::Tensor& input,
                        const Dtypes& dtypes) {
  TORCH_CHECK_TYPE(is_strided(operand), at, "the operand must be a dense tensor, got ",
                   layout_of(operand));
  TORCH_CHECK_VALUE(operand.device() == input.device() || (operand.is_cpu() && operand.dim() == 0),
                    at, "the operand must be on the input's device, ", input.device(), ", got ",
                    operand.device());
  const at::ScalarType dtype = operand.scalar_type(), input_dtype = dtypes.value;
  if (at.step.traits().takes_mask) {
    TORCH_CHECK_TYPE(dtype == at::kBool, at, "the mask must be a boolean tensor, got ",
                     name_of(dtype));
    return;
  }
  if (at.step.traits().role != Role::none) {
    TORCH_CHECK_TYPE(is_floating(dtype) || is_integer(dtype), at,
                     "a scale or a zero point must be floating or an integer, got ",
                     name_of(dtype));
    TORCH_CHECK_VALUE(!operand.requires_grad() || !at::GradMode::is_enabled(), at,
                      "a scale or a zero point has no gradient, got a tensor that needs one");
    return;
  }
  if (dtype == input_dtype) return;
  TORCH_CHECK_TYPE(is_floating(input_dtype), at, "the operand must have the input's dtype, ",
                   name_of(input_dtype), ", got ", name_of(dtype));
  TORCH_CHECK_TYPE(is_floating(dtype), at,
                   "the operand of a floating input must be float64, float32, float16 or "
                   "bfloat16, got ",
                   name_of(dtype));
  const auto fits = [&](at::ScalarType wide) { return c10::promoteTypes(dtype, wide) == wide; };
  TORCH_CHECK_TYPE(operand.dim() <= 1 || fits(input_dtype) || fits(dtypes.result), at,
                   "an operand of rank 2 or more must fit the input's ", name_of(input_dtype),
                   ", got ", name_of(dtype),
                   "; cast it, make it the input, or end the chain with steps.to");
}

void check_operand_shape(const Position& at, const at::Tensor& operand, const at::Tensor& input) {
  const c10::SymIntArrayRef sizes = operand.sym_sizes(), input_sizes = input.sym_sizes();
  const int64_t rank = sizes.size(), input_rank = input_sizes.size();
  const bool single =
      std::all_of(sizes.begin(), sizes.end(), [](auto& size) { return known_equal(size, 1); });
  if (at.step.dim && !single) {
    const int64_t dim = *at.step.dim;
    TORCH_CHECK_VALUE(rank == 1, at, "dim=", dim, " needs a 1-D operand, got shape ", Shape{sizes},
                      "; pass dim=None to broadcast it");
    TORCH_CHECK_VALUE(-input_rank <= dim && dim < input_rank, at,
                      "dim must be a dimension of the input of shape ", Shape{input_sizes},
                      ", got ", dim);
    const c10::SymInt& length = input_sizes[dim < 0 ? dim + input_rank : dim];
    TORCH_CHECK_VALUE(must_equal(sizes[0], length), at, "the operand must have ", length,
                      " elements to lie along dim ", dim, " of shape ", Shape{input_sizes},
                      ", got ", sizes[0]);
    return;
  }
  // torch.nn.PReLU keeps its one slope in a 1-D tensor, and takes an input of rank 0.
  if (single && rank == 1 && at.step.code == Code::prelu) return;
  bool broadcasts = rank <= input_rank;
  for (int64_t d = 0; broadcasts && d < rank; ++d) {
    broadcasts =
        known_equal(sizes[d], 1) || must_equal(sizes[d], input_sizes[input_rank - rank + d]);
  }
  TORCH_CHECK_VALUE(broadcasts, at, "the operand must broadcast to the input's shape ",
                    Shape{input_sizes}, " without enlarging it, got ", Shape{sizes});
}

bool stands_for_mask(const Step& step, const at::Tensor& operand, const at::Tensor& input) {
  if (step.code != Code::dropout || !is_strided(operand) || !has_own_memory(operand)) return false;
  if (is_rate(step, operand)) {
    return on_gpu(input.device()) && operand.is_cpu() && operand.dim() == 0 && is_plain(operand) &&
           !operand.requires_grad() && storage_bytes_needed(operand) <= operand.storage().nbytes();
  }
  return is_mask_bits(step, operand) && has_own_memory(input) &&
         operand.device() == input.device() && operand.is_contiguous() &&
         operand.sizes().equals({(input.numel() + 7) / 8});
}

}  // namespace

void check_input(const char* op, const at::Tensor& input) {
  TORCH_CHECK_TYPE(is_strided(input), op, ": the input must be a dense tensor, got ",
                   layout_of(input));
  const at::ScalarType dtype = input.scalar_type();
  TORCH_CHECK_TYPE(is_floating(dtype) || is_integer(dtype), op,
                   ": the input must be float64, float32, float16, bfloat16, int8, int16, int32, "
                   "int64 or uint8, got ",
                   name_of(dtype));
  TORCH_CHECK_VALUE(input.dim() <= kMaxRank, op, ": the input has at most ", kMaxRank,
                    " dimensions, got ", input.dim());
  check_backed(op, input);
}

void check_chain(const char* op, const Chain& chain, const at::Tensor& input,
                 at::TensorList operands) {
  check_input(op, input);
  const Dtypes dtypes(chain, input.scalar_type());
  for (size_t k = 0; k < chain.size(); ++k) {
    const Position at{op, k, chain[k]};
    check_role(at, chain.size(), input.scalar_type());
    check_parameters(at, dtypes.value);
    TORCH_CHECK_TYPE(at.step.rounding == Rounding::none ||
                         (dtypes.computed == at::kFloat &&
                          (at.step.rounding == rounding_to(dtypes.value) || converts(chain))),
                     at, "it cannot round to ", name_of(scalar_type_of(at.step.rounding)),
                     " in a chain of ", name_of(dtypes.value));
    if (at.step.operand == kNone) continue;
    const at::Tensor& operand = operands[at.step.operand];
    if (!stands_for_mask(at.step, operand, input)) {
      check_operand_type(at, operand, input, dtypes);
      check_operand_shape(at, operand, input);
    }
    check_backed(op, operand);
  }
}

void check_destination(const char* op, const char* role, const at::Tensor& destination,
                       const Chain& chain, const at::Tensor& input) {
  TORCH_CHECK_TYPE(is_strided(destination), op, ": ", role, " must be a dense tensor, got ",
                   layout_of(destination));
  const at::ScalarType dtype = Dtypes(chain, input.scalar_type()).result;
  TORCH_CHECK_TYPE(destination.scalar_type() == dtype, op, ": ", role, " must have the ",
                   converts(chain) ? "result" : "input", "'s dtype, ", name_of(dtype), ", got ",
                   name_of(destination.scalar_type()));
  TORCH_CHECK_VALUE(destination.device() == input.device(), op, ": ", role,
                    " must be on the input's device, ", input.device(), ", got ",
                    destination.device());
  TORCH_CHECK_VALUE(destination.sym_sizes() == input.sym_sizes(), op, ": ", role,
                    " must have the input's shape, ", Shape{input.sym_sizes()}, ", got ",
                    Shape{destination.sym_sizes()});
  TORCH_CHECK_VALUE(!overlaps_itself(destination), op, ": ", role,
                    " is written, so no two of its elements may share an address, got shape ",
                    Shape{destination.sym_sizes()}, " with strides ",
                    Shape{destination.sym_strides()});
  check_backed(op, destination);
}

}  // namespace postops
