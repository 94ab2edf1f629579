// torch_postops._C. Its entries reach the public operators without torch.ops' argument boxing,
// which would cost more than a small tensor's whole pass. They leave anything unusual, bad
// arguments included, to Python, by returning NotImplemented.
#include <ATen/core/dispatch/Dispatcher.h>
#include <Python.h>
#include <structmember.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "autograd/chain_node.h"
#include "autograd/norm_node.h"
#include "chain/checks.h"
#include "cpu/instruction_sets.h"
#include "cpu/thresholds.h"
#include "engine/engine.h"
#include "norm/private_calls.h"
#include "plan/private_calls.h"
#include "plan/save_plan.h"
#include "pytorch/internals.h"

namespace postops {
namespace {

constexpr int64_t kMaxBriefElements = 4096;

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
} step_layout;

// Whether a call is over before another thread could use the GIL, and takes no lock of autograd's.
template <class... Middle>
bool is_brief(const at::Tensor& input, [[maybe_unused]] const Middle&... middle) {
  at::TensorList operands;
  if constexpr (sizeof...(middle) == 3) operands = std::get<2>(std::tie(middle...));
  return input.is_cpu() && !dispatcher_is_needed(input, operands) &&
         input.numel() <= kMaxBriefElements && !needs_grad(input, operands);
}

// The three forms of an operator. `Middle` is what its schema has between the input and `out`.
template <class... Middle>
class Forms {
 public:
  explicit Forms(const std::string& name)
      : functional_(find(name, "").template typed<at::Tensor(const at::Tensor&, Middle...)>()),
        inplace_(find(name + "_", "").template typed<at::Tensor&(at::Tensor&, Middle...)>()),
        out_(find(name, "out")
                 .template typed<at::Tensor&(const at::Tensor&, Middle..., at::Tensor&)>()) {}

  PyObject* call(PyObject* input, PyObject* inplace, PyObject* out, Middle... middle) const {
    const bool has_out = out != Py_None;
    if (!THPVariable_CheckExact(input) || !PyBool_Check(inplace) ||
        (has_out && (inplace == Py_True || !THPVariable_CheckExact(out))) ||
        in_torch_function_mode()) {
      Py_RETURN_NOTIMPLEMENTED;
    }
    const at::Tensor& source = THPVariable_Unpack(input);
    at::Tensor result = has_out ? THPVariable_Unpack(out) : at::Tensor();
    {
      std::optional<pybind11::gil_scoped_release> no_gil;
      if (!is_brief(source, middle...)) no_gil.emplace();
      if (has_out) {
        out_.call(source, middle..., result);
      } else if (inplace == Py_True) {
        inplace_.call(result = source, middle...);
      } else {
        result = functional_.call(source, middle...);
      }
    }
    return THPVariable_Wrap(std::move(result));
  }

 private:
  static c10::OperatorHandle find(const std::string& name, const char* overload) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(("torch_postops::" + name).c_str(),
                                                          overload);
  }

  c10::TypedOperatorHandle<at::Tensor(const at::Tensor&, Middle...)> functional_;
  c10::TypedOperatorHandle<at::Tensor&(at::Tensor&, Middle...)> inplace_;
  c10::TypedOperatorHandle<at::Tensor&(const at::Tensor&, Middle..., at::Tensor&)> out_;
};

std::optional<int64_t> exact_integer(PyObject* object) {
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow ? std::nullopt : std::optional(value);
}

std::optional<Number> exact_number(PyObject* object) {
  if (PyFloat_CheckExact(object)) return Number{PyFloat_AS_DOUBLE(object), std::nullopt};
  if (const auto whole = exact_integer(object)) return Number{double(*whole), whole};
  return std::nullopt;
}

// Writes the encoding of chain.h from Python's steps.
struct Encoder {
  c10::SmallVector<int64_t, kCodesPerStep * kMaxPassSteps> codes;
  c10::SmallVector<double, kNumbersPerStep * kMaxPassSteps> numbers;
  c10::SmallVector<at::Tensor, kMaxPassOperands> operands;

  bool append_all(PyObject* steps) {
    if (!PyList_CheckExact(steps) && !PyTuple_CheckExact(steps)) return false;
    const size_t count = PySequence_Fast_GET_SIZE(steps);
    PyObject* const* first = PySequence_Fast_ITEMS(steps);
    return count <= kMaxEntries &&
           std::all_of(first, first + count, [&](PyObject* step) { return append(step); });
  }

