#include "ops/chain/passes/save_plan.h"

#include <algorithm>

#include "compat/internals.h"

namespace postops {
namespace {

constexpr int kLargeShift = 8;
constexpr int kInplaceShift = 16;
constexpr int kFloat64Shift = 17;
constexpr int kFloat16Shift = 18;
constexpr int kBarredShift = 24;

// A bit for each operand of the steps from `begin` up to `end`.
int64_t operands_between(const Chain& chain, int begin, int end) {
  int64_t operands = 0;
  for (int k = begin; k < end; ++k) {
    if (chain[k].operand != kNone) operands |= 1 << chain[k].operand;
  }
  return operands;
}

}  // namespace

Wanted Wanted::of(const at::Tensor& input, at::TensorList operands) {
  Wanted wanted{input.requires_grad()};
  for (size_t i = 0; i < operands.size(); ++i) {
    wanted.bits |= int64_t(operands[i].requires_grad()) << (1 + i);
  }
  return wanted;
}

int Wanted::first_step(const Chain& chain) const {
  const auto wanted = [&](const Step& step) { return input() || operand(step.operand); };
  return std::find_if(chain.begin(), chain.end(), wanted) - chain.begin();
}

unsigned Wanted::reads(const Chain& chain, int k) const {
  const int first = first_step(chain);
  if (k < first) return kNothing;
  const Traits traits = chain[k].traits();
  return (k > first || input() ? traits.grad_reads : 0u) |
         (operand(chain[k].operand) ? traits.operand_grad_reads : 0u);
}

int64_t Wanted::tensors_read(const Chain& chain) const {
  int64_t read = !chain.empty() && reads(chain, 0) & kValue && !chain[0].traits().from_output;
  for (size_t k = 0; k < chain.size(); ++k) {
    const int i = chain[k].operand;
    if (i != kNone && reads(chain, k) & kOperand) read |= int64_t(2) << i;
  }
  return read;
}

SaveCriteria SaveCriteria::of(const at::Tensor& input, at::TensorList operands, bool inplace) {
  SaveCriteria criteria{Wanted::of(input, operands), 0, inplace, input.scalar_type() == at::kDouble,
                        input.scalar_type() == at::kHalf};
  const auto count = [](const at::Tensor& t) { return size_hint(t.sym_numel()).value_or(0); };
  for (size_t i = 0; i < operands.size(); ++i) {
    if (count(operands[i]) > count(input) / 8) criteria.large_operands |= 1 << i;
  }
  return criteria;
}

SaveCriteria SaveCriteria::behind_head(const at::Tensor& input, at::TensorList operands) {
  SaveCriteria criteria = of(input, operands, /*inplace=*/false);
  criteria.wanted.bits |= 1;
  return criteria;
}

SaveCriteria SaveCriteria::unpack(int64_t packed) {
  return {{packed & 0xff},
          packed >> kLargeShift & 0xff,
          bool(packed >> kInplaceShift & 1),
          bool(packed >> kFloat64Shift & 1),
          bool(packed >> kFloat16Shift & 1),
          packed >> kBarredShift & 0xff};
}

int64_t SaveCriteria::pack() const {
  return wanted.bits | large_operands << kLargeShift | int64_t(inplace) << kInplaceShift |
         int64_t(is_float64) << kFloat64Shift | int64_t(is_float16) << kFloat16Shift |
         barred_operands << kBarredShift;
}

SavePlan::SavePlan(const Chain& chain, const SaveCriteria& criteria)
    : criteria(criteria), length_(chain.size()) {
  const int first = criteria.wanted.first_step(chain);
  int64_t kept = criteria.wanted.tensors_read(chain) >> 1;  // a bit for each operand
  for (int k = first; k < length_; ++k) {
    if (const int bits = chain[k].traits().mask_bits) {
      steps[k].mask = mask_planes;
      mask_planes += bits;
    }
  }

  // A dropout's operand may be only its rate.
  int64_t barred = criteria.barred_operands;
  for (const Step& step : chain) {
    if (step.code == Code::dropout && step.operand != kNone) barred |= 1 << step.operand;
  }

  // The step whose value is the output: a cast that rounds nothing may follow it.
  const bool widens =
      gives_dtype(chain) && (chain.back().code == Code::to_float64 ||
                             (chain.back().code == Code::to_float32 && !criteria.is_float64));
  const int last = length_ - 1 - widens;
  for (int k = first; k < length_; ++k) {
    if (!(criteria.wanted.reads(chain, k) & kValue)) continue;
    // A root of float32 can be too small for float16, and its derivative divides by it.
    const bool may_vanish = criteria.is_float16 && chain[k].code == Code::sqrt && k > 0 &&
                            chain[k].rounding == Rounding::none;
    // The next layer keeps the output anyway.
    if (snapshots.empty() && k == last && chain[k].traits().from_output && !may_vanish) {
      snapshots.push_back(length_);
    } else {
      // Recompute from the last snapshot, or from the input, which costs forward nothing. But
      // start anew where that would keep a large operand alive.
      const auto keeps_more = [&](int from) {
        return operands_between(chain, from, k) & ((criteria.large_operands & ~kept) | barred);
      };
      if (keeps_more(snapshots.empty() ? 0 : snapshots.back())) {
        // A rounded value takes half the bytes.
        int from = k;
        while (chain[from].rounding == Rounding::none && !keeps_more(from - 1)) --from;
        snapshots.push_back(chain[from].rounding == Rounding::none ? k : from);
      } else if (snapshots.empty()) {
        snapshots.push_back(0);
      }
      const int64_t replayed = operands_between(chain, snapshots.back(), k);
      const bool replays_input = snapshots.back() == 0 && (k > 0 || chain[k].traits().from_output);
      kept |= replayed;
      replayed_tensors |= replayed << 1 | replays_input;
    }
    steps[k].snapshot = snapshots.size() - 1;
  }

  for (int i = 0; i < kMaxPassOperands; ++i) {
    if (kept >> i & 1) operands.push_back(i);
  }
}

int64_t SavePlan::kept_tensors() const {
  int64_t kept = !snapshots.empty() && snapshots[0] == 0 && !is_hidden(0);
  for (const int i : operands) kept |= int64_t(2) << i;
  return kept;
}

std::optional<size_t> SavePlan::saved_operand(int operand) const {
  const auto found = std::find(operands.begin(), operands.end(), operand);
  if (found == operands.end()) return std::nullopt;
  return saved_snapshot(snapshots.size()) + (found - operands.begin());
}

}  // namespace postops
