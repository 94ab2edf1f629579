// What a fused call may do with its tensors. The backend reads that off the graph.
#pragma once

#include <c10/core/ScalarType.h>

namespace postops {

// A set of a chain's tensors: bit 0 is its input, and bit 1 + i is operand i. Behind a head that
// keeps its input, bit 0 is that input.
using TensorBits = int64_t;
constexpr TensorBits kInputBit = 1;

struct Rules {
  bool may_overwrite = false;   // Nothing else reads the chain's input.
  bool must_overwrite = false;  // Eager does, so another buffer would raise the peak.
  // Others can reach these. The program is free to overwrite what eager does not keep for backward,
  // so we keep a copy of such a tensor.
  TensorBits exposed = 0;
  // Eager keeps the input where a head or the first step's derivative reads it, with two
  // exceptions.
  bool eager_drops_input = false;
  TensorBits eager_keeps_input_for = 0;  // If there are any, it keeps it for their gradients.
  // A dispatch mode may hold on to a buffer. A public function promises to overwrite it all the
  // same, except under selective checkpointing.
  bool trusts_dispatch_modes = false;

  // Only products read the result, and autocast casts it to this dtype for each. A head may store
  // it so from the start.
  std::optional<c10::ScalarType> lowered = {};
  bool is_read_once = false;  // Its gradient is then not a sum, and may stay in that dtype too.

  bool offers_recipe = false;  // for the result
  // Eager's backward reads these too, so the recipe needs no copy of a large one.
  TensorBits kept_anyway = 0;
};

}  // namespace postops
