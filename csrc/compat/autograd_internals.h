// The part of internals.h that reaches into the autograd graph.
#pragma once

#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include "compat/internals.h"

namespace postops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Where a node's inputs came from, and their shapes.
struct NodeInputs {
  const torch::autograd::edge_list& edges;
  const std::vector<torch::autograd::VariableInfo>& infos;

  size_t size() const { return edges.size(); }
  bool needs_grad(size_t i) const { return edges[i].is_valid(); }

  // Has the input's shape and place in the graph, and none of its memory. It must never be read.
  at::Tensor anchor(size_t i) const {
    const torch::autograd::VariableInfo& info = infos[i];
    at::Tensor anchor = at::empty_strided_symint(info.size, c10::SymDimVector(info.size.size(), 0),
                                                 at::device(info.device).dtype(info.scalar_type));
    torch::autograd::impl::set_gradient_edge(anchor, edges[i]);
    return anchor;
  }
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

template <class Function>
bool is_made_by(const at::Tensor& tensor) {
  return dynamic_cast<const torch::autograd::CppNode<Function>*>(tensor.grad_fn().get()) != nullptr;
}

// Gradients of `tensor`, which has no graph yet, then go straight to where those of `original` go.
inline void share_place_in_graph(const at::Tensor& tensor, const at::Tensor& original) {
  if (!original.requires_grad()) return;
  torch::autograd::Edge edge = torch::autograd::impl::gradient_edge(original);
  if (edge.is_valid()) return torch::autograd::impl::set_gradient_edge(tensor, std::move(edge));
  // A view that was made under no_grad requires a gradient, and so do its readers, but it gets
  // none.
  tensor.set_requires_grad(true);
}

// Whether the running node may overwrite an input that it saved, and has just unpacked. The node's
// own reference and the unpacked one must be all that there are.
inline bool is_left_to_this_node(const at::Tensor& unpacked) {
  return !graph_is_retained() && has_own_memory(unpacked) && unpacked.layout() == at::kStrided &&
         !unpacked.is_view() && unpacked.use_count() <= 2 && has_memory_to_itself(unpacked);
}

inline void check_differentiable_write(const at::Tensor& tensor) {
  torch::autograd::check_inplace(tensor, /*requires_grad=*/true);
}

}  // namespace postops
