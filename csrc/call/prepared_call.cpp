#include "call/prepared_call.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/scalar_tensor.h>

#include "call/call_recipe.h"
#include "plan/allocation.h"
#include "pytorch/internals.h"

namespace postops {
namespace {

constexpr const char* kUnusual =
    "one of its tensors is a subclass or is being transformed, which may redefine any operator";

// On a GPU, the rate stands for the mask that the pass draws.
at::Tensor our_keep_mask(const at::Tensor& like, double p) {
  if (on_gpu(like.device())) return at::scalar_tensor(p, at::kDouble);
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("torch_postops::_keep_mask", "")
                             .typed<at::Tensor(const at::Tensor&, const at::Tensor&, double)>();
  return op.call(like, at::randint(INT64_MIN, INT64_MAX, {}, at::kLong), p);
}

// Like the tensor that eager's dropout would take, in the place of step k.
at::Tensor like_dropped(const Chain& chain, size_t k, const at::Tensor& input, bool has_head) {
  if (!on_gpu(input.device()) || (k == 0 && !has_head)) return input;
  const Rounding rounding = chain[k].rounding;
  return fresh_like(input, rounding == Rounding::none ? computed_type(input.scalar_type())
                                                      : scalar_type_of(rounding));
}

}  // namespace

const char* ExpectedTensor::why_not(const at::Tensor& tensor) const {
  if (tensor.scalar_type() != dtype)
    return "one of its tensors has another dtype than Dynamo predicted";
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  at::DimVector order;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] < 2 || strides[d] == 0) continue;
    const auto is_outer = [&](int64_t other) { return strides[other] > strides[d]; };
    order.insert(std::find_if(order.begin(), order.end(), is_outer), d);
  }
  return at::IntArrayRef(order) == at::IntArrayRef(memory_order)
             ? nullptr
             : "one of its tensors has other strides than Dynamo predicted";
}

PreparedCall::PreparedCall(CallDescription description)
    : description_(std::move(description)),
      steps_(std::make_shared<const Steps>(Encoded{description_.codes, description_.numbers},
                                           description_.operand_places.size())) {
  const CallDescription& d = description_;
  size_t last = d.head ? d.head->argument_count - 1 : 0;
  for (const size_t place : d.operand_places) last = std::max(last, place);
  for (const size_t place : d.recipe_places) last = std::max(last, place);
  for (const auto& [place, expected] : d.expected_arguments) last = std::max(last, place);
  for (const auto& [place, low, high] : d.ranges) last = std::max(last, place);
  for (const auto& [index, place] : d.number_places) {
    TORCH_CHECK_INDEX(index < d.numbers.size(), "PreparedCall: the chain has no number ", index);
    last = std::max(last, place);
  }
  TORCH_CHECK_INDEX(last < d.argument_count, "PreparedCall: there is no argument ", last);
  for (const Step& step : steps_->chain) {
    if (step.code == Code::dropout && step.operand != kNone) drawn_operands_ |= 1 << step.operand;
  }
}

const char* PreparedCall::why_not(Arguments arguments) const {
  if (functions_are_replaced) return "one of its functions has been replaced";
  if (in_func_transform()) return kUnusual;
  at::Tensor tensor;
  for (const auto& [place, expected] : description_.expected_arguments) {
    if (!read_tensor(arguments[place], tensor)) return kUnusual;
    if (const char* objection = expected.why_not(tensor)) return objection;
  }
  for (const auto& [place, low, high] : description_.ranges) {
    const auto number = exact_number(arguments[place]);
    // Every dtype has the infinities and NaN.
    if (!number || (std::isfinite(number->real) && (number->real < low || number->real > high))) {
      return "one of its numbers is a special case in PyTorch";
    }
  }
  return nullptr;
}

// Null where a number is unusual.
std::shared_ptr<const Steps> PreparedCall::steps_for(Arguments arguments) const {
  if (description_.number_places.empty()) return steps_;
  std::vector<double> numbers = description_.numbers;
  for (const auto& [index, place] : description_.number_places) {
    const auto number = exact_number(arguments[place]);
    if (!number) return nullptr;
    numbers[index] = number->real;
  }
  return std::make_shared<const Steps>(Encoded{description_.codes, numbers},
                                       description_.operand_places.size());
}

PreparedCall::Outcome PreparedCall::run(Arguments arguments, c10::ArrayRef<RecipePointer> known) {
  const CallDescription& d = description_;
  if (const char* objection = why_not(arguments)) return {objection, {}, {}};
  std::shared_ptr<const Steps> steps = steps_for(arguments);
  const std::unique_ptr<Head> head =
      d.head ? d.head->read(arguments.slice(0, d.head->argument_count)) : nullptr;
  if (!steps || (d.head && !head)) return {"one of its arguments is unusual", {}, {}};
  at::Tensor input;
  if (!head && !read_tensor(arguments[0], input)) return {kUnusual, {}, {}};
  Operands operands(d.operand_places.size());
  double rates[kMaxPassOperands];
  for (size_t i = 0; i < operands.size(); ++i) {
    PyObject* argument = arguments[d.operand_places[i]];
    const auto rate = drawn_operands_ >> i & 1 ? exact_number(argument) : std::nullopt;
    rates[i] = rate ? rate->real : 0;
    if (!rate && !read_tensor(argument, operands[i])) return {kUnusual, {}, {}};
  }
  if (d.needs_recipe) {
    const at::Tensor* like_result = head ? head->kept_input() : &input;
    // Eager's mask takes a launch of its own, which only a recipe can be worth.
    if ((drawn_operands_ && !d.rules.offers_recipe) ||
        (like_result && !is_worth_a_recipe(*like_result)))
      return {"alone, it would gain nothing", {}, {}};
  }

  const pybind11::gil_scoped_release no_gil;
  FusedCall call(head.get(), std::move(input), std::move(steps), std::move(operands), d.rules,
                 known);
  head_was_on_our_kernels.store(call.head_is_on_our_kernels(), std::memory_order_relaxed);
  const char* objection = d.expected_product ? d.expected_product->why_not(call.input()) : nullptr;
  if (!objection && d.rules.must_overwrite && !can_hold_a_result(call.input())) {
    objection = "it could not work in place, as eager does";
  }
  if (objection) return {objection, head ? call.finish_without_chain() : at::Tensor(), {}};
  for (size_t k = 0; drawn_operands_ && k < steps_->chain.size(); ++k) {
    const int i = steps_->chain[k].operand;
    if (i == kNone || call.operand(i).defined()) continue;
    call.operand(i) =
        d.fast_dropout
            ? our_keep_mask(call.input(), rates[i])
            : eagers_keep_mask(like_dropped(steps_->chain, k, call.input(), bool(head)), rates[i]);
  }
  // A cached plan stands for the checks too, and those read the numbers.
  at::Tensor result = call.finish(d.number_places.empty() ? &plans_ : nullptr);
  return {nullptr, std::move(result), std::move(call.recipe())};
}

}  // namespace postops
