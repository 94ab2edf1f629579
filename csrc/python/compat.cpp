// The uses of PyTorch's private API that need Python.
#include "python/compat.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "compat/internals.h"
#include "compat/python_side.h"
#include "recompute/saving.h"

namespace postops {
namespace {

bool has_a_stand_ins_class(const at::Tensor& tensor) {
  const pybind11::gil_scoped_acquire gil;
  const pybind11::object object = pybind11::cast(tensor);
  const auto is = [&](const char* module, const char* name) {
    return pybind11::type::handle_of(object).is(pybind11::module_::import(module).attr(name));
  };
  return is("torch._subclasses.fake_tensor", "FakeTensor") ||
         is("torch._subclasses.functional_tensor", "FunctionalTensor");
}

std::optional<int64_t> hint_of_symbol(const c10::SymInt& size) {
  const pybind11::gil_scoped_acquire gil;
  const pybind11::object hint = pybind11::cast(size).attr("node").attr("hint");
  if (!PyLong_Check(hint.ptr())) return std::nullopt;
  return hint.cast<int64_t>();
}

bool has_a_checkpoints_mode() {
  const pybind11::gil_scoped_acquire gil;
  for (int64_t i = 0; i < c10::impl::TorchDispatchModeTLS::stack_len(); ++i) {
    const pybind11::handle mode =
        c10::impl::TorchDispatchModeTLS::get_stack_at(i)->ptr(getPyInterpreter());
    if (mode.attr("__module__").cast<std::string>() == "torch.utils.checkpoint") return true;
  }
  return false;
}

bool hooks_are_the_users() {
  const auto hooks = at::SavedTensorDefaultHooks::get_hooks();
  const pybind11::gil_scoped_acquire gil;
  const pybind11::handle pack = hooks->first.ptr(getPyInterpreter());
  const std::string module = pybind11::str(pybind11::getattr(pack, "__module__", pybind11::none()));
  return module != "torch.utils.checkpoint" && module != "torch.autograd.graph";
}

// The two saved-tensor hooks. They run no Python code.

constexpr const char* kIngredient = "torch_postops.Ingredient";

Ingredient* ingredient_in(PyObject* capsule) {
  return static_cast<Ingredient*>(PyCapsule_GetPointer(capsule, kIngredient));
}

PyObject* pack_hook(PyObject*, PyObject* tensor) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(THPVariable_Check(tensor), "only a tensor can be saved");
  return PyCapsule_New(new Ingredient(SavingRecipes::pack(THPVariable_Unpack(tensor))), kIngredient,
                       [](PyObject* capsule) { delete ingredient_in(capsule); });
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_hook(PyObject*, PyObject* capsule) {
  HANDLE_TH_ERRORS
  Ingredient* ingredient = ingredient_in(capsule);
  if (!ingredient) return nullptr;
  at::Tensor tensor;
  {
    std::optional<pybind11::gil_scoped_release> no_gil;
    if (ingredient->is_recomputed()) no_gil.emplace();
    tensor = ingredient->get();
    // What the recipe held is freed before the node allocates its gradients.
    if (no_gil && !graph_is_retained()) *ingredient = Ingredient::held(tensor);
  }
  return THPVariable_Wrap(std::move(tensor));
  END_HANDLE_TH_ERRORS
}

void push_recipe_hooks() {
  const pybind11::gil_scoped_acquire gil;
  static PyMethodDef definitions[] = {{"pack_recipe", pack_hook, METH_O, nullptr},
                                      {"unpack_recipe", unpack_hook, METH_O, nullptr}};
  static PyObject* const pack = PyCFunction_New(&definitions[0], nullptr);
  static PyObject* const unpack = PyCFunction_New(&definitions[1], nullptr);
  at::SavedTensorDefaultHooks::lazy_initialize();
  at::SavedTensorDefaultHooks::push_hooks({Py_NewRef(pack), getPyInterpreter()},
                                          {Py_NewRef(unpack), getPyInterpreter()});
}

}  // namespace

void connect_core_to_python() {
  static constexpr PythonSide kSide{has_a_stand_ins_class, hint_of_symbol, has_a_checkpoints_mode,
                                    hooks_are_the_users, push_recipe_hooks};
  python_side = &kSide;
}

}  // namespace postops
