#include "plan/geometry.h"

#include <c10/util/llvmMathExtras.h>

#include <algorithm>

#include "plan/allocation.h"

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

Geometry Geometry::of(const Chain& chain, const at::Tensor& result, at::TensorList operands) {
  Geometry geometry{memory_order(result), {}};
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
  return packed;
}

Geometry Geometry::unpack(at::IntArrayRef packed, int64_t rank) {
  TORCH_CHECK_VALUE(packed.size() >= size_t(rank) &&
                        (packed.size() - rank) % kIntegersPerOperand == 0 &&
                        is_permutation(packed.slice(0, rank)),
                    "_backward: the geometry must order ", rank, " dimensions, got ", packed);
  Geometry geometry{at::DimVector(packed.slice(0, rank)), {}};
  for (size_t i = rank; i < packed.size(); i += kIntegersPerOperand) {
    const Placement placement{packed[i], packed[i + 1], uint64_t(packed[i + 2])};
    const auto dtype = at::ScalarType(packed[i + 3]);
    TORCH_CHECK_VALUE(is_valid(placement, rank) && int64_t(dtype) == packed[i + 3] &&
                          (is_floating(dtype) || dtype == at::kBool),
                      "_backward: the geometry must describe floating or boolean operands, got ",
                      packed);
    geometry.operands.push_back({placement, dtype});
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
