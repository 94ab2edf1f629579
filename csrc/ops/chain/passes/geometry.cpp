#include "ops/chain/passes/geometry.h"

#include <c10/util/llvmMathExtras.h>

#include <algorithm>

#include "ops/chain/passes/allocation.h"

namespace postops {
namespace {

constexpr size_t kIntegersPerOperand = 4;

bool is_permutation(at::IntArrayRef dims) {
  uint64_t seen = 0;
  for (const uint64_t d : dims) {
    if (d >= dims.size() || d >= kMaxRank || seen >> d & 1) return false;
    seen |= uint64_t(1) << d;
  }
  return true;
}

bool is_valid(const Placement& placement, int64_t input_rank) {
  if (placement.rank < 0 || placement.rank > std::max<int64_t>(input_rank, 1)) return false;
  if (placement.first_dim < -1 || placement.first_dim > input_rank - placement.rank) return false;
  for (uint64_t rest = placement.varies; rest != 0; rest &= rest - 1) {
    const int64_t own = c10::llvm::countTrailingZeros(rest) - placement.first_dim;
    if (own < 0 || own >= placement.rank) return false;
  }
  return placement.first_dim >= 0 || input_rank == 0;
}

}  // namespace

Geometry Geometry::of(const Chain& chain, const at::Tensor& input, const at::Tensor& result,
                      at::TensorList operands) {
  Geometry geometry{memory_order(result), {}};
  if (gives_dtype(chain)) geometry.input_dtype = input.scalar_type();
  for (const Step& step : chain) {
    if (step.operand == kNone) continue;
    const at::Tensor& operand = operands[step.operand];
    geometry.operands.push_back({place(operand, result.dim(), step.dim), operand.scalar_type()});
  }
  return geometry;
}

Geometry::Packed Geometry::pack() const {
  Packed packed(order.begin(), order.end());
  for (const auto& [placement, dtype] : operands) {
    packed.insert(packed.end(),
                  {placement.rank, placement.first_dim, int64_t(placement.varies), int64_t(dtype)});
  }
  if (input_dtype) packed.push_back(int64_t(*input_dtype));
  return packed;
}

Geometry Geometry::unpack(at::IntArrayRef packed, int64_t rank) {
  TORCH_CHECK_VALUE(packed.size() >= size_t(rank) &&
                        (packed.size() - rank) % kIntegersPerOperand <= 1 &&
                        is_permutation(packed.slice(0, rank)),
                    "_backward: the geometry must order ", rank, " dimensions, got ", packed);
  Geometry geometry{at::DimVector(packed.slice(0, rank)), {}};
  const auto is_dtype = [](int64_t number) {
    return 0 <= number && number < int64_t(at::ScalarType::Undefined);
  };
  size_t i = rank;
  for (; i + kIntegersPerOperand <= packed.size(); i += kIntegersPerOperand) {
    const Placement placement{packed[i], packed[i + 1], uint64_t(packed[i + 2])};
    TORCH_CHECK_VALUE(is_valid(placement, rank) && is_dtype(packed[i + 3]),
                      "_backward: the geometry must describe operands, got ", packed);
    geometry.operands.push_back({placement, at::ScalarType(packed[i + 3])});
  }
  if (i < packed.size()) {
    TORCH_CHECK_VALUE(is_dtype(packed[i]) && is_floating(at::ScalarType(packed[i])),
                      "_backward: the geometry must describe a floating input, got ", packed);
    geometry.input_dtype = at::ScalarType(packed[i]);
  }
  return geometry;
}

c10::SymDimVector Geometry::shape_of(int operand, c10::SymIntArrayRef input_sizes) const {
  const Placement& placement = operands[operand].placement;
  c10::SymDimVector shape(placement.rank, 1);
  for (size_t d = 0; d < input_sizes.size(); ++d) {
    if (placement.varies_along(d)) shape[d - placement.first_dim] = input_sizes[d];
  }
  return shape;
}

}  // namespace postops
