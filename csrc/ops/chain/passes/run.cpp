#include "ops/chain/passes/run.h"

#include "kernels/cpu/engine.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/binding.h"

namespace postops::run {
namespace {

bool has_work(const at::Tensor& tensor) { return !tensor.is_meta() && tensor.numel() > 0; }

void forward(const Chain& chain, const at::Tensor& input, at::TensorList operands,
             const at::Tensor& out, bool may_overlap, const Host* host,
             const SavePlan* plan = nullptr, at::TensorList written = {}) {
  if (!has_work(input)) return;
  const at::DimVector order = memory_order(out);
  Planner planner(chain, input, input.scalar_type(), order, may_overlap ? &out : nullptr);
  if (plan) bind_recording(planner, *plan, written);
  bind_forward(planner, chain, operands, out);
  if (!host) return planner.run_forward();
  planner.run_with([&](const Pass& planned, auto) {
    cpu::host_forward(planned, [&](const Pass& pass) { (*host)(&pass); });
  });
}

}  // namespace

std::vector<at::Tensor> with_recorded_tensors(const Chain& chain, const SavePlan& plan,
                                              const at::Tensor& out, at::ScalarType input) {
  std::vector<at::Tensor> written;
  written.reserve(2 + plan.snapshots.size());
  written.push_back(out);
  if (plan.mask_planes > 0) {
    written.push_back(fresh_in_order(masks_shape(plan.mask_planes, out), 0, {0, 1},
                                     out.options().dtype(at::kByte)));
  }
  for (const int position : plan.snapshots) {
    if (plan.is_hidden(position))
      written.push_back(fresh_like(out, hidden_snapshot_dtype(chain, position, input)));
  }
  return written;
}

std::vector<at::Tensor> fresh_gradients(const Geometry& geometry, const at::Tensor& grad,
                                        Wanted wanted, const at::Tensor& spare) {
  std::vector<at::Tensor> grads;
  grads.reserve(1 + geometry.operands.size());
  if (wanted.input() && spare.defined()) {
    grads.push_back(spare);
  } else if (wanted.input()) {
    grads.push_back(
        fresh_in_order(grad.sym_sizes(), 0, geometry.order,
                       grad.options().dtype(geometry.input_dtype.value_or(grad.scalar_type()))));
  }
  for (size_t i = 0; i < geometry.operands.size(); ++i) {
    if (!wanted.operand(i)) continue;
    const auto& [placement, dtype] = geometry.operands[i];
    grads.push_back(fresh_in_order(geometry.shape_of(i, grad.sym_sizes()), placement.first_dim,
                                   geometry.order, grad.options().dtype(dtype)));
    if (!has_work(grad)) grads.back().zero_();
  }
  return grads;
}

at::Tensor chain(const Chain& chain, const at::Tensor& input, at::TensorList operands) {
  at::Tensor out = fresh_result(chain, input);
  forward(chain, input, operands, out, /*may_overlap=*/false, nullptr);
  return out;
}

void chain_into(const Chain& chain, const at::Tensor& input, at::TensorList operands,
                const at::Tensor& out, const Host* host) {
  forward(chain, input, operands, out, /*may_overlap=*/true, host);
}

std::vector<at::Tensor> record(const Chain& chain, const SavePlan& plan, const at::Tensor& input,
                               at::TensorList operands, const at::Tensor& out, const Host* host) {
  std::vector<at::Tensor> written = with_recorded_tensors(chain, plan, out, input.scalar_type());
  forward(chain, input, operands, out, out.is_same(input), host, &plan,
          at::TensorList(written).slice(1));
  return written;
}

std::vector<at::Tensor> backward(const SavedForward& forward, const at::Tensor& grad,
                                 Wanted wanted) {
  const Geometry& geometry = forward.geometry;
  std::vector<at::Tensor> grads = fresh_gradients(geometry, grad, wanted, forward.spare);
  if (has_work(grad)) {
    Planner planner(forward.chain, grad, geometry.input_dtype.value_or(grad.scalar_type()),
                    geometry.order);
    bind_backward(planner, forward, wanted, grads);
    planner.run_backward();
  }
  return grads;
}

}  // namespace postops::run
