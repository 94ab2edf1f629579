#include "ops/chain/passes/binding.h"

namespace postops {

void bind_forward(Planner& planner, const Chain& chain, at::TensorList operands,
                  const at::Tensor& out) {
  for (size_t k = 0; k < chain.size(); ++k) {
    if (chain[k].operand == kNone) continue;
    const at::Tensor& operand = operands[chain[k].operand];
    planner.bind_operand(k, operand, place(operand, out.dim(), chain[k].dim));
  }
  planner.program().result = planner.write(out);
}

void bind_recording(Planner& planner, const SavePlan& plan, at::TensorList written) {
  Program& program = planner.program();
  auto next = written.begin();
  if (plan.mask_planes > 0) planner.bind_masks(*next++);
  for (const int position : plan.snapshots) {
    if (plan.is_hidden(position))
      program.steps[position].snapshot = planner.write_snapshot(*next++);
  }
  for (int k = 0; k < program.count; ++k) program.steps[k].mask = plan.steps[k].mask;
}

void bind_backward(Planner& planner, const SavedForward& forward, Wanted wanted,
                   at::TensorList grads) {
  const auto& [chain, plan, geometry, saved, spare, first_mask_bit] = forward;
  Program& program = planner.program();
  program.first = wanted.first_step(chain);
  if (plan.mask_planes > 0) planner.bind_masks(saved[0]);
  c10::SmallVector<int8_t, kMaxPassSteps> views(plan.snapshots.size(), kNone);
  for (int k = 0; k < program.count; ++k) {
    Instruction& instruction = program.steps[k];
    const unsigned reads = wanted.reads(chain, k);
    if (const auto operand = plan.saved_operand(chain[k].operand)) {
      planner.bind_operand(k, saved[*operand], geometry.operands[chain[k].operand].placement);
    }
    instruction.grad_reads_operand = instruction.operand != kNone && reads & kOperand;
    instruction.mask = plan.steps[k].mask;
    if (!(reads & kValue)) continue;
    const int index = plan.steps[k].snapshot;
    if (views[index] == kNone)
      views[index] = planner.read_snapshot(saved[plan.saved_snapshot(index)]);
    instruction.snapshot = views[index];
    instruction.replay_from = plan.snapshots[index];
    instruction.from_output = instruction.replay_from > k;
  }

  auto next = grads.begin();
  if (wanted.input()) program.result = planner.write(*next++);
  for (int k = 0; k < program.count; ++k) {
    const int i = chain[k].operand;
    if (!wanted.operand(i)) continue;
    program.steps[k].operand_grad =
        planner.write_operand_grad(*next++, geometry.operands[i].placement);
  }
}

}  // namespace postops
