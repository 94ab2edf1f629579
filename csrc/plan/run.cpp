#include "plan/run.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include "chain/checks.h"
#include "cpu/huge_pages.h"
#include "plan/geometry.h"
#include "plan/planner.h"
#include "plan/save_plan.h"

namespace postops::passes {
namespace {

constexpr const char* kOp = "fused_postops";

Chain checked_chain(const at::Tensor& input, Encoded encoded, at::TensorList operands) {
  Chain chain = decode_one_pass(encoded, operands.size());
  check_chain(kOp, chain, input, operands);
  return chain;
}

bool has_work(const at::Tensor& tensor) { return !tensor.is_meta() && tensor.numel() > 0; }

at::Tensor fresh(c10::SymIntArrayRef shape, c10::SymIntArrayRef strides,
                 const at::TensorOptions& options) {
  if (!options.device().is_cpu()) return at::empty_strided_symint(shape, strides, options);
  // A trip through the dispatcher would be a tenth of a small call.
  at::Tensor tensor = at::detail::empty_strided_cpu(C10_AS_INTARRAYREF_SLOW(shape),
                                                    C10_AS_INTARRAYREF_SLOW(strides),
                                                    options.dtype().toScalarType());
  cpu::advise_huge_pages(tensor.mutable_data_ptr(), tensor.nbytes());
  return tensor;
}

at::Tensor fresh_like(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) {
    return fresh(tensor.sym_sizes(), tensor.sym_strides(), tensor.options());
  }
  at::Tensor result = at::empty_like(tensor);
  if (result.is_cpu()) cpu::advise_huge_pages(result.mutable_data_ptr(), result.nbytes());
  return result;
}

// Dense, with its dimensions in the same order as the result's.
at::Tensor empty_in_order(c10::SymIntArrayRef shape, int64_t first_dim, at::IntArrayRef order,
                          const at::TensorOptions& options) {
  c10::SymDimVector strides(shape.size(), 1);
  c10::SymInt stride = 1;
  for (auto d = order.rbegin(); d != order.rend(); ++d) {
    const size_t own = *d - first_dim;
    if (own >= shape.size()) continue;
    strides[own] = stride;
    stride *= shape[own].max(1);
  }
  return fresh(shape, strides, options);
}

c10::SymInt mask_bytes(const at::Tensor& input) { return (input.sym_numel() + 7) / 8; }

void bind_forward(Planner& planner, const Chain& chain, at::TensorList operands,
                  const at::Tensor& out) {
  for (size_t k = 0; k < chain.size(); ++k) {
    if (chain[k].operand == kNone) continue;
    const at::Tensor& operand = operands[chain[k].operand];
    planner.bind_operand(k, operand, place(operand, out.dim(), chain[k].dim));
  }
  planner.program().result = planner.write(out);
}

void run(const Chain& chain, const at::Tensor& input, at::TensorList operands,
         const at::Tensor& out, bool may_overlap) {
  if (!has_work(input)) return;
  const at::DimVector order = memory_order(out);
  Planner planner(chain, input, order, may_overlap ? &out : nullptr);
  bind_forward(planner, chain, operands, out);
  planner.run_forward();
}

// A traced backward numbers the masks by the traced order, whatever strides the input has later.
at::Tensor fresh_result(const at::Tensor& input, at::IntArrayRef traced_order) {
  at::Tensor result = fresh_like(input);
  if (traced_order.empty()) return result;
  const at::DimVector order = memory_order(result);
  if (traced_order.equals(order)) return result;
  TORCH_CHECK_VALUE(
      std::is_permutation(order.begin(), order.end(), traced_order.begin(), traced_order.end()),
      "_record: the order must list ", input.dim(), " dimensions, got ", traced_order);
  return empty_in_order(input.sym_sizes(), 0, traced_order, input.options());
}

std::vector<at::Tensor> run_recording(bool inplace, const at::Tensor& input, at::IntArrayRef codes,
                                      at::ArrayRef<double> numbers, at::TensorList operands,
                                      int64_t criteria, at::IntArrayRef traced_order) {
  const Chain steps = checked_chain(input, {codes, numbers}, operands);
  TORCH_CHECK_TYPE(input.is_floating_point(), kOp, ": only a floating input has gradients, got ",
                   input.scalar_type());
  if (inplace) check_destination(kOp, "input", input, input);
  const SavePlan plan(steps, SaveCriteria::unpack(criteria));

  std::vector<at::Tensor> outputs;
  const at::Tensor out = inplace ? input : outputs.emplace_back(fresh_result(input, traced_order));
  const at::DimVector order = memory_order(out);
  std::optional<Planner> planner;
  if (has_work(input)) planner.emplace(steps, input, order, inplace ? &out : nullptr);

  if (plan.mask_planes > 0) {
    outputs.push_back(empty_in_order({plan.mask_planes, mask_bytes(input)}, 0, {0, 1},
                                     input.options().dtype(at::kByte)));
    if (planner) planner->bind_masks(outputs.back());
  }
  for (const int position : plan.snapshots) {
    if (!plan.is_hidden(position)) continue;
    outputs.push_back(fresh_like(out));
    if (planner) planner->program().steps[position].snapshot = planner->write(outputs.back());
  }
  if (planner) {
    for (size_t k = 0; k < steps.size(); ++k) {
      planner->program().steps[k].mask = plan.steps[k].mask;
    }
    bind_forward(*planner, steps, operands, out);
    planner->run_forward();
  }
  return outputs;
}

void check_saved(const at::Tensor& saved, c10::SymIntArrayRef shape, at::ScalarType dtype,
                 const at::Tensor& grad) {
  TORCH_CHECK_VALUE(saved.layout() == at::kStrided && saved.sym_sizes() == shape &&
                        saved.scalar_type() == dtype && saved.device() == grad.device(),
                    "_backward: a saved tensor must be ", dtype, " of shape ", shape, " on ",
                    grad.device(), ", got ", saved.scalar_type(), " of shape ", saved.sym_sizes(),
                    " on ", saved.device(),
                    "; an unpack hook must restore the dtype, shape and device that were packed");
  check_backed("_backward", saved);
}

// Saved-tensor hooks may hand back anything.
void check_all_saved(at::TensorList saved, const SavePlan& plan, const Geometry& geometry,
                     const at::Tensor& grad) {
  TORCH_CHECK_VALUE(saved.size() == plan.saved_count(), "_backward: the chain saves ",
                    plan.saved_count(), " tensors, got ", saved.size());
  if (plan.mask_planes > 0) {
    check_saved(saved[0], {plan.mask_planes, mask_bytes(grad)}, at::kByte, grad);
  }
  for (size_t i = 0; i < plan.snapshots.size(); ++i) {
    check_saved(saved[plan.saved_snapshot(i)], grad.sym_sizes(), grad.scalar_type(), grad);
  }
  for (const int i : plan.operands) {
    const at::Tensor& operand = saved[*plan.saved_operand(i)];
    check_saved(operand, geometry.shape_of(i, grad.sym_sizes()), geometry.operands[i].dtype,
                operand.is_cpu() && operand.dim() == 0 ? operand : grad);
  }
}

void bind_backward(Planner& planner, const Chain& chain, const SavePlan& plan,
                   const Geometry& geometry, at::TensorList saved, Wanted wanted) {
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
    if (views[index] == kNone) views[index] = planner.read(saved[plan.saved_snapshot(index)]);
    instruction.snapshot = views[index];
    instruction.replay_from = plan.snapshots[index];
    instruction.from_output = instruction.replay_from > k;
  }
}

}  // namespace

