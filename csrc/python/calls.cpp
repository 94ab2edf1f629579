#include "python/calls.h"

#include <frameobject.h>
#include <torch/csrc/Exceptions.h>

#include "base/switches.h"
#include "compat/internals.h"
#include "ops/attention/attention.h"
#include "ops/product/aligned.h"
#include "ops/rotary/rotary.h"
#include "python/prepared_call.h"
#include "python/recipes.h"
#include "python/steps.h"
#include "recompute/saving.h"

namespace postops {
namespace {

namespace py = pybind11;

using BoxedCall = Boxed<std::unique_ptr<PreparedCall>>;

// run_here(call, unfused, *arguments). After a refusal, it calls unfused(the reason, the head's
// result or None, *arguments). A call that offers a recipe returns that beside its result.
PyObject* run_here(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count >= 2, "run_call: the call or its unfused form is missing");
  PreparedCall& call = *BoxedCall::in(args[0]);
  const CallDescription& description = call.description();
  const Arguments arguments(args + 2, count - 2);
  TORCH_CHECK_TYPE(arguments.size() == description.argument_count, "run_call: the call takes ",
                   description.argument_count, " arguments, got ", arguments.size());
  Recipes known;
  for (const size_t place : description.recipe_places) append_recipe(arguments[place], known);
  const SavingRecipes saving(known);
  PreparedCall::Outcome outcome = call.run(arguments, known);
  call.last_refusal = outcome.refusal;
  PyObject* result = THPVariable_Wrap(std::move(outcome.result));
  if (result && outcome.refusal) {
    const py::object head_result = py::reinterpret_steal<py::object>(result);
    const py::str reason(outcome.refusal);
    c10::SmallVector<PyObject*, 16> all{reason.ptr(), head_result.ptr()};
    all.append(arguments.begin(), arguments.end());
    result = PyObject_Vectorcall(args[1], all.data(), all.size(), nullptr);
  }
  return description.rules.offers_recipe ? with_recipe(result, std::move(outcome.recipe)) : result;
  END_HANDLE_TH_ERRORS
}

void add_to_traceback(PyObject* function) {
  const py::object frame = [&] {
    const py::error_scope pending;
    auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GetCode(function));
    return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(
        PyFrame_New(PyThreadState_Get(), code, PyFunction_GetGlobals(function), nullptr)));
  }();
  if (frame) PyTraceBack_Here(reinterpret_cast<PyFrameObject*>(frame.ptr()));
}

// run_call(at_source, call, unfused, *arguments). `at_source` is a Python function that seems to be
// on the user's line, and calls run_here(). It puts that line into errors and anomaly mode's
// traces.
PyObject* run_call(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 1 || !PyFunction_Check(args[0])) {
    return PyErr_Format(PyExc_TypeError, "run_call: the first argument must be a function");
  }
  if (in_anomaly_mode()) return PyObject_Vectorcall(args[0], args + 1, count - 1, nullptr);
  PyObject* result = run_here(nullptr, args + 1, count - 1);
  if (!result) add_to_traceback(args[0]);
  return result;
}

// run_head(kind, post_ops, *the head's arguments), for the public functions.
PyObject* run_head(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count >= 2, "run_head: the kind or the chain is missing");
  const HeadKind& kind = *Boxed<const HeadKind*>::in(args[0]);
  TORCH_CHECK_TYPE(size_t(count) == 2 + kind.argument_count, "run_head: the head takes ",
                   kind.argument_count, " arguments, got ", count - 2);
  Encoder encoder;
  if (in_torch_function_mode() || in_func_transform() || !encoder.append_all(args[1]))
    Py_RETURN_NOTIMPLEMENTED;
  at::Tensor result = kind.run_public({args + 2, kind.argument_count}, encoder);
  if (!result.defined()) Py_RETURN_NOTIMPLEMENTED;
  return THPVariable_Wrap(std::move(result));
  END_HANDLE_TH_ERRORS
}

PyMethodDef call_entries[] = {fast_call("run_call", run_call),
                              fast_call("run_here", run_here),
                              fast_call("run_head", run_head),
                              {}};

