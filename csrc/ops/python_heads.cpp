#include "ops/python_heads.h"

#include <ATen/ops/conv2d.h>
#include <ATen/ops/linear.h>
#include <torch/csrc/Exceptions.h>

#include "autograd/chain_node.h"
#include "autograd/norm_node.h"
#include "autograd/product_node.h"
#include "chain/checks.h"
#include "norm/private_calls.h"
#include "ops/python_steps.h"
#include "pytorch/internals.h"

namespace postops {
namespace {

using pybind11::handle;
using pybind11::object;

object declined() { return pybind11::reinterpret_borrow<object>(Py_NotImplemented); }

object wrapped(const at::Tensor& tensor) {
  return pybind11::reinterpret_steal<object>(THPVariable_Wrap(tensor));
}

// None gives an undefined tensor.
bool read_tensor(handle given, at::Tensor& tensor) {
  if (!THPVariable_CheckExact(given.ptr())) return given.is_none();
  tensor = THPVariable_Unpack(given.ptr());
  return true;
}

bool read_steps(handle steps, Encoder& encoder) {
  return !in_torch_function_mode() && !in_func_transform() && encoder.append_all(steps.ptr()) &&
         encoder.suits_a_head();
}

// A convolution's option: one number for all spatial dimensions, or one for each.
bool read_option(handle given, size_t count, at::DimVector& numbers) {
  PyObject* one = given.ptr();
  const bool is_listed = PyTuple_Check(one) || PyList_Check(one);
  const size_t size = is_listed ? PySequence_Fast_GET_SIZE(one) : 1;
  if (size != 1 && size != count) return false;
  PyObject* const* items = is_listed ? PySequence_Fast_ITEMS(one) : &one;
  for (size_t d = 0; d < count; ++d) {
    const auto number = exact_integer(items[d % size]);
    if (!number) return false;
    numbers.push_back(*number);
  }
  return true;
}

// Returns the result and the statistics. Given those, it only normalises again, with no gradient.
// So does a batch norm without a `momentum`, by its running statistics. Tests turn `must_pay` off.
object norm_entry(int64_t kind, handle given_input, int64_t size, double eps, handle weight,
                  handle bias, handle mean, handle variance, handle momentum, handle steps,
                  handle given_statistics, bool must_pay) {
  HANDLE_TH_ERRORS
  const auto rate = momentum.is_none() ? Number{} : exact_number(momentum.ptr());
  if (!rate || (momentum.is_none() && mean.is_none())) return declined();
  Norm norm{NormKind(kind), size, eps, {}, {}};
  run::RunningStatistics running{{}, {}, rate->real};
  at::Tensor input, statistics, result;
  Encoder encoder;
  if (!read_tensor(given_input, input) || !read_tensor(given_statistics, statistics) ||
      !read_tensor(weight, norm.weight) || !read_tensor(bias, norm.bias) ||
      !read_tensor(mean, running.mean) || !read_tensor(variance, running.variance) ||
      !input.defined() || !read_steps(steps, encoder)) {
    return declined();
  }
  const auto shape = NormShape::of(norm, input);
  if (!shape || !run::takes(running, norm, input)) return declined();
  const bool is_trained = needs_grad(input, {norm.weight, norm.bias});
  if (must_pay && !statistics.defined() && !shape->pays(norm, input, is_trained)) return declined();
  const at::TensorList operands = encoder.operands;
  const Chain chain = encoder.decoded();
  check_chain("fused_postops", chain, input, operands);
  if (momentum.is_none()) statistics = run::statistics_of(running, eps);
  {
    const pybind11::gil_scoped_release no_gil;
    if (statistics.defined()) {
      result = private_calls::norm(norm, encoder.encoded(), {{0}, 0, false}, input, operands,
                                   statistics, {})[0];
    } else {
      std::tie(result, statistics) =
          differentiable_norm(norm, chain, encoder.encoded(), input, operands, running);
    }
  }
  return pybind11::make_tuple(wrapped(result), wrapped(statistics));
  END_HANDLE_TH_ERRORS_PYBIND
}

// A linear layer has no `options`. A convolution's are its spatial rank, stride, padding, dilation
// and groups. `is_addmm` says that the weight is transposed. With `falls_back`, an ordinary product
// that the kernels leave goes to PyTorch here, since the way through Python would double a small
// call. Tests turn `must_pay` off.
object product_entry(handle given_input, handle given_weight, handle given_bias,
                     pybind11::tuple options, handle steps, bool is_addmm, bool falls_back,
                     bool must_pay) {
  HANDLE_TH_ERRORS
  at::Tensor input, weight, bias, result;
  Encoder encoder;
  if (!read_tensor(given_input, input) || !read_tensor(given_weight, weight) ||
      !read_tensor(given_bias, bias) || !input.defined() || !weight.defined() ||
      !read_steps(steps, encoder)) {
    return declined();
  }
  const size_t rank = options.empty() ? 0 : options[0].cast<int>() == 1 ? 1 : 2;
  const auto groups = rank > 0 ? exact_integer(options[4].ptr()) : 1;
  at::DimVector stride, padding, dilation;
  if (rank > 0 &&
      !(groups && read_option(options[1], rank, stride) && read_option(options[2], rank, padding) &&
        read_option(options[3], rank, dilation))) {
    return declined();
  }
  const auto shape = rank == 0 ? ProductShape::of_linear(input, weight, bias, is_addmm)
                               : ProductShape::of_convolution(input, weight, bias, stride, padding,
                                                              dilation, *groups);
  const bool is_ours =
      shape && (!must_pay || shape->pays(input, weight, needs_grad(input, weight)));
  if (!is_ours && !(falls_back && rank != 1 && !is_addmm && !operators_are_watched() &&
                    ProductShape::are_ordinary(input, weight, bias))) {
    return declined();
  }
  const Chain chain = encoder.decoded();
  {
    const pybind11::gil_scoped_release no_gil;
    if (is_ours) {
      result = differentiable_product(*shape, input, weight, bias, chain, encoder.encoded(),
                                      encoder.operands);
    } else {
      result = rank == 0 ? at::linear(input, weight, bias)
                         : at::conv2d(input, weight, bias, stride, padding, dilation, *groups);
      result = chain_after_pytorchs(result, chain, encoder.encoded(), encoder.operands);
    }
  }
  return wrapped(result);
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace

void add_head_entries(pybind11::module_& module) {
  module.def("norm", norm_entry);
  module.def("product", product_entry);
}

}  // namespace postops
