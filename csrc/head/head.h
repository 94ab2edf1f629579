// A head is an operation before a chain, such as a normalisation or a product. On our kernels it
// computes a block of its result, and the chain runs on that block while it is in the cache.
//
// A kind of head is one folder, which has its shapes, its autograd node and this interface.
#pragma once

#include <functional>
#include <memory>

#include "autograd/chain_node.h"
#include "head/arguments.h"

namespace postops {

// How a head may store its result. Rules explains these.
struct Demand {
  std::optional<at::ScalarType> lowered = {};
  bool is_read_once = false;
};

// One call's head, with its tensors.
class Head {
 public:
  virtual ~Head() = default;

  Demand demand;  // The caller sets it first.

  // Whether our kernels take the call, and are no slower and no hungrier than PyTorch's.
  virtual bool accepts() = 0;
  // For an accepted call: false where only the autograd node is ours.
  virtual bool runs_on_our_kernels() const { return true; }
  // The head by PyTorch's operators.
  virtual at::Tensor plain() = 0;
  // Whether plain() is what a public function should do. If not, Python knows a better way, or has
  // better words for the refusal.
  virtual bool is_plain_by_hand() const = 0;

  // For an accepted call. A mask among the operands may not have been drawn yet.
  virtual bool hosts(const Chain& chain, at::TensorList operands) const = 0;
  // A tensor with the layout and the `requires_grad` of the chain's input, and not yet its values.
  virtual at::Tensor start() = 0;
  // Runs the head and the chain, and records both for backward. The chain may be empty.
  virtual at::Tensor finish(const at::Tensor& started, const PlannedChain& chain) = 0;

  // Whether autocast makes its result float32. It then hosts a chain only if that ends with a cast.
  virtual bool widens() const { return false; }

  // A bias that the chain had better add, along `dim`. The head then no longer does.
  struct Bias {
    at::Tensor tensor;
    int64_t dim;
  };
  virtual std::optional<Bias> give_up_bias() { return std::nullopt; }

  // A head that is cheap enough to run again in backward keeps this input, and not its result. The
  // caller may put a copy in its place. Null for any other head, which needs none of what follows.
  virtual at::Tensor* kept_input() { return nullptr; }
  // Whether its own tensors need a gradient.
  virtual bool is_trained() const { return false; }
  // Whether running it changes a tensor, such as running statistics.
  virtual bool writes() const { return false; }

  // Computes the head and a chain again, from the kept input.
  using Replay = std::function<at::Tensor(const at::Tensor& input, const PlannedChain& chain)>;
  // After the head has run and given a result of this dtype. It holds replay_bytes() of copies.
  virtual Replay replay(at::ScalarType) { return nullptr; }
  virtual size_t replay_bytes() const { return 0; }
};

// How Python hands over a kind of head: as so many positional arguments.
struct HeadKind {
  size_t argument_count;
  // Null where an argument is unusual. It computes nothing, and needs the GIL.
  std::unique_ptr<Head> (*read)(Arguments arguments);
};

// Tests and benchmarks turn these, to reach the kernels and the recipes with tensors of any size.
struct Switches {
  bool norms_must_pay = true, products_must_pay = true, losses_must_pay = true;
  // Below this, a recipe would cost more time than the operators around it.
  int64_t least_recipe_bytes = 64 << 10;
  std::optional<int64_t> gpu_chunk_rows;  // of the loss
};
inline Switches switches;

}  // namespace postops
