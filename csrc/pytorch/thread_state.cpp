// The part of internals.h that asks about the running thread, and needs Python's headers for it.
#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/utils/pybind.h>

#include "pytorch/internals.h"

namespace postops {

bool in_anomaly_mode() { return torch::autograd::AnomalyMode::is_enabled(); }

bool graph_is_retained() { return torch::autograd::get_current_graph_task_keep_graph(); }

bool in_dispatch_mode() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0; }

bool in_selective_checkpoint() {
  if (!in_dispatch_mode()) return false;
  const pybind11::gil_scoped_acquire gil;
  for (int64_t i = 0; i < c10::impl::TorchDispatchModeTLS::stack_len(); ++i) {
    const pybind11::handle mode =
        c10::impl::TorchDispatchModeTLS::get_stack_at(i)->ptr(getPyInterpreter());
    if (mode.attr("__module__").cast<std::string>() == "torch.utils.checkpoint") return true;
  }
  return false;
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
  return at::SavedTensorDefaultHooks::is_enabled() && !has_saved_tensor_hooks() &&
         !in_func_transform();
}

bool saved_tensors_may_change() {
  const auto hooks = at::SavedTensorDefaultHooks::get_hooks();
  if (!hooks) return false;
  const pybind11::gil_scoped_acquire gil;
  const pybind11::handle pack = hooks->first.ptr(getPyInterpreter());
  const std::string module = pybind11::str(pybind11::getattr(pack, "__module__", pybind11::none()));
  return module != "torch.utils.checkpoint" && module != "torch.autograd.graph";
}

void push_saved_tensor_hooks(PyObject* pack, PyObject* unpack) {
  at::SavedTensorDefaultHooks::lazy_initialize();
  at::SavedTensorDefaultHooks::push_hooks({Py_NewRef(pack), getPyInterpreter()},
                                          {Py_NewRef(unpack), getPyInterpreter()});
}

void pop_saved_tensor_hooks() { at::SavedTensorDefaultHooks::pop_hooks(); }

bool set_saved_tensor_hooks_aside(bool are_aside) {
  return at::SavedTensorDefaultHooks::set_tracing(are_aside);
}

}  // namespace postops
