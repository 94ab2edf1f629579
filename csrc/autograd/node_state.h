// What a chain's autograd node keeps besides tensors.
#pragma once

#include <c10/util/bit_cast.h>

#include "plan/private_calls.h"
#include "pytorch/autograd_internals.h"
#include "pytorch/internals.h"

namespace postops {

class NodeState {
 public:
  NodeState(Encoded encoded, const SaveCriteria& criteria, const Geometry& geometry,
            int64_t cpu_scalars)
      : codes_(encoded.codes),
        numbers_(encoded.numbers),
        geometry_(geometry.pack()),
        criteria_(criteria.pack()),
        rank_(geometry.order.size()),
        cpu_scalars_(cpu_scalars) {}

  explicit NodeState(AutogradContext* ctx) {
    const c10::ArrayRef<c10::IValue> list = ctx->saved_data[kKey].toListRef();
    auto next = list.begin();
    criteria_ = next++->toInt(), rank_ = next++->toInt(), cpu_scalars_ = next++->toInt();
    const size_t steps = next++->toInt();
    while (codes_.size() < steps * kCodesPerStep) codes_.push_back(next++->toInt());
    while (numbers_.size() < steps * kNumbersPerStep) {
      numbers_.push_back(c10::bit_cast<double>(next++->toInt()));
    }
    while (next != list.end()) geometry_.push_back(next++->toInt());
  }

  // One list, since each entry costs a small tensor's whole pass. Compiled autograd takes a list as
  // a constant, but a bare integer as an input.
  void save(AutogradContext* ctx) const {
    const int64_t header[] = {criteria_, rank_, cpu_scalars_,
                              int64_t(codes_.size() / kCodesPerStep)};
    c10::List<int64_t> list;
    list.reserve(std::size(header) + codes_.size() + numbers_.size() + geometry_.size());
    for (const int64_t n : header) list.push_back(n);
    for (const int64_t n : codes_) list.push_back(n);
    for (const double n : numbers_) list.push_back(c10::bit_cast<int64_t>(n));
    for (const int64_t n : geometry_) list.push_back(n);
    ctx->saved_data[kKey] = std::move(list);
  }

  Encoded encoded() const { return {codes_, numbers_}; }

  // Whether the operand lives on the CPU, apart from the input.
  bool is_cpu_scalar(int operand) const { return cpu_scalars_ >> operand & 1; }

  // A checkpoint recomputes the masks from inputs that a hook may have laid out anew. So under
  // hooks, the order that numbers them is saved as the last tensor, and is recomputed along with
  // them.
  static void save_order(const SavePlan& plan, const at::Tensor& result, const Geometry& geometry,
                         variable_list& saved) {
    if (plan.mask_planes == 0 || result.dim() < 2 || !has_saved_tensor_hooks()) return;
    if (!is_ordinary(result)) return;
    saved.push_back(empty_on_cpu({result.dim()}, {1}, at::kByte));
    std::copy(geometry.order.begin(), geometry.order.end(), saved.back().data_ptr<uint8_t>());
  }

  SavedForward with_saved(AutogradContext* ctx) {
    Geometry geometry = Geometry::unpack(geometry_, rank_);
    Chain chain = decode_one_pass(encoded(), geometry.operands.size());
    SavePlan plan(chain, SaveCriteria::unpack(criteria_));
    // Asking raises on a second backward, which PyTorch allows where nothing was saved.
    variable_list saved = plan.saved_count() ? ctx->get_saved_variables() : variable_list();
    if (saved.size() > plan.saved_count()) {
      const at::Tensor order = saved.back().cpu().contiguous();
      saved.pop_back();
      // Compiled autograd gives stand-ins, whose values cannot be read.
      if (is_ordinary(order) && order.scalar_type() == at::kByte && order.numel() == rank_) {
        std::copy_n(order.const_data_ptr<uint8_t>(), rank_, geometry_.begin());
        geometry = Geometry::unpack(geometry_, rank_);
      }
    }
    return {std::move(chain), std::move(plan), std::move(geometry), std::move(saved)};
  }

 private:
  static constexpr const char* kKey = "state";

  c10::SmallVector<int64_t, kCodesPerStep * kMaxPassSteps> codes_;
  c10::SmallVector<double, kNumbersPerStep * kMaxPassSteps> numbers_;
  Geometry::Packed geometry_;
  int64_t criteria_, rank_, cpu_scalars_;
};

}  // namespace postops
