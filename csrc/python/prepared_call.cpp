#include "python/prepared_call.h"

#include "compat/internals.h"
#include "ops/fused/call_recipe.h"

namespace postops {
namespace {

constexpr const char* kUnusual =
    "one of its tensors is a subclass or is being transformed, which may redefine any operator";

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
    auto* recomputable = dynamic_cast<RecomputableHead*>(head.get());
    const at::Tensor* like_result = recomputable ? &recomputable->kept_input()
                                    : head       ? nullptr
                                                 : &input;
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
  if (drawn_operands_) call.draw_masks(rates, d.fast_dropout);
  // A cached plan stands for the checks too, and those read the numbers.
  at::Tensor result = call.finish(d.number_places.empty() ? &plans_ : nullptr);
  return {nullptr, std::move(result), std::move(call.recipe())};
}

}  // namespace postops
