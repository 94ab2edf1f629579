// The part of internals.h that asks about the running thread.
#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/graph_task.h>

#include "compat/internals.h"
#include "compat/python_side.h"

namespace postops {

bool autograd_is_bypassed() {
  return c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

bool in_func_transform() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

bool in_torch_function_mode() { return at::impl::torch_function_mode_enabled(); }

bool operators_are_watched() {
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return (included | c10::default_included_set) != c10::default_included_set;
}

bool in_anomaly_mode() { return torch::autograd::AnomalyMode::is_enabled(); }

bool graph_is_retained() { return torch::autograd::get_current_graph_task_keep_graph(); }

bool in_dispatch_mode() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0; }

bool in_selective_checkpoint() {
  return in_dispatch_mode() && (!python_side || python_side->in_selective_checkpoint());
}

std::optional<at::ScalarType> autocast_dtype(at::Device device) {
  if (!at::autocast::is_autocast_available(device.type())) return std::nullopt;
  if (!at::autocast::is_autocast_enabled(device.type())) return std::nullopt;
  return at::autocast::get_autocast_dtype(device.type());
}

bool autocast_has_rule(const char* name, at::Device device) {
  return autocast_dtype(device) &&
         c10::Dispatcher::singleton().findSchemaOrThrow(name, "").hasKernelForDispatchKey(
             at::autocast::get_autocast_dispatch_key_from_device_type(device.type()));
}

at::Tensor cast_by_autocast(const at::Tensor& tensor, at::ScalarType dtype) {
  return at::autocast::cached_cast(dtype, tensor, tensor.device().type());
}

bool float32_is_lowered(bool for_convolutions) {
  const at::Float32Precision precision = at::globalContext().float32Precision(
      at::Float32Backend::MKLDNN, for_convolutions ? at::Float32Op::CONV : at::Float32Op::MATMUL);
  return precision != at::Float32Precision::NONE && precision != at::Float32Precision::IEEE;
}

size_t saved_tensor_hook_count() {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.size();
}

bool saved_tensor_hooks_are_free() {
  return python_side && at::SavedTensorDefaultHooks::is_enabled() && !has_saved_tensor_hooks() &&
         !in_func_transform();
}

bool saved_tensors_may_change() {
  return at::SavedTensorDefaultHooks::get_hooks() &&
         (!python_side || python_side->saved_tensors_may_change());
}

void pop_saved_tensor_hooks() { at::SavedTensorDefaultHooks::pop_hooks(); }

bool set_saved_tensor_hooks_aside(bool are_aside) {
  return at::SavedTensorDefaultHooks::set_tracing(are_aside);
}

}  // namespace postops
