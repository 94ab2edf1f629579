#include "python/recipes.h"

#include <torch/csrc/Exceptions.h>

#include "compat/internals.h"
#include "ops/chain/autograd/fan_out.h"
#include "ops/chain/autograd/twin.h"
#include "ops/chain/checks.h"
#include "ops/fused/copies.h"
#include "ops/pooling/max_pool.h"
#include "python/arguments.h"
#include "recompute/saving.h"

namespace postops {
namespace {

namespace py = pybind11;

constexpr size_t kMaxIngredients = 62;  // Each has a bit in a set.

Recipes recipes_in(PyObject* tuple) {
  TORCH_CHECK_TYPE(PyTuple_Check(tuple), "the recipes must be a tuple");
  Recipes known;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i)
    append_recipe(PyTuple_GET_ITEM(tuple, i), known);
  return known;
}

// The function may be the name of the first argument's method.
PyObject* call(PyObject* function, PyObject* const* args, size_t count, PyObject* keywords) {
  TORCH_CHECK_TYPE(count > 0 || !PyUnicode_Check(function), "a method needs its tensor");
  return (PyUnicode_Check(function) ? PyObject_VectorcallMethod : PyObject_Vectorcall)(
      function, args, count, keywords);
}

// call_saving(function, recipes, *args, **kwargs)
PyObject* call_saving(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count >= 2, "call_saving: the function or the recipes are missing");
  const Recipes known = recipes_in(args[1]);
  const SavingRecipes saving(known);
  return call(args[0], args + 2, count - 2, keywords);
  END_HANDLE_TH_ERRORS
}

// A call of one of PyTorch's functions, with its tensors taken out so that it holds none.
class CallAgain {
 public:
  // `tensors` gets those among the arguments, and in the lists among them.
  CallAgain(PyObject* function, Arguments arguments, PyObject* keywords,
            std::vector<at::Tensor>& tensors)
      : function_(py::reinterpret_borrow<py::object>(function)),
        keywords_(py::reinterpret_borrow<py::object>(keywords)) {
    const auto take = [&](py::handle item) {
      if (!THPVariable_Check(item.ptr())) return py::reinterpret_borrow<py::object>(item);
      tensors.push_back(THPVariable_Unpack(item.ptr()));
      return place_of_tensor();
    };
    for (PyObject* argument : arguments) arguments_.push_back(mapped(argument, take));
  }

  py::object run(at::TensorList tensors) const {
    auto next = tensors.begin();
    const auto put = [&](py::handle item) {
      return item.is(place_of_tensor()) ? py::cast(*next++)
                                        : py::reinterpret_borrow<py::object>(item);
    };
    std::vector<py::object> filled;
    std::vector<PyObject*> pointers;
    for (const py::object& argument : arguments_) {
      pointers.push_back(filled.emplace_back(mapped(argument, put)).ptr());
    }
    const size_t positional = pointers.size() - (keywords_ ? py::len(keywords_) : 0);
    PyObject* result = call(function_.ptr(), pointers.data(), positional, keywords_.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

 private:
  static py::object place_of_tensor() {
    return py::reinterpret_borrow<py::object>(Py_NotImplemented);
  }

  template <class Function>
  static py::object mapped(py::handle argument, Function function) {
    const bool is_list = PyList_Check(argument.ptr());
    if (!is_list && !PyTuple_CheckExact(argument.ptr())) return function(argument);
    py::list items;
    for (const py::handle item : argument) items.append(function(item));
    return is_list ? py::object(items) : py::tuple(items);
  }

  py::object function_, keywords_;
  std::vector<py::object> arguments_;
};

RecipePointer recipe_for(const at::Tensor& result, std::unique_ptr<CallAgain> call,
                         at::TensorList tensors, TensorBits exposed,
                         c10::ArrayRef<RecipePointer> known) {
  const auto is_readable = [](const at::Tensor& t) { return is_ordinary(t) && is_strided(t); };
  if (tensors.size() > kMaxIngredients ||
      !std::all_of(tensors.begin(), tensors.end(), is_readable)) {
    return nullptr;
  }
  // Some operators give their argument back, if it is laid out as they want.
  const auto is_result = [&](const at::Tensor& tensor) { return tensor.is_alias_of(result); };
  if (std::any_of(tensors.begin(), tensors.end(), is_result)) return find_recipe(known, result);
  if (!result.is_non_overlapping_and_dense() || result.nbytes() != result.storage().nbytes())
    return nullptr;
  auto ingredients = gather_ingredients(tensors, {0, exposed}, result.numel(), known);
  if (!ingredients) return nullptr;

  const std::shared_ptr<CallAgain> shared(call.release(), [](CallAgain* owned) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    delete owned;
  });
  const auto compute = [shared,
                        is_float32 = result.scalar_type() == at::kFloat](at::TensorList given) {
    std::vector<at::Tensor> inputs = given.vec();
    // Autocast may have widened them in forward.
    for (at::Tensor& input : inputs) {
      if (is_float32 && input.is_floating_point() && input.itemsize() == 2)
        input = input.to(at::kFloat);
    }
    const py::gil_scoped_acquire gil;
    return shared->run(inputs).cast<at::Tensor>();
  };
  return std::make_shared<Recipe>(result, compute, std::move(*ingredients));
}

// call_with_recipe(function, exposed, recipes, *args, **kwargs) gives the result of a pure
// function, and its recipe. `exposed` is a set of the tensors among the arguments, as in Holding.
PyObject* call_with_recipe(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count >= 3, "call_with_recipe: some arguments are missing");
  const Recipes known = recipes_in(args[2]);
  py::object object;
  {
    const SavingRecipes saving(known);
    object = py::reinterpret_steal<py::object>(call(args[0], args + 3, count - 3, keywords));
  }
  at::Tensor result;
  RecipePointer recipe;
  if (object && read_tensor(object.ptr(), result) && is_worth_a_recipe(result)) {
    std::vector<at::Tensor> tensors;
    const Arguments all(args + 3, count - 3 + (keywords ? PyTuple_GET_SIZE(keywords) : 0));
    auto again = std::make_unique<CallAgain>(args[0], all, keywords, tensors);
    recipe = recipe_for(result, std::move(again), tensors, py::cast<TensorBits>(args[1]), known);
  }
  return with_recipe(object.release().ptr(), std::move(recipe));
  END_HANDLE_TH_ERRORS
}

