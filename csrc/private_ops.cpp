#include "private_ops.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "passes.h"

namespace postops::private_ops {
namespace {

template <auto kKernel>
auto find(const char* name) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name, "")
      .typed<std::remove_pointer_t<decltype(kKernel)>>();
}

// The version goes up before the write, because that is what refuses an inference tensor.
void prepare_write(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(!tensor.is_neg(), "fused_postops: a pass cannot write a lazily negated view");
  tensor.unsafeGetTensorImpl()->bump_version();
}

void chain_out_versioned(const at::Tensor& input, at::IntArrayRef codes,
                         at::ArrayRef<double> numbers, at::TensorList operands,
                         const at::Tensor& out) {
  prepare_write(out);
  const at::AutoDispatchBelowADInplaceOrView below;
  chain_out(input, {codes, numbers}, operands, out);
}

std::vector<at::Tensor> record_versioned(const at::Tensor& input, at::IntArrayRef codes,
                                         at::ArrayRef<double> numbers, at::TensorList operands,
                                         int64_t request) {
  prepare_write(input);
  const at::AutoDispatchBelowADInplaceOrView below;
  Request inplace = Request::unpack(request);
  inplace.inplace = true;
  return record(input, {codes, numbers}, operands, inplace);
}

void register_passes(torch::Library& library) {
  library.impl("_chain", TORCH_FN(passes::chain));
  library.impl("_chain_out", TORCH_FN(passes::chain_out));
  library.impl("_record", TORCH_FN(passes::record<false>));
  library.impl("_record_", TORCH_FN(passes::record<true>));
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
                               const Request& request) {
  static const auto op = find<passes::record<false>>("torch_postops::_record");
  static const auto inplace_op = find<passes::record<true>>("torch_postops::_record_");
  return (request.inplace ? inplace_op : op)
      .call(input, encoded.codes, encoded.numbers, operands, request.pack());
}

std::vector<at::Tensor> backward(const at::Tensor& grad, Encoded encoded, at::TensorList saved,
                                 int64_t request, at::IntArrayRef geometry, Wanted wanted) {
  static const auto op = find<passes::backward>("torch_postops::_backward");
  return op.call(grad, encoded.codes, encoded.numbers, saved, request, geometry, wanted.bits);
}

TORCH_LIBRARY_FRAGMENT(torch_postops, m) {
  m.def("_chain(Tensor input, int[] codes, float[] numbers, Tensor[] operands) -> Tensor");
  m.def(
      "_chain_out(Tensor input, int[] codes, float[] numbers, Tensor[] operands, Tensor(a!) out) "
      "-> ()");
  m.def(
      "_record(Tensor input, int[] codes, float[] numbers, Tensor[] operands, int request) -> "
      "Tensor[]");
  m.def(
      "_record_(Tensor(a!) input, int[] codes, float[] numbers, Tensor[] operands, int request) -> "
      "Tensor[]");
  m.def(
      "_backward(Tensor grad, int[] codes, float[] numbers, Tensor[] saved, int request, int[] "
      "geometry, int wanted) -> Tensor[]");
}

TORCH_LIBRARY_IMPL(torch_postops, CPU, m) { register_passes(m); }
TORCH_LIBRARY_IMPL(torch_postops, Meta, m) { register_passes(m); }
#ifdef POSTOPS_WITH_CUDA
TORCH_LIBRARY_IMPL(torch_postops, CUDA, m) { register_passes(m); }
#endif

TORCH_LIBRARY_IMPL(torch_postops, ADInplaceOrView, m) {
  m.impl("_chain_out", TORCH_FN(chain_out_versioned));
  m.impl("_record_", TORCH_FN(record_versioned));
}

// Our own calls to these come from below autograd. _chain's kernel is in autograd.cpp.
TORCH_LIBRARY_IMPL(torch_postops, Autograd, m) {
  m.impl("_record", torch::autograd::autogradNotImplementedFallback());
  m.impl("_backward", torch::autograd::autogradNotImplementedFallback());
  // That fallback would skip the kernels above.
  m.impl("_chain_out", torch::CppFunction::makeFallthrough());
  m.impl("_record_", torch::CppFunction::makeFallthrough());
}

}  // namespace postops::private_ops
