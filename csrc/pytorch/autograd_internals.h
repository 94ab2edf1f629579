// The part of internals.h that reaches into the autograd graph.
#pragma once

#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/tensor.h>

namespace postops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Where a node's inputs came from, and their shapes.
struct NodeInputs {
  const torch::autograd::edge_list& edges;
  const std::vector<torch::autograd::VariableInfo>& infos;
};

// Those of the node that holds `ctx`, unless something other than the autograd engine called it.
template <class Function>
std::optional<NodeInputs> inputs_of_running_node(const AutogradContext* ctx) {
  const torch::autograd::Node* running = torch::autograd::get_current_node().get();
  if (const auto* on_view = dynamic_cast<const torch::autograd::CopySlices*>(running)) {
    running = on_view->fn.get();
  }
  const auto* node = dynamic_cast<const torch::autograd::CppNode<Function>*>(running);
  if (!node || &node->ctx_ != ctx) return std::nullopt;
  return NodeInputs{node->next_edges(), node->input_info_};
}

inline torch::autograd::Edge gradient_edge_of(const at::Tensor& tensor) {
  return torch::autograd::impl::gradient_edge(tensor);
}

inline void send_gradient_along(const at::Tensor& tensor, const torch::autograd::Edge& edge) {
  torch::autograd::impl::set_gradient_edge(tensor, edge);
}

inline void check_differentiable_write(const at::Tensor& tensor) {
  torch::autograd::check_inplace(tensor, /*requires_grad=*/true);
}

}  // namespace postops
