#include "pytorch/internals.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/utils/pybind.h>

#include "engine/engine.h"

namespace postops {

bool is_transformed(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kKeys =
      at::kFunctorchWrappedTensors |
      c10::DispatchKeySet({Key::Batched, Key::Negative, Key::ZeroTensor});
  return tensor.key_set().has_any(kKeys) || tensor._fw_grad(0).defined();
}

bool has_own_memory(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kKeys =
      at::kFunctorchWrappedTensors |
      c10::DispatchKeySet({Key::Batched, Key::Python, Key::ZeroTensor});
  return (tensor.is_cpu() || tensor.is_cuda()) && !tensor.key_set().has_any(kKeys);
}

bool is_ordinary(const at::Tensor& tensor) {
  return !tensor.key_set().has(c10::DispatchKey::Python) && engine_for(tensor.device().type()) &&
         !is_transformed(tensor);
}

bool is_stand_in(const at::Tensor& tensor) {
  if (!tensor.key_set().has(c10::DispatchKey::Python) || is_transformed(tensor)) return false;
  const pybind11::gil_scoped_acquire gil;
  const pybind11::object object = pybind11::cast(tensor);
  const auto is = [&](const char* module, const char* name) {
    return pybind11::type::handle_of(object).is(pybind11::module_::import(module).attr(name));
  };
  return is("torch._subclasses.fake_tensor", "FakeTensor") ||
         is("torch._subclasses.functional_tensor", "FunctionalTensor");
}

std::optional<int64_t> size_hint(const c10::SymInt& size) {
  if (const auto known = size.maybe_as_int()) return known;
  const pybind11::gil_scoped_acquire gil;
  const pybind11::object hint = pybind11::cast(size).attr("node").attr("hint");
  if (!PyLong_Check(hint.ptr())) return std::nullopt;
  return hint.cast<int64_t>();
}

}  // namespace postops
