// torch_postops for libtorch programs. The functions take the same tensors as the Python ones, and
// are differentiable in the same way. They throw c10::Error for a bad argument.
//
//   namespace tp = torch_postops;
//   at::Tensor y = tp::fused_postops(x, {tp::steps::add(skip), tp::steps::leaky_relu(0.2)});
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <optional>
#include <variant>

#include "torch_postops/step_list.h"

namespace torch_postops {

// A tensor that broadcasts to the input, or a number.
using Operand = std::variant<at::Tensor, c10::Scalar>;

// One step of a chain. Make it with a function of `steps`: its members may change.
struct Step {
  int64_t code;
  Operand first;
  c10::Scalar second;
  std::optional<int64_t> dim;
};

C10_EXPORT at::Tensor relu(const at::Tensor& input);
C10_EXPORT at::Tensor leaky_relu(const at::Tensor& input, double negative_slope = 0.01);
C10_EXPORT at::Tensor fused_postops(const at::Tensor& input, c10::ArrayRef<Step> post_ops);

// A function for each activation and each binary step, named as in step_list.h. `dim` lays a 1-D
// operand along that dimension of the input.
namespace steps {

#define POSTOPS_MAKER_none(...)
#define POSTOPS_MAKER_fixed(code, name, first, second, ...) \
  inline Step name() { return {code, c10::Scalar(first), second, {}}; }
#define POSTOPS_MAKER_one(code, name, first, usual, ...) \
  inline Step name(const c10::Scalar& first = usual) { return {code, first, 0, {}}; }
#define POSTOPS_MAKER_two(code, name, first, usual_first, second, usual_second, ...) \
  inline Step name(const c10::Scalar& first = usual_first,                           \
                   const c10::Scalar& second = usual_second) {                       \
    return {code, first, second, {}};                                                \
  }
#define POSTOPS_MAKER_operand(code, name, usual_dim, ...)                   \
  inline Step name(Operand other, std::optional<int64_t> dim = usual_dim) { \
    return {code, std::move(other), 0, dim};                                \
  }
#define POSTOPS_MAKER_scaled_operand(code, name, ...)                                              \
  inline Step name(Operand other, std::optional<int64_t> dim = {}, const c10::Scalar& alpha = 1) { \
    return {code, std::move(other), alpha, dim};                                                   \
  }
#define POSTOPS_MAKER_OF(code, name, kind, ...) POSTOPS_MAKER_##kind(code, name, __VA_ARGS__)
#define POSTOPS_MAKER(code, name, function, formula, cost, curvature, inductor, backend, ...) \
  POSTOPS_MAKER_OF(code, name, __VA_ARGS__, end)

POSTOPS_STEPS(POSTOPS_MAKER)

}  // namespace steps

namespace detail {
// A program that only loads a trace calls nothing here, and the linker would drop the library.
[[gnu::used]] inline at::Tensor (*const kKeepsTheLibraryLinked)(const at::Tensor&) = relu;
}  // namespace detail

}  // namespace torch_postops