  bool append(PyObject* step) {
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
    const int64_t flags =
        is_tensor * kTensorOperand | dim.has_value() * kHasDim | (saturate == Py_True) * kSaturate |
        first->whole.has_value() * kFirstIsInteger | second->whole.has_value() * kSecondIsInteger;
    codes.append(
        {*code, flags, dim.value_or(0), first->whole.value_or(0), second->whole.value_or(0)});
    numbers.append({first->real, second->real});
    if (is_tensor) operands.push_back(THPVariable_Unpack(operand));
    return true;
  }
};

PyObject* relu(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  static const Forms<> forms("relu");
  if (count != 3) Py_RETURN_NOTIMPLEMENTED;
  return forms.call(args[0], args[1], args[2]);
  END_HANDLE_TH_ERRORS
}

PyObject* leaky_relu(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  static const Forms<double> forms("leaky_relu");
  const auto slope = count == 4 ? exact_number(args[1]) : std::nullopt;
  if (!slope) Py_RETURN_NOTIMPLEMENTED;
  return forms.call(args[0], args[2], args[3], slope->real);
  END_HANDLE_TH_ERRORS
}

PyObject* fused_postops(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  static const Forms<at::IntArrayRef, at::ArrayRef<double>, at::TensorList> forms("fused_postops");
  Encoder encoder;
  if (count != 4 || !encoder.append_all(args[1])) Py_RETURN_NOTIMPLEMENTED;
  return forms.call(args[0], args[2], args[3], encoder.codes, encoder.numbers, encoder.operands);
  END_HANDLE_TH_ERRORS
}

// What a call of one pass that is not in place would save: all such tensors, and those of them that
// only recomputing needs, and whether it saves its result. Bit 0 is the input, and bit 1 + i is
// operand i. The third argument says whether the chain follows a normalisation that is recorded.
PyObject* kept_for_backward(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  Encoder encoder;
  if (count != 3 || !THPVariable_CheckExact(args[0]) || !encoder.append_all(args[1])) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  const at::Tensor& input = THPVariable_Unpack(args[0]);
  const at::TensorList operands = encoder.operands;
  long kept = 0, read = 0;
  bool keeps_result = false;
  const bool has_head = args[2] == Py_True;
  if (has_head || needs_grad(input, operands)) {
    const Chain chain = decode_one_pass({encoder.codes, encoder.numbers}, operands.size());
    const SavePlan plan(chain, has_head ? SaveCriteria::behind_head(input, operands)
                                        : SaveCriteria::of(input, operands, /*inplace=*/false));
    kept = plan.kept_tensors();
    read = plan.criteria.wanted.tensors_read(chain);
    keeps_result = !plan.snapshots.empty() && plan.snapshots.back() == int(chain.size());
  }
  return Py_BuildValue("llN", kept, kept & ~read, PyBool_FromLong(keeps_result));
  END_HANDLE_TH_ERRORS
}