py::object pair_of(const at::Tensor& tensor, RecipePointer recipe) {
  return py::reinterpret_steal<py::object>(
      with_recipe(THPVariable_Wrap(tensor), std::move(recipe)));
}

py::object copy_entry(std::optional<TensorBits> exposed, const py::tuple& recipes,
                      const at::Tensor& tensor, at::ScalarType dtype, bool is_contiguous,
                      bool is_shared) {
  const Recipes known = recipes_in(recipes.ptr());
  const auto [copy, recipe] = [&] {
    const py::gil_scoped_release no_gil;
    return copy_with_recipe(tensor, {dtype, is_contiguous, is_shared}, exposed, known);
  }();
  return pair_of(copy, recipe);
}

// An alias for a reader whose backward wants only its shape, and the blank recipe for that reader.
py::object for_its_shape(const at::Tensor& tensor) {
  const bool suits =
      recipes_can_read(tensor) && !tensor.is_inference() && is_worth_a_recipe(tensor);
  const at::Tensor alias = suits ? alias_of(tensor) : tensor;
  return pair_of(alias, suits ? Recipe::blank(alias) : nullptr);
}

// Calls the function. Also returns the tensors that its nodes hold for backward, and the storage
// and size of each that they will compute again.
py::tuple watch_saving(const py::function& function) {
  std::vector<at::Tensor> held;
  std::vector<std::pair<intptr_t, size_t>> recomputed;
  const auto note = [&](const Ingredient& ingredient) {
    ingredient.visit([&](const at::Tensor& tensor) { held.push_back(tensor); },
                     [&](const Recipe& recipe) {
                       const auto [address, bytes] = recipe.result_storage();
                       recomputed.emplace_back(intptr_t(address), bytes);
                     });
  };
  const SavingRecipes::Watcher watcher = note;
  const SavingRecipes saving(&watcher);
  const py::object result = function();
  return py::make_tuple(result, held, recomputed);
}

// What a chain would keep: its tensors as bits, and the positions of its snapshots.
py::tuple plan_saves(const std::vector<int64_t>& codes, const std::vector<double>& numbers,
                     size_t operand_count, int64_t wanted, int64_t large_operands) {
  const SavePlan plan(decode_one_pass({codes, numbers}, operand_count),
                      {{wanted}, large_operands, false});
  return py::make_tuple(plan.kept_tensors(),
                        std::vector<int>(plan.snapshots.begin(), plan.snapshots.end()));
}

template <PyObject* (*kFunction)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*)>
PyMethodDef with_keywords(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kFunction)),
          METH_FASTCALL | METH_KEYWORDS, nullptr};
}

PyMethodDef recipe_entries[] = {with_keywords<call_saving>("call_saving"),
                                with_keywords<call_with_recipe>("call_with_recipe"),
                                {}};

}  // namespace

void append_recipe(PyObject* recipe, Recipes& recipes) {
  if (recipe != Py_None) recipes.push_back(Boxed<RecipePointer>::in(recipe));
}

PyObject* with_recipe(PyObject* result, RecipePointer recipe) {
  if (!result) return nullptr;
  const py::object boxed = recipe ? Boxed<RecipePointer>::of(std::move(recipe)) : py::none();
  return Py_BuildValue("NO", result, boxed.ptr());
}

void add_recipe_entries(py::module_& module) {
  if (PyModule_AddFunctions(module.ptr(), recipe_entries) != 0) throw py::error_already_set();
  using torch::wrap_pybind_function, torch::wrap_pybind_function_no_gil;
  module.def("copy_with_recipe", wrap_pybind_function(copy_entry));
  module.def("fan_out", wrap_pybind_function(fan_out));
  module.def("for_its_shape", wrap_pybind_function(for_its_shape));
  module.attr("MAX_INGREDIENTS") = kMaxIngredients;
  module.def("watch_saving", watch_saving);
  module.def("plan_saves", wrap_pybind_function(plan_saves));
  module.def("lean_max_pool2d", wrap_pybind_function_no_gil(lean_max_pool2d));
}

}  // namespace postops