// Python passes the members by their names.
py::object prepare_call(const py::kwargs& members) {
  HANDLE_TH_ERRORS
  const auto read = [&](const char* name, auto& member) {
    member = py::cast<std::decay_t<decltype(member)>>(members[name]);
  };
  const auto expected = [](py::handle given) {
    auto [dtype, order] = given.cast<std::pair<at::ScalarType, std::vector<int64_t>>>();
    return ExpectedTensor{dtype, std::move(order)};
  };
  CallDescription d;
  if (!members["head"].is_none()) d.head = Boxed<const HeadKind*>::in(members["head"].ptr());
  read("codes", d.codes);
  read("numbers", d.numbers);
  read("may_overwrite", d.rules.may_overwrite);
  read("must_overwrite", d.rules.must_overwrite);
  read("exposed", d.rules.exposed);
  read("eager_drops_input", d.rules.eager_drops_input);
  read("eager_keeps_input_for", d.rules.eager_keeps_input_for);
  read("lowered", d.rules.lowered);
  read("is_read_once", d.rules.is_read_once);
  read("offers_recipe", d.rules.offers_recipe);
  read("kept_anyway", d.rules.kept_anyway);
  read("needs_recipe", d.needs_recipe);
  read("operand_places", d.operand_places);
  read("fast_dropout", d.fast_dropout);
  read("number_places", d.number_places);
  read("recipe_places", d.recipe_places);
  read("ranges", d.ranges);
  read("argument_count", d.argument_count);
  for (const auto [place, tensor] : members["expected_arguments"].cast<py::dict>()) {
    d.expected_arguments.emplace_back(place.cast<size_t>(), expected(tensor));
  }
  if (!members["expected_product"].is_none())
    d.expected_product = expected(members["expected_product"]);
  return BoxedCall::of(std::make_unique<PreparedCall>(std::move(d)));
  END_HANDLE_TH_ERRORS_PYBIND
}

// It gives None where a tensor is unusual.
py::object rotate_entry(py::handle given_x, py::handle given_cos, py::handle given_sin,
                        std::optional<at::ScalarType> lowered) {
  HANDLE_TH_ERRORS
  at::Tensor x, cos, sin, result;
  if (read_tensor(given_x.ptr(), x) && read_tensor(given_cos.ptr(), cos) &&
      read_tensor(given_sin.ptr(), sin)) {
    const py::gil_scoped_release no_gil;
    result = rotate(x, cos, sin, lowered);
  }
  return py::cast(result);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Likewise.
py::object aligned_linear_entry(py::handle given_input, py::handle given_weight,
                                py::handle given_bias) {
  HANDLE_TH_ERRORS
  at::Tensor input, weight, bias, result;
  if (read_tensor(given_input.ptr(), input) && read_tensor(given_weight.ptr(), weight) &&
      read_optional_tensor(given_bias.ptr(), bias)) {
    const py::gil_scoped_release no_gil;
    result = aligned_linear(input, weight, bias);
  }
  return py::cast(result);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Likewise.
py::object attention_entry(py::handle query, py::handle key, py::handle value, py::handle mask,
                           py::handle dropout_p, py::handle is_causal, py::handle scale,
                           py::handle enable_gqa, py::handle post_ops,
                           std::optional<double> least_largest_score, int64_t exposed) {
  HANDLE_TH_ERRORS
  AttentionArguments a{};
  Encoder encoder;
  const auto rate = exact_number(dropout_p.ptr()), factor = exact_number(scale.ptr());
  if (!read_tensor(query.ptr(), a.query) || !read_tensor(key.ptr(), a.key) ||
      !read_tensor(value.ptr(), a.value) || !read_optional_tensor(mask.ptr(), a.mask) || !rate ||
      !(factor || scale.is_none()) || !PyBool_Check(is_causal.ptr()) ||
      !PyBool_Check(enable_gqa.ptr()) || in_torch_function_mode() ||
      !encoder.append_all(post_ops.ptr())) {
    return py::none();
  }
  a.dropout_p = rate->real, a.is_causal = is_causal.ptr() == Py_True,
  a.enable_gqa = enable_gqa.ptr() == Py_True;
  if (factor) a.scale = factor->real;
  a.chain = std::move(encoder), a.least_largest_score = least_largest_score, a.exposed = exposed;
  at::Tensor result;
  {
    const py::gil_scoped_release no_gil;
    result = attention(std::move(a));
  }
  return py::cast(result);
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace

void add_call_entries(py::module_& module) {
  if (PyModule_AddFunctions(module.ptr(), call_entries) != 0) throw py::error_already_set();
  module.def("prepare_call", prepare_call);
  module.def("last_refusal",
             [](py::handle call) { return BoxedCall::in(call.ptr())->last_refusal.load(); });
  module.def("head_was_on_our_kernels", [](py::handle call) {
    return BoxedCall::in(call.ptr())->head_was_on_our_kernels.load();
  });
  module.def("set_functions_replaced", [](py::handle call, bool are_replaced) {
    BoxedCall::in(call.ptr())->functions_are_replaced = are_replaced;
  });
  module.def("aligned_linear", aligned_linear_entry);
  module.def("attention", attention_entry);
  module.def("rotate", rotate_entry);
  module.attr("NORM") = Boxed<const HeadKind*>::of(&kNormHead);
  module.attr("PRODUCT") = Boxed<const HeadKind*>::of(&kProductHead);
  py::class_<Switches>(module, "Switches")
      .def_readwrite("norms_must_pay", &Switches::norms_must_pay)
      .def_readwrite("products_must_pay", &Switches::products_must_pay)
      .def_readwrite("losses_must_pay", &Switches::losses_must_pay)
      .def_readwrite("gpu_chunk_rows", &Switches::gpu_chunk_rows)
      .def_readwrite("least_recipe_bytes", &Switches::least_recipe_bytes);
  module.attr("switches") = py::cast(&switches, py::return_value_policy::reference);
}

}  // namespace postops