// Returns the result and the statistics. Given those, it only normalises again, with no gradient.
// So does a batch norm without a `momentum`, by its running statistics.
pybind11::object norm(int64_t kind, pybind11::handle input, int64_t size, double eps,
                      pybind11::tuple parameters, pybind11::handle momentum, pybind11::handle steps,
                      pybind11::handle given_statistics) {
  HANDLE_TH_ERRORS
  const auto declined = pybind11::reinterpret_borrow<pybind11::object>(Py_NotImplemented);
  // The input, the statistics, the weight, the bias, and the running mean and variance.
  c10::SmallVector<at::Tensor, 6> tensors;
  const auto take = [&](pybind11::handle object) {
    if (!object.is_none() && !THPVariable_CheckExact(object.ptr())) return false;
    tensors.push_back(object.is_none() ? at::Tensor() : THPVariable_Unpack(object.ptr()));
    return true;
  };
  Encoder encoder;
  if (input.is_none() || !take(input) || !take(given_statistics) || parameters.size() != 4 ||
      !std::all_of(parameters.begin(), parameters.end(), take) || in_torch_function_mode() ||
      in_func_transform() || !encoder.append_all(steps.ptr())) {
    return declined;
  }
  const at::Tensor& x = tensors[0];
  const auto rate = momentum.is_none() ? Number{} : exact_number(momentum.ptr());
  if (!rate || (momentum.is_none() && !tensors[4].defined())) return declined;
  const Norm norm{NormKind(kind), size, eps, tensors[2], tensors[3]};
  const run::RunningStatistics running{tensors[4], tensors[5], rate->real};
  const Encoded encoded{encoder.codes, encoder.numbers};
  const at::TensorList operands = encoder.operands;
  if (!NormShape::of(norm, x) || !run::takes(running, norm, x) ||
      !std::all_of(operands.begin(), operands.end(), is_ordinary) ||
      !fits_one_pass(encoder.codes.size() / kCodesPerStep, operands.size())) {
    return declined;
  }
  const Chain chain = decode_one_pass(encoded, operands.size());
  check_chain("fused_postops", chain, x, operands);
  const at::Tensor statistics = momentum.is_none() ? run::statistics_of(running, eps) : tensors[1];
  std::pair<at::Tensor, at::Tensor> results{{}, statistics};
  {
    const pybind11::gil_scoped_release no_gil;
    if (statistics.defined()) {
      results.first =
          private_calls::norm(norm, encoded, {{0}, 0, false}, x, operands, statistics, {})[0];
    } else {
      results = differentiable_norm(norm, chain, encoded, x, operands, running);
    }
  }
  return pybind11::reinterpret_steal<pybind11::object>(
      Py_BuildValue("NN", THPVariable_Wrap(results.first), THPVariable_Wrap(results.second)));
  END_HANDLE_TH_ERRORS_PYBIND
}

void check_encoded(const at::Tensor& input, const std::vector<int64_t>& codes,
                   const std::vector<double>& numbers, const std::vector<at::Tensor>& operands) {
  HANDLE_TH_ERRORS
  constexpr const char* kOp = "fused_postops";
  check_chain(kOp, decode(kOp, {codes, numbers}, operands.size()), input, operands);
  END_HANDLE_TH_ERRORS_PYBIND
}

PyMethodDef fast_call(const char* name,
                      PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL, nullptr};
}

PyMethodDef entries[] = {fast_call("relu", relu),
                         fast_call("leaky_relu", leaky_relu),
                         fast_call("fused_postops", fused_postops),
                         fast_call("kept_for_backward", kept_for_backward),
                         {}};

pybind11::list step_table() {
  constexpr const char* kBackend[] = {"custom", "chained", "alone", "alone32"};
  pybind11::list rows;
  for (const Traits& row : kStepTraits) {
    rows.append(pybind11::make_tuple(int(row.code), row.name, row.function, row.binary,
                                     kBackend[int(row.backend)]));
  }
  return rows;
}

pybind11::dict cpu_thresholds() {
  pybind11::dict thresholds;
  for (const auto& [name, value] : cpu::kThresholds) thresholds[name] = value;
  return thresholds;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  if (PyModule_AddFunctions(module.ptr(), entries) != 0) throw pybind11::error_already_set();
  module.def("set_step_type", [](pybind11::type type) { step_layout = StepLayout::of(type); });
  module.def("norm", norm);
  module.def("check_chain", check_encoded);
  module.def("step_table", step_table);
  module.def("cpu_thresholds", cpu_thresholds);
  module.attr("TENSOR_OPERAND") = int64_t(kTensorOperand);
  module.attr("HAS_DIM") = int64_t(kHasDim);
  module.attr("SATURATE") = int64_t(kSaturate);
  module.attr("FIRST_IS_INTEGER") = int64_t(kFirstIsInteger);
  module.attr("SECOND_IS_INTEGER") = int64_t(kSecondIsInteger);
  module.attr("MAX_ENTRIES") = kMaxEntries;
  module.attr("MAX_STEPS") = kMaxSteps;
  module.attr("MAX_PASS_STEPS") = kMaxPassSteps;
  module.attr("MAX_PASS_OPERANDS") = kMaxPassOperands;
  module.def("instruction_set", [] { return cpu::best_kernel().instruction_set; });
  module.def("has_cuda_kernels", [] { return engine_for(c10::DeviceType::CUDA) != nullptr; });
}

}  // namespace postops
