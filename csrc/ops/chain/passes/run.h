// Runs one pass on checked arguments: allocate, plan, run. Meta tensors stop before planning.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/chain/passes/saved_forward.h"

namespace postops::run {

// A CPU operation that writes the chain's input, and runs the pass as it goes.
using Host = c10::function_ref<void(const Pass*)>;

// `out`, and then fresh tensors for the masks, if there are any, and for the hidden snapshots.
std::vector<at::Tensor> with_recorded_tensors(const Chain& chain, const SavePlan& plan,
                                              const at::Tensor& out, at::ScalarType input);

std::vector<at::Tensor> fresh_gradients(const Geometry& geometry, const at::Tensor& grad,
                                        Wanted wanted, const at::Tensor& spare = {});

at::Tensor chain(const Chain& chain, const at::Tensor& input, at::TensorList operands);

void chain_into(const Chain& chain, const at::Tensor& input, at::TensorList operands,
                const at::Tensor& out, const Host* host = nullptr);

// Returns the result, the masks if there are any, and the hidden snapshots. `out` is the input or a
// fresh tensor.
std::vector<at::Tensor> record(const Chain& chain, const SavePlan& plan, const at::Tensor& input,
                               at::TensorList operands, const at::Tensor& out,
                               const Host* host = nullptr);

// Returns the wanted gradients, which must be among those that the plan was made for.
std::vector<at::Tensor> backward(const SavedForward& forward, const at::Tensor& grad,
                                 Wanted wanted);

}  // namespace postops::run
