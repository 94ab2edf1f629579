// What the autograd nodes of chains keep, and how they read it back.
#pragma once

#include <c10/util/bit_cast.h>

#include "compat/autograd_internals.h"
#include "compat/internals.h"
#include "ops/chain/passes/private_calls.h"
#include "recompute/saving.h"

namespace postops {

// `written` is what run::record() returned. Hidden snapshots join the `outputs`, after the result:
// saved without a graph, they would make double backward wrong.
inline variable_list tensors_to_save(const SavePlan& plan, const at::Tensor& input,
                                     at::TensorList operands, const variable_list& written,
                                     variable_list& outputs) {
  auto next = written.begin() + 1;
  variable_list saved;
  saved.reserve(plan.saved_count());
  if (plan.mask_planes > 0) saved.push_back(*next++);
  for (const int position : plan.snapshots) {
    saved.push_back(plan.is_hidden(position) ? outputs.emplace_back(*next++)
                    : position == 0          ? input
                                             : outputs[0]);
  }
  for (const int i : plan.operands) saved.push_back(operands[i]);
  return saved;
}

// The gradients that this run of backward needs.
inline Wanted wanted_now(const AutogradContext* ctx, const SavedForward& forward) {
  Wanted wanted{0};
  for (size_t i = 0; i <= forward.geometry.operands.size(); ++i) {
    wanted.bits |= int64_t(ctx->needs_input_grad(i)) << i;
  }
  return {wanted.bits & forward.plan.criteria.wanted.bits};
}

// The outputs' gradients, in the places where plain_backward() takes them.
inline variable_list arriving_gradients(const SavedForward& forward,
                                        const variable_list& output_grads) {
  variable_list arriving(forward.chain.size() + 1);
  auto next = output_grads.begin();
  // A sparse gradient comes from using the result as an embedding's table.
  arriving.back() = next->defined() && next->is_sparse() ? next->to_dense() : *next;
  ++next;
  for (const int position : forward.plan.snapshots) {
    if (forward.plan.is_hidden(position)) arriving[position] = *next++;
  }
  return arriving;
}

// The steps that some of those gradients go back through.
inline c10::ArrayRef<Step> steps_crossed(const Chain& chain, const variable_list& arriving) {
  size_t count = chain.size();
  while (count > 0 && !arriving[count].defined()) --count;
  return {chain.data(), count};
}

// All that a node keeps besides tensors.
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
    if (!is_ordinary(result) || SavingRecipes::is_active()) return;
    saved.push_back(empty_on_cpu({result.dim()}, {1}, at::kByte));
    std::copy(geometry.order.begin(), geometry.order.end(), saved.back().data_ptr<uint8_t>());
  }

  // A node may have saved `more` tensors after the chain's. They stay at the end of `saved`.
  SavedForward with_saved(AutogradContext* ctx, size_t more = 0) {
    Geometry geometry = Geometry::unpack(geometry_, rank_);
    Chain chain = decode_one_pass(encoded(), geometry.operands.size());
    SavePlan plan(chain, SaveCriteria::unpack(criteria_));
    // Asking raises on a second backward, which PyTorch allows where nothing was saved.
    const size_t count = plan.saved_count() + more;
    variable_list saved = count ? ctx->get_saved_variables() : variable_list();
    if (saved.size() > count) {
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