at::Tensor chain(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                 at::TensorList operands) {
  const Chain steps = checked_chain(input, {codes, numbers}, operands);
  at::Tensor out = fresh_like(input);
  run(steps, input, operands, out, /*may_overlap=*/false);
  return out;
}

at::Tensor chain_out(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                     at::TensorList operands, const at::Tensor& out) {
  const Chain steps = checked_chain(input, {codes, numbers}, operands);
  check_destination(kOp, "out", out, input);
  run(steps, input, operands, out, /*may_overlap=*/true);
  return out;
}

at::DimVector result_order(const at::Tensor& input) {
  return memory_order(input.is_non_overlapping_and_dense() ? input : at::empty_like(input));
}

std::vector<at::Tensor> record(const at::Tensor& input, at::IntArrayRef codes,
                               at::ArrayRef<double> numbers, at::TensorList operands,
                               int64_t criteria, at::IntArrayRef order) {
  return run_recording(false, input, codes, numbers, operands, criteria, order);
}

std::tuple<at::Tensor, std::vector<at::Tensor>> record_inplace(const at::Tensor& input,
                                                               at::IntArrayRef codes,
                                                               at::ArrayRef<double> numbers,
                                                               at::TensorList operands,
                                                               int64_t criteria) {
  return {input, run_recording(true, input, codes, numbers, operands, criteria, {})};
}

std::vector<at::Tensor> backward(const at::Tensor& grad, at::IntArrayRef codes,
                                 at::ArrayRef<double> numbers, at::TensorList saved,
                                 int64_t packed_criteria, at::IntArrayRef packed_geometry,
                                 int64_t wanted_bits) {
  check_input("_backward", grad);
  TORCH_CHECK_TYPE(grad.is_floating_point(), "_backward: the gradient must be floating, got ",
                   grad.scalar_type());
  const Geometry geometry = Geometry::unpack(packed_geometry, grad.dim());
  const Chain steps = decode_one_pass({codes, numbers}, geometry.operands.size());
  const SaveCriteria criteria = SaveCriteria::unpack(packed_criteria);
  TORCH_CHECK_VALUE(!(wanted_bits & ~criteria.wanted.bits),
                    "_backward: forward recorded gradients ", criteria.wanted.bits, ", got ",
                    wanted_bits);
  const Wanted wanted{wanted_bits};
  const SavePlan plan(steps, criteria);
  check_all_saved(saved, plan, geometry, grad);

  std::optional<Planner> planner;
  if (has_work(grad)) {
    planner.emplace(steps, grad, geometry.order);
    bind_backward(*planner, steps, plan, geometry, saved, wanted);
  }
  std::vector<at::Tensor> grads;
  if (wanted.input()) {
    grads.push_back(empty_in_order(grad.sym_sizes(), 0, geometry.order, grad.options()));
    if (planner) planner->program().result = planner->write(grads.back());
  }
  for (size_t k = 0; k < steps.size(); ++k) {
    const int i = steps[k].operand;
    if (!wanted.operand(i)) continue;
    const auto& [placement, dtype] = geometry.operands[i];
    grads.push_back(empty_in_order(geometry.shape_of(i, grad.sym_sizes()), placement.first_dim,
                                   geometry.order, grad.options().dtype(dtype)));
    if (planner) {
      planner->program().steps[k].operand_grad =
          planner->write_operand_grad(grads.back(), placement);
    } else {
      grads.back().zero_();
    }
  }
  if (planner) planner->run_backward();
  return grads;
}

}  // namespace postops::passes
