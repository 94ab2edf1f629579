// The private operators, each one pass of an engine. `torch.ops` lets anyone call them with
// anything.

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "compat/internals.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/run.h"

namespace postops {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr const char* kOp = "fused_postops";

Chain checked_chain(const at::Tensor& input, Encoded encoded, at::TensorList operands) {
  Chain chain = decode_one_pass(encoded, operands.size());
  check_chain(kOp, chain, input, operands);
  return chain;
}

at::Tensor chain(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                 at::TensorList operands) {
  return run::chain(checked_chain(input, {codes, numbers}, operands), input, operands);
}

at::Tensor chain_with_autograd(const at::Tensor& input, at::IntArrayRef codes,
                               at::ArrayRef<double> numbers, at::TensorList operands) {
  const Encoded encoded{codes, numbers};
  return differentiable_chain(checked_chain(input, encoded, operands), encoded, input, operands);
}

at::Tensor chain_out(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                     at::TensorList operands, const at::Tensor& out) {
  const Chain steps = checked_chain(input, {codes, numbers}, operands);
  check_destination(kOp, "out", out, steps, input);
  run::chain_into(steps, input, operands, out);
  return out;
}

// Like ATen's writers, ours return what they wrote, and its version goes up afterwards. That is how
// selective checkpointing notices that it cached a write, which its replay would skip.
at::Tensor chain_out_versioned(const at::Tensor& input, at::IntArrayRef codes,
                               at::ArrayRef<double> numbers, at::TensorList operands,
                               const at::Tensor& out) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("torch_postops::_chain_out", "")
                             .typed<decltype(chain_out)>();
  const BelowAutograd below;
  op.call(input, codes, numbers, operands, out);
  bump_version(out);
  return out;
}

// A traced backward numbers the masks by the traced order, whatever strides the input has later.
at::Tensor result_in_order(const Chain& chain, const at::Tensor& input,
                           at::IntArrayRef traced_order) {
  at::Tensor result = fresh_result(chain, input);
  if (traced_order.empty()) return result;
  const at::DimVector order = memory_order(result);
  if (traced_order.equals(order)) return result;
  TORCH_CHECK_VALUE(
      std::is_permutation(order.begin(), order.end(), traced_order.begin(), traced_order.end()),
      "_record: the order must list ", input.dim(), " dimensions, got ", traced_order);
  return fresh_in_order(input.sym_sizes(), 0, traced_order, result.options());
}

Chain checked_for_recording(const at::Tensor& input, Encoded encoded, at::TensorList operands) {
  Chain chain = checked_chain(input, encoded, operands);
  TORCH_CHECK_TYPE(input.is_floating_point(), kOp, ": only a floating input has gradients, got ",
                   input.scalar_type());
  TORCH_CHECK_TYPE(!quantizes(chain), kOp, ": a quantised result has no gradient");
  return chain;
}

Tensors record(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
               at::TensorList operands, int64_t criteria, at::IntArrayRef order) {
  const Chain steps = checked_for_recording(input, {codes, numbers}, operands);
  const SavePlan plan(steps, SaveCriteria::unpack(criteria));
  return run::record(steps, plan, input, operands, result_in_order(steps, input, order));
}

std::tuple<at::Tensor, Tensors> record_inplace(const at::Tensor& input, at::IntArrayRef codes,
                                               at::ArrayRef<double> numbers,
                                               at::TensorList operands, int64_t criteria) {
  const Chain steps = checked_for_recording(input, {codes, numbers}, operands);
  check_destination(kOp, "input", input, steps, input);
  const SavePlan plan(steps, SaveCriteria::unpack(criteria));
  const Tensors written = run::record(steps, plan, input, operands, input);
  return {input, Tensors(written.begin() + 1, written.end())};
}

Tensors backward(const at::Tensor& grad, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                 at::TensorList saved, int64_t packed_criteria, at::IntArrayRef packed_geometry,
                 int64_t wanted) {
  const SavedForward forward = SavedForward::checked(grad, {codes, numbers}, saved, packed_criteria,
                                                     packed_geometry, {wanted});
  return run::backward(forward, grad, {wanted});
}

void refuse_negated(const c10::OperatorHandle&, c10::Stack*) {
  TORCH_CHECK_VALUE(false, "_record_: tensors must not be lazily negated views");
}

void register_passes(torch::Library& library) {
  library.impl("_chain", TORCH_FN(chain));
  library.impl("_chain_out", TORCH_FN(chain_out));
  library.impl("_record", TORCH_FN(record));
  library.impl("_record_", TORCH_FN(record_inplace));
  library.impl("_backward", TORCH_FN(backward));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_postops, m) {
  for (const char* schema : {
           "_chain(Tensor input, int[] codes, float[] numbers, Tensor[] operands) -> Tensor",
           "_chain_out(Tensor input, int[] codes, float[] numbers, Tensor[] operands, Tensor(a!) "
           "out) -> Tensor(a!)",
           "_record(Tensor input, int[] codes, float[] numbers, Tensor[] operands, int request, "
           "int[] order) -> Tensor[]",
           "_record_(Tensor(a!) input, int[] codes, float[] numbers, Tensor[] operands, int "
           "request) -> (Tensor(a!), Tensor[])",
           "_backward(Tensor grad, int[] codes, float[] numbers, Tensor[] saved, int request, "
           "int[] geometry, int wanted) -> Tensor[]",
       }) {
    // Results take their strides from the arguments, so Inductor must pass the ones it traced.
    m.def(schema, {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides});
  }
}

TORCH_LIBRARY_IMPL(torch_postops, CPU, m) { register_passes(m); }
TORCH_LIBRARY_IMPL(torch_postops, Meta, m) { register_passes(m); }
#ifdef POSTOPS_WITH_CUDA
TORCH_LIBRARY_IMPL(torch_postops, CUDA, m) { register_passes(m); }
#endif

// _record_'s version is bumped by its autograd node.
TORCH_LIBRARY_IMPL(torch_postops, ADInplaceOrView, m) {
  m.impl("_chain_out", TORCH_FN(chain_out_versioned));
}

// PyTorch's fallback cannot handle this many results.
TORCH_LIBRARY_IMPL(torch_postops, Negative, m) {
  m.impl("_record_", torch::CppFunction::makeFromBoxedFunction<refuse_negated>());
}

// The public operators call _chain_out only where no gradient is needed, and the last three from
// below autograd.
TORCH_LIBRARY_IMPL(torch_postops, Autograd, m) {
  m.impl("_chain", TORCH_FN(chain_with_autograd));
  m.impl("_chain_out", torch::CppFunction::makeFallthrough());
  for (const char* name : {"_record", "_record_", "_backward"}) {
    m.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace postops
