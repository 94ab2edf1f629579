// torch_postops._C. Its entries reach the public operators without torch.ops' argument boxing,
// which would cost more than a small tensor's whole pass. They leave anything unusual, bad
// arguments included, to Python, by returning NotImplemented.
#include <ATen/core/dispatch/Dispatcher.h>
#include <Python.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "base/switches.h"
#include "compat/internals.h"
#include "kernels/common/engine.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/thresholds.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/private_calls.h"
#include "ops/product/shape.h"
#include "python/calls.h"
#include "python/compat.h"
#include "python/losses.h"
#include "python/recipes.h"
#include "python/steps.h"

namespace postops {
namespace {

constexpr int64_t kMaxBriefElements = 4096;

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

void check_encoded(const at::Tensor& input, const std::vector<int64_t>& codes,
                   const std::vector<double>& numbers, const std::vector<at::Tensor>& operands) {
  HANDLE_TH_ERRORS
  constexpr const char* kOp = "fused_postops";
  check_chain(kOp, decode(kOp, {codes, numbers}, operands.size()), input, operands);
  END_HANDLE_TH_ERRORS_PYBIND
}

PyMethodDef entries[] = {fast_call("relu", relu),
                         fast_call("leaky_relu", leaky_relu),
                         fast_call("fused_postops", fused_postops),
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
  connect_core_to_python();
  if (PyModule_AddFunctions(module.ptr(), entries) != 0) throw pybind11::error_already_set();
  module.def("set_step_type", [](pybind11::type type) { step_layout = StepLayout::of(type); });
  add_call_entries(module);
  add_loss_entries(module);
  add_recipe_entries(module);
  module.def("check_chain", check_encoded);
  module.def("step_table", step_table);
  module.def("tile_counts",
             [] { return std::pair(tile_counts.all.load(), tile_counts.direct.load()); });
  module.def("products_take", products_take);
  module.def("cpu_thresholds", cpu_thresholds);
  module.attr("TENSOR_OPERAND") = int64_t(kTensorOperand);
  module.attr("HAS_DIM") = int64_t(kHasDim);
  module.attr("SATURATE") = int64_t(kSaturate);
  module.attr("FIRST_IS_INTEGER") = int64_t(kFirstIsInteger);
  module.attr("SECOND_IS_INTEGER") = int64_t(kSecondIsInteger);
  module.attr("FROM_FLOAT16") = int64_t(kFromFloat16);
  module.attr("FROM_BFLOAT16") = int64_t(kFromBFloat16);
  module.attr("ROUNDS_NUMBERS") = int64_t(kRoundsNumbers);
  module.attr("MAX_ENTRIES") = kMaxEntries;
  module.attr("MAX_STEPS") = kMaxSteps;
  module.attr("MAX_PASS_STEPS") = kMaxPassSteps;
  module.attr("MAX_PASS_OPERANDS") = kMaxPassOperands;
  module.def("instruction_set", [] { return cpu::best_kernel().instruction_set; });
  module.def("on_gpu", on_gpu);
  module.def("has_cuda_kernels", [] { return engine_for(c10::DeviceType::CUDA) != nullptr; });
}

}  // namespace postops
