#include "ops/chain/chain.h"

#include <cmath>

namespace postops {
namespace {

Number number_of(double real, int64_t whole, bool is_integer) {
  if (is_integer) return {double(whole), whole};
  // -2^63 may be a lower integer that was rounded on its way here.
  if (std::abs(real) < 0x1p63 && real == double(int64_t(real))) return {real, int64_t(real)};
  return {real, std::nullopt};
}

Number rounded(const Number& number, Rounding rounding) {
  const float real = number.real;
  return {rounding == Rounding::f16 ? float(c10::Half(real)) : float(c10::BFloat16(real)),
          std::nullopt};
}

}  // namespace

Chain decode(const char* op, Encoded encoded, size_t operand_count) {
  const size_t count = encoded.codes.size() / kCodesPerStep;
  TORCH_CHECK_VALUE(encoded.codes.size() == count * kCodesPerStep &&
                        encoded.numbers.size() == count * kNumbersPerStep,
                    op, ": each step takes ", kCodesPerStep, " codes and ", kNumbersPerStep,
                    " numbers, got ", encoded.codes.size(), " and ", encoded.numbers.size());
  TORCH_CHECK_VALUE(count <= kMaxSteps, op, ": a chain has at most ", kMaxSteps, " steps, got ",
                    count);
  Chain chain;
  int tensors = 0;
  for (size_t k = 0; k < count; ++k) {
    const int64_t* codes = &encoded.codes[k * kCodesPerStep];
    const double* numbers = &encoded.numbers[k * kNumbersPerStep];
    const int64_t flags = codes[1];
    TORCH_CHECK_VALUE(1 <= codes[0] && codes[0] <= kLastCode && !(flags & ~kAllFlags), op,
                      ": step ", k,
                      ": the code and flags must be ones that this release knows, got ", codes[0],
                      " and ", flags);
    Step step{Code(codes[0]),
              bool(flags & kSaturate),
              flags & kTensorOperand ? tensors++ : kNone,
              flags & kHasDim ? std::optional(codes[2]) : std::nullopt,
              number_of(numbers[0], codes[3], flags & kFirstIsInteger),
              number_of(numbers[1], codes[4], flags & kSecondIsInteger),
              flags & kFromFloat16    ? Rounding::f16
              : flags & kFromBFloat16 ? Rounding::bf16
                                      : Rounding::none};
    if (flags & kRoundsNumbers && step.rounding != Rounding::none) {
      step.first = rounded(step.first, step.rounding);
      step.second = rounded(step.second, step.rounding);
    }
    TORCH_CHECK_TYPE(step.operand == kNone || step.traits().binary, op, ": step ", k, " (",
                     step.traits().function, "): parameters must be numbers, got a tensor");
    chain.push_back(step);
  }
  TORCH_CHECK_VALUE(size_t(tensors) == operand_count, op, ": the chain takes ", tensors,
                    " tensor operands, got ", operand_count);
  return chain;
}

Chain decode_one_pass(Encoded encoded, size_t operand_count) {
  Chain chain = decode("fused_postops", encoded, operand_count);
  TORCH_CHECK_VALUE(fits_one_pass(chain.size(), operand_count), "fused_postops: one pass takes ",
                    kMaxPassSteps, " steps and ", kMaxPassOperands, " operands, got ", chain.size(),
                    " and ", operand_count);
  return chain;
}

std::vector<ChainPiece> cut_into_passes(const Chain& chain, Encoded encoded, size_t begin) {
  const auto has_operand = [](const Step& step) { return step.operand != kNone; };
  size_t used = std::count_if(chain.begin(), chain.begin() + begin, has_operand);
  std::vector<ChainPiece> pieces;
  while (begin < chain.size()) {
    size_t steps = 0, tensors = 0;
    for (; begin + steps < chain.size(); ++steps) {
      const size_t more = has_operand(chain[begin + steps]);
      if (!fits_one_pass(steps + 1, tensors + more)) break;
      tensors += more;
    }
    const Encoded piece{encoded.codes.slice(begin * kCodesPerStep, steps * kCodesPerStep),
                        encoded.numbers.slice(begin * kNumbersPerStep, steps * kNumbersPerStep)};
    pieces.push_back({decode_one_pass(piece, tensors), piece, used, tensors});
    begin += steps, used += tensors;
  }
  return pieces;
}

Placement place(const at::Tensor& tensor, int64_t input_rank, std::optional<int64_t> dim) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  Placement placement{int64_t(sizes.size()), input_rank - int64_t(sizes.size()), 0};
  for (int64_t d = 0; d < placement.rank; ++d) {
    if (known_equal(sizes[d], 1)) continue;
    if (dim) placement.first_dim = *dim < 0 ? *dim + input_rank : *dim;
    placement.varies |= uint64_t(1) << (placement.first_dim + d);
  }
  return placement;
}

at::Tensor aligned(const at::Tensor& operand, const Placement& placement, int64_t input_rank) {
  if (placement.rank > input_rank) return operand.squeeze();
  at::Tensor result = operand;
  for (int64_t d = placement.first_dim + placement.rank; d < input_rank; ++d) {
    result = result.unsqueeze(-1);
  }
  return result;
}

}  // namespace postops
