// The checks of a linear layer with its loss, and the private operator that runs one.
#pragma once

#include "ops/loss/chunks.h"

namespace postops {

// The dtype that `F.linear` would give these, under the thread's autocast. It refuses a mix.
at::ScalarType product_dtype(const char* op, const at::Tensor& input, const at::Tensor& weight,
                             const at::Tensor& bias);

// The input may have any rank, and the chain is not yet that of blocks. Sizes may be symbolic.
void check_linear_loss(const LinearLoss& loss);

namespace private_calls {

// As in chunks.h. It checks the tensors, which in backward may have been through hooks.
std::vector<at::Tensor> run_in_chunks(const LinearLoss& loss, const at::Tensor& grad,
                                      int64_t wanted);

}  // namespace private_calls
}  // namespace postops
