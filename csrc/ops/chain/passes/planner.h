// Builds a pass from tensors, for either device, and runs it.
#pragma once

#include "kernels/common/engine.h"
#include "ops/chain/chain.h"

namespace postops {

DType dtype_of(at::ScalarType type);

// The step with its numbers, for a chain on this dtype. It has no views or roundings yet.
Instruction instruction_of(const Step& step, at::ScalarType dtype);

class Planner {
 public:
  // Elements are numbered by `order`. `source` gives the shape and device, and is not empty.
  // `input` is the dtype of the chain's input, which in backward need not be the source's.
  // Nothing that is read may change before it is read, so what overlaps `destination` is copied.
  Planner(const Chain& chain, const at::Tensor& source, at::ScalarType input, at::IntArrayRef order,
          const at::Tensor* destination = nullptr);

  Program& program() { return pass_.program; }

  // These return the new view. An operand's gradient is summed where the operand broadcasts.
  int8_t read_snapshot(const at::Tensor& snapshot);
  int8_t write_snapshot(const at::Tensor& snapshot);
  int8_t write(const at::Tensor& tensor);
  int8_t write_operand_grad(const at::Tensor& grad, const Placement& placement);

  void bind_operand(int k, const at::Tensor& operand, const Placement& placement);
  void bind_masks(const at::Tensor& masks);

  // Only the float32 kernels take a snapshot or a result of another dtype than their source's.
  void make_room_for(const at::Tensor& tensor);
  // Puts steps before those that are bound. Backward stops short of them, and recomputes through
  // them from the snapshot that stood for the chain's input.
  void prepend(const Chain& steps, at::TensorList operands);

  void run_forward();
  void run_backward();

  // For an operation that hosts the chain: calls `run` with the pass and its sums' tensors.
  template <class Function>
  void run_with(Function run) {
    run(pass_, c10::ArrayRef<at::TensorBase>(sums_));
    deliver_substitutes();
  }

 private:
  int8_t read(const at::Tensor& tensor, const Placement& placement, bool as_it_is = false);
  int8_t read_bits(const at::Tensor& plane);
  int8_t draw(const at::Tensor& rate);
  int8_t add_view(const at::Tensor& tensor, const Layout& layout, bool written, bool summed);
  // Nothing, where the tensor needs more dimensions than a Layout has.
  std::optional<Layout> layout_of(const at::Tensor& tensor, const Placement& placement) const;
  bool would_be_overwritten(const at::Tensor& tensor, const Layout& layout) const;
  bool engines_take(at::ScalarType dtype) const;
  at::Tensor empty_dense(at::ScalarType dtype) const;
  at::Tensor substitute_for(const at::Tensor& target, const Placement& placement);
  void deliver_substitutes() const;

  const at::Tensor& source_;
  at::ScalarType dtype_;  // of the pass
  at::IntArrayRef order_;
  const at::Tensor* destination_;
  Placement whole_;
  Pass pass_;
  c10::SmallVector<at::TensorBase, kMaxPassOperands> sums_;
  std::vector<at::Tensor> copies_;
  std::pair<at::Tensor, at::Tensor> last_converted_;  // and its copy

  // The engine writes a dense tensor in the place of one that it cannot reach.
  struct Substitute {
    at::Tensor dense, target;
    Placement placement;
  };
  std::vector<Substitute> substitutes_;
};

}  // namespace postops
