#include "ops/chain/plain/second_backward.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include "compat/internals.h"
#include "ops/chain/passes/private_calls.h"
#include "ops/chain/plain/plain_backward.h"
#include "ops/chain/plain/slices.h"

namespace postops {
namespace {

using Tensors = std::vector<at::Tensor>;

// One forward pass, whose operands are viewed so that they broadcast to the input.
class SlicedForward {
 public:
  SlicedForward(const SavedForward& forward, const at::Tensor& whole)
      : given_(forward), whole_(whole), broadcast_(forward) {
    for (const int i : forward.plan.operands) {
      at::Tensor& saved = broadcast_.saved[*forward.plan.saved_operand(i)];
      saved = broadcastable(i, saved);
    }
    for (auto& [placement, dtype] : broadcast_.geometry.operands) {
      placement.rank =
          placement.rank == 0 || whole.dim() == 0 ? 0 : whole.dim() - placement.first_dim;
      placement.first_dim = whole.dim() - placement.rank;
      dtype = computed_type(dtype);  // The slices' sums are added up before they are rounded.
    }
  }

  // For a tensor that has the shape of operand i.
  at::Tensor broadcastable(int i, const at::Tensor& tensor) const {
    if (!tensor.defined() || tensor.dim() == 0) return tensor;
    return aligned(tensor, given_.geometry.operands[i].placement, whole_.dim());
  }

  ResultKind kind_of_operand(int i) const {
    const c10::SymDimVector shape = broadcast_.geometry.shape_of(i, whole_.sym_sizes());
    return {at::DimVector(C10_AS_INTARRAYREF_SLOW(shape)), given_.geometry.operands[i].dtype};
  }
  ResultKind kind_of_saved(size_t index) const {
    const at::Tensor& saved = broadcast_.saved[index];
    return {at::DimVector(saved.sizes()), saved.scalar_type()};
  }

  Tensors run(Tensors others, c10::ArrayRef<ResultKind> results,
              c10::function_ref<Tensors(SavedForward& slice, Tensors& others)> function) const {
    const bool has_masks = given_.plan.mask_planes > 0;
    const size_t count = others.size();
    others.insert(others.end(), broadcast_.saved.begin() + has_masks, broadcast_.saved.end());
    others.push_back(whole_);
    const auto on_slice = [&](Tensors parts, int64_t offset) {
      SavedForward slice = broadcast_;
      std::copy(parts.begin() + count, parts.end() - 1, slice.saved.begin() + has_masks);
      if (has_masks) {
        slice.saved[0] =
            slice.saved[0].slice(1, offset / 8, (offset + parts.back().numel() + 7) / 8);
        slice.first_mask_bit = offset % 8;
      }
      parts.resize(count);
      return function(slice, parts);
    };
    return in_slices(whole_, given_.geometry.order, UINT64_MAX, others, results, on_slice);
  }

 private:
  const SavedForward& given_;
  const at::Tensor& whole_;
  SavedForward broadcast_;
};

// It runs backward again under autograd, and lets that differentiate it.
Tensors second_backward_of_slice(SavedForward& forward, at::Tensor grad, at::TensorList directions,
                                 c10::ArrayRef<bool> needed) {
  const bool creates_graph = at::GradMode::is_enabled();
  const at::AutoGradMode records(true);
  Tensors variables;
  for (size_t i = 0; i < needed.size(); ++i) {
    at::Tensor& tensor = i == 0 ? grad : forward.saved[i - 1];
    if (!creates_graph) tensor = tensor.detach();
    if (!needed[i]) continue;
    // The view keeps the derivative from following one saved tensor's graph back to another.
    tensor = tensor.to(computed_type(tensor.scalar_type())).view_as(tensor);
    if (!tensor.requires_grad()) tensor.set_requires_grad(true);
    variables.push_back(tensor);
  }
  Wanted wanted{0};
  for (size_t i = 0; i < directions.size(); ++i)
    wanted.bits |= int64_t(directions[i].defined()) << i;
  Tensors arriving(forward.chain.size() + 1), outputs, output_grads, grads(needed.size());
  arriving.back() = grad;
  const Tensors first = plain_backward(forward, arriving, wanted);
  for (size_t i = 0; i < first.size(); ++i) {
    if (!first[i].defined() || !first[i].requires_grad()) continue;
    outputs.push_back(first[i]);
    output_grads.push_back(directions[i].to(first[i].scalar_type()));
  }
  if (outputs.empty() || variables.empty()) return grads;
  const Tensors found = torch::autograd::grad(outputs, variables, output_grads, creates_graph,
                                              creates_graph, /*allow_unused=*/true);
  auto next = found.begin();
  for (size_t i = 0; i < needed.size(); ++i) {
    if (needed[i]) grads[i] = *next++;
  }
  return grads;
}

}  // namespace

Tensors sliced_backward(const SavedForward& forward, at::TensorList arriving, Wanted wanted) {
  const auto is_usual = [](const at::Tensor& t) { return !t.defined() || is_ordinary(t); };
  if (at::GradMode::is_enabled() || !std::all_of(arriving.begin(), arriving.end(), is_usual))
    return plain_backward(forward, arriving, wanted);
  const at::Tensor& whole =
      *std::find_if(arriving.begin(), arriving.end(), std::mem_fn(&at::Tensor::defined));
  const Geometry& geometry = forward.geometry;
  const SlicedForward sliced(forward, whole);
  std::vector<ResultKind> results{
      {at::DimVector(whole.sizes()), geometry.input_dtype.value_or(whole.scalar_type())}};
  for (size_t i = 0; i < geometry.operands.size(); ++i)
    results.push_back(sliced.kind_of_operand(i));
  Tensors grads = sliced.run(arriving.vec(), results, [&](SavedForward& slice, Tensors& parts) {
    return plain_backward(slice, parts, wanted);
  });
  for (size_t i = 1; i < grads.size(); ++i) {
    if (grads[i].defined())
      grads[i] = grads[i].reshape_symint(geometry.shape_of(i - 1, whole.sym_sizes()));
  }
  return grads;
}

Tensors second_backward(const SavedForward& forward, const at::Tensor& grad,
                        at::TensorList directions, c10::ArrayRef<bool> needed) {
  const NoAutocast no_autocast;
  const SlicedForward sliced(forward, grad);
  Tensors others{grad, directions[0]};
  for (size_t i = 1; i < directions.size(); ++i)
    others.push_back(sliced.broadcastable(i - 1, directions[i]));
  std::vector<ResultKind> results{{at::DimVector(grad.sizes()), grad.scalar_type()}};
  for (size_t i = 0; i < forward.saved.size(); ++i) results.push_back(sliced.kind_of_saved(i));
  Tensors grads = sliced.run(others, results, [&](SavedForward& slice, Tensors& parts) {
    return second_backward_of_slice(slice, parts[0], at::TensorList(parts).slice(1), needed);
  });
  for (size_t i = 1; i < grads.size(); ++i) {
    if (grads[i].defined()) grads[i] = grads[i].reshape(forward.saved[i - 1].sizes());
  }
  return grads;
}

}  // namespace postops
