// The functions of the public header. They go through the dispatcher, so that tracers see them.

#include "ops/chain/builder.h"
#include "ops/chain/passes/find_operator.h"
#include "torch_postops/postops.h"

namespace torch_postops {
namespace {

template <class Signature>
auto find_public(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

postops::Number exactly(const c10::Scalar& number) {
  const bool is_whole = number.isIntegral(/*includeBool=*/true);
  return {number.toDouble(), is_whole ? std::optional(number.toLong()) : std::nullopt};
}

}  // namespace

at::Tensor relu(const at::Tensor& input) {
  static const auto op = find_public<decltype(relu)>("torch_postops::relu");
  return op.call(input);
}

at::Tensor leaky_relu(const at::Tensor& input, double negative_slope) {
  static const auto op = find_public<decltype(leaky_relu)>("torch_postops::leaky_relu");
  return op.call(input, negative_slope);
}

at::Tensor fused_postops(const at::Tensor& input, c10::ArrayRef<Step> post_ops) {
  static const auto op = postops::private_calls::find<at::Tensor>("torch_postops::fused_postops");
  postops::ChainBuilder chain;
  for (const Step& step : post_ops) {
    const at::Tensor* tensor = std::get_if<at::Tensor>(&step.first);
    TORCH_CHECK_VALUE(!tensor || tensor->defined(), "fused_postops: step ", &step - post_ops.data(),
                      ": the operand is an undefined tensor");
    chain.append(step.code, exactly(tensor ? 0 : std::get<c10::Scalar>(step.first)),
                 exactly(step.second), tensor ? *tensor : at::Tensor(), step.dim,
                 /*saturate=*/false);
  }
  return op.call(input, chain.codes, chain.numbers, chain.operands);
}

}  // namespace torch_postops
