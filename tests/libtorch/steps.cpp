// Prints each function of the header on a few numbers, with its gradient, and then some refusals.
#include <ATen/ATen.h>
#include <torch_postops/postops.h>

#include <iostream>

namespace tp = torch_postops;

template <class Function>
void show(const char* name, Function function) {
  std::cout << name;
  try {
    const at::Tensor x = at::linspace(-4, 7, 6, at::kDouble).view({2, 3}).requires_grad_();
    const at::Tensor y = function(x);
    y.sum().backward();
    const at::Tensor both = at::cat({y.detach(), x.grad()}).flatten();
    for (int64_t i = 0; i < both.numel(); ++i) std::cout << ';' << both[i].item<double>();
  } catch (const c10::Error& error) {
    std::cout << ';' << error.what_without_backtrace();
  }
  std::cout << '\n';
}

#define SHOW(step) \
  show(#step, [&](const at::Tensor& x) { return tp::fused_postops(x, {tp::steps::step}); })

int main() {
  std::cout.precision(17);
  const at::Tensor row = at::arange(1, 4, at::kDouble), column = at::arange(1, 3, at::kDouble);
  show("tp::relu", [](const at::Tensor& x) { return tp::relu(x); });
  show("tp::leaky_relu", [](const at::Tensor& x) { return tp::leaky_relu(x); });
  SHOW(relu()), SHOW(relu6()), SHOW(leaky_relu(0.2)), SHOW(elu()), SHOW(hardtanh());
  SHOW(hardswish()), SHOW(hardsigmoid()), SHOW(gelu()), SHOW(gelu_tanh()), SHOW(silu());
  SHOW(mish()), SHOW(softplus()), SHOW(sigmoid()), SHOW(tanh()), SHOW(abs()), SHOW(square());
  SHOW(exp()), SHOW(clamp(-1, 2)), SHOW(clamp_min(1)), SHOW(clamp_max(1)), SHOW(swish(2));
  SHOW(add(row)), SHOW(add(column, 0, 3)), SHOW(sub(2)), SHOW(sub_reverse(row)), SHOW(mul(0.5));
  SHOW(div(row)), SHOW(div_reverse(row)), SHOW(minimum(row)), SHOW(maximum(column, 0));
  SHOW(prelu(row));
  SHOW(add(column)), SHOW(add(at::Tensor()));
}
