#include "ops/loss/plain_gradients.h"

#include <torch/csrc/autograd/autograd.h>

#include "compat/internals.h"
#include "ops/chain/passes/private_calls.h"

namespace postops {

bool backward_is_ordinary(const at::Tensor& grad, at::TensorList saved) {
  const auto is_usual = [](const at::Tensor& t) { return !t.defined() || is_ordinary(t); };
  return !at::GradMode::is_enabled() && is_ordinary(grad) &&
         std::all_of(saved.begin(), saved.end(), is_usual);
}

variable_list plain_loss_gradients(c10::function_ref<at::Tensor(at::TensorList)> loss,
                                   variable_list inputs, int64_t wanted, const at::Tensor& grad) {
  const bool creates_graph = at::GradMode::is_enabled();
  const at::AutoGradMode records(true);
  const NoAutocast no_autocast;
  variable_list asked;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!(wanted >> i & 1)) continue;
    // One input may lead to another, as a tied weight does. An alias counts this use alone.
    inputs[i] = inputs[i].alias();
    asked.push_back(inputs[i]);
  }
  const at::Tensor result = loss(inputs);
  const variable_list found = torch::autograd::grad({result}, asked, {grad}, creates_graph,
                                                    creates_graph, /*allow_unused=*/true);
  variable_list grads(inputs.size());
  auto next = found.begin();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (wanted >> i & 1) grads[i] = *next++;
  }
  return grads;
}

}  // namespace postops
