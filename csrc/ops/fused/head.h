// A head is the operator before a chain: a normalisation or a product. Our kernels compute a tile
// of its result, and run the chain on that tile while it is in the cache.
#pragma once

#include <functional>
#include <memory>

#include "ops/chain/autograd/chain_node.h"

namespace postops {

// One call's head, with its tensors.
class Head {
 public:
  virtual ~Head() = default;

  // Whether our kernels take the call, and are no slower and no hungrier than PyTorch's.
  virtual bool accepts() = 0;
  // For an accepted call, this is false where only the autograd node is ours.
  virtual bool runs_on_our_kernels() const = 0;
  // Computes the head with PyTorch's operators.
  virtual at::Tensor plain() = 0;

  // Whether an accepted call can run this chain in the same pass. A dropout's mask among the
  // operands may not have been drawn yet.
  virtual bool takes_chain(const Chain& chain, at::TensorList operands) const = 0;
  // Gives a tensor with the layout and the `requires_grad` of the chain's input, but no values yet.
  virtual at::Tensor start() = 0;
  // Runs the head and the chain, and records both for backward. The chain may be empty.
  virtual at::Tensor finish(const at::Tensor& started, const PlannedChain& chain) = 0;
};

// Computes a head and a chain again, from the head's input.
using Replay = std::function<at::Tensor(const at::Tensor& input, const PlannedChain& chain)>;

// A head that is cheap enough to run again in backward. Autograd keeps its input and not its
// result.
class RecomputableHead : public Head {
 public:
  // The caller may put a copy in its place.
  virtual at::Tensor& kept_input() = 0;
  // Whether the head's own tensors need a gradient.
  virtual bool is_trained() const = 0;
  // Lets finish() store a float32 result in this dtype. Rules explains both arguments.
  virtual void allow_lowering(at::ScalarType dtype, bool is_read_once) = 0;

  // Call this after the head has given a result of this dtype. It holds replay_bytes() of copies.
  virtual Replay replay(at::ScalarType dtype) = 0;
  virtual size_t replay_bytes() const = 0;
};

}  // namespace postops
