// Reads Python's values, for the entries that bypass `torch.ops`. Each function declines whatever
// is unusual, and Python then takes the general path.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include "ops/chain/chain.h"
#include "ops/chain/passes/private_calls.h"

namespace postops {

using Arguments = c10::ArrayRef<PyObject*>;

inline std::optional<int64_t> exact_integer(PyObject* object) {
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow ? std::nullopt : std::optional(value);
}

inline std::optional<Number> exact_number(PyObject* object) {
  if (PyFloat_CheckExact(object)) return Number{PyFloat_AS_DOUBLE(object), std::nullopt};
  if (const auto whole = exact_integer(object)) return Number{double(*whole), whole};
  return std::nullopt;
}

// A tuple or a list of integers.
inline bool read_integers(PyObject* object, at::DimVector& integers) {
  if (!PyTuple_Check(object) && !PyList_Check(object)) return false;
  for (PyObject* item :
       Arguments(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object))) {
    const auto integer = exact_integer(item);
    if (!integer) return false;
    integers.push_back(*integer);
  }
  return true;
}

// A dense tensor that an engine can read.
inline bool read_tensor(PyObject* object, at::Tensor& tensor) {
  if (!THPVariable_CheckExact(object)) return false;
  tensor = THPVariable_Unpack(object);
  return is_ordinary(tensor) && tensor.layout() == at::kStrided && !tensor.is_nested();
}

// None leaves the tensor undefined.
inline bool read_optional_tensor(PyObject* object, at::Tensor& tensor) {
  return object == Py_None || read_tensor(object, tensor);
}

}  // namespace postops
