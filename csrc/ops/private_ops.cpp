#include "plan/private_calls.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "plan/run.h"
#include "pytorch/internals.h"

namespace postops::private_ops {
namespace {

template <auto kKernel>
auto find(const char* name) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name, "")
      .typed<std::remove_pointer_t<decltype(kKernel)>>();
}

// Like ATen's writers, ours return what they wrote, and its version goes up afterwards. That is how
// selective checkpointing notices that it cached a write, which its replay would skip.
at::Tensor chain_out_versioned(const at::Tensor& input, at::IntArrayRef codes,
                               at::ArrayRef<double> numbers, at::TensorList operands,
                               const at::Tensor& out) {
  const at::AutoDispatchBelowADInplaceOrView below;
  chain_out(input, {codes, numbers}, operands, out);
  out.unsafeGetTensorImpl()->bump_version();
  return out;
}

void refuse_negated(const c10::OperatorHandle&, c10::Stack*) {
  TORCH_CHECK_VALUE(false, "_record_: tensors must not be lazily negated views");
}

void register_passes(torch::Library& library) {
  library.impl("_chain", TORCH_FN(passes::chain));
  library.impl("_chain_out", TORCH_FN(passes::chain_out));
  library.impl("_record", TORCH_FN(passes::record));
  library.impl("_record_", TORCH_FN(passes::record_inplace));
  library.impl("_backward", TORCH_FN(passes::backward));
}

}  // namespace

at::Tensor chain(const at::Tensor& input, Encoded encoded, at::TensorList operands) {
  static const auto op = find<passes::chain>("torch_postops::_chain");
  return op.call(input, encoded.codes, encoded.numbers, operands);
}

void chain_out(const at::Tensor& input, Encoded encoded, at::TensorList operands,
               const at::Tensor& out) {
  static const auto op = find<passes::chain_out>("torch_postops::_chain_out");
  op.call(input, encoded.codes, encoded.numbers, operands, out);
}

std::vector<at::Tensor> record(const at::Tensor& input, Encoded encoded, at::TensorList operands,
                               const SaveCriteria& criteria) {
  static const auto op = find<passes::record>("torch_postops::_record");
  static const auto inplace_op = find<passes::record_inplace>("torch_postops::_record_");
  if (!criteria.inplace) {
    const at::DimVector order = is_stand_in(input) ? passes::result_order(input) : at::DimVector();
    return op.call(input, encoded.codes, encoded.numbers, operands, criteria.pack(), order);
  }
  auto [written, rest] =
      inplace_op.call(input, encoded.codes, encoded.numbers, operands, criteria.pack());
  rest.insert(rest.begin(), written);
  return rest;
}

std::vector<at::Tensor> backward(const at::Tensor& grad, Encoded encoded, at::TensorList saved,
                                 int64_t criteria, at::IntArrayRef geometry, Wanted wanted) {
  static const auto op = find<passes::backward>("torch_postops::_backward");
  return op.call(grad, encoded.codes, encoded.numbers, saved, criteria, geometry, wanted.bits);
}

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

// _chain's kernel is in autograd.cpp. The public operators call _chain_out only where no gradient
// is needed, and the others from below autograd.
TORCH_LIBRARY_IMPL(torch_postops, Autograd, m) {
  m.impl("_chain_out", torch::CppFunction::makeFallthrough());
  for (const char* name : {"_record", "_record_", "_backward"}) {
    m.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace postops::private_ops
