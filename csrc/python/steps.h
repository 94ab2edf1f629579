// Reads Python's steps and numbers, for the direct entries.
#pragma once

#include <Python.h>
#include <structmember.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/chain/builder.h"
#include "python/arguments.h"

namespace postops {

// Where a steps.Step keeps its fields. Looking each up by name would cost a tenth of a small call.
struct StepLayout {
  PyTypeObject* type = nullptr;
  Py_ssize_t code, first, second, dim, saturate;

  static StepLayout of(pybind11::type type) {
    const auto offset = [&](const char* name) {
      const pybind11::object slot = type.attr(name);
      TORCH_CHECK_TYPE(Py_IS_TYPE(slot.ptr(), &PyMemberDescr_Type), name, " must be a slot");
      return reinterpret_cast<PyMemberDescrObject*>(slot.ptr())->d_member->offset;
    };
    return {reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr()),
            offset("_code"),
            offset("_first"),
            offset("_second"),
            offset("_dim"),
            offset("_saturate")};
  }
};
inline StepLayout step_layout;

inline PyMethodDef fast_call(const char* name,
                             PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL, nullptr};
}

struct Encoder : ChainBuilder {
  bool append_all(PyObject* steps) {
    if (!PyList_CheckExact(steps) && !PyTuple_CheckExact(steps)) return false;
    const size_t count = PySequence_Fast_GET_SIZE(steps);
    PyObject* const* first = PySequence_Fast_ITEMS(steps);
    return count <= kMaxEntries &&
           std::all_of(first, first + count, [&](PyObject* step) { return append_step(step); });
  }

  bool append_step(PyObject* step) {
    if (Py_TYPE(step) != step_layout.type) return false;
    const auto field = [&](Py_ssize_t offset) {
      PyObject* value = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(step) + offset);
      return value ? value : Py_Ellipsis;  // A slot can be empty, and no field takes this.
    };
    PyObject *operand = field(step_layout.first), *saturate = field(step_layout.saturate);
    const bool is_tensor = THPVariable_CheckExact(operand);
    const auto code = exact_integer(field(step_layout.code));
    const auto first = is_tensor ? Number{0, std::nullopt} : exact_number(operand);
    const auto second = exact_number(field(step_layout.second));
    const auto dim = exact_integer(field(step_layout.dim));
    const bool dim_fits = dim || field(step_layout.dim) == Py_None;
    if (!code || !first || !second || !dim_fits || !PyBool_Check(saturate)) return false;
    if (*code == int64_t(Code::dropout) && !is_tensor) return false;  // Python draws the mask.
    append(*code, *first, *second, is_tensor ? THPVariable_Unpack(operand) : at::Tensor(), dim,
           saturate == Py_True);
    return true;
  }
};

}  // namespace postops
