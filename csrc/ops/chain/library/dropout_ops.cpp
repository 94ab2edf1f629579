// The private operator of dropout's generator, which runs on the CPU only.

#include <torch/library.h>

#include "kernels/cpu/engine.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/allocation.h"

namespace postops {
namespace {

at::Tensor keep_mask(const at::Tensor& like, const at::Tensor& seed, double p) {
  check_input("_keep_mask", like);
  TORCH_CHECK_VALUE(0 <= p && p <= 1, "_keep_mask: p must be from 0 to 1, got ", p);
  TORCH_CHECK_TYPE(seed.scalar_type() == at::kLong, "_keep_mask: the seed must be int64, got ",
                   seed.scalar_type());
  check_input("_keep_mask", seed);
  const at::Tensor mask =
      fresh_in_order(like.sym_sizes(), 0, fresh_order(like), like.options().dtype(at::kBool));
  if (mask.is_meta()) return mask;
  TORCH_CHECK_VALUE(like.is_cpu() && seed.is_cpu(), "_keep_mask: both tensors must be on the CPU");
  cpu::draw_keep_mask(mask, seed.item<int64_t>(), p);
  return mask;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_postops, m) {
  m.def("_keep_mask(Tensor like, Tensor seed, float p) -> Tensor");
}

TORCH_LIBRARY_IMPL(torch_postops, CPU, m) { m.impl("_keep_mask", TORCH_FN(keep_mask)); }
TORCH_LIBRARY_IMPL(torch_postops, Meta, m) { m.impl("_keep_mask", TORCH_FN(keep_mask)); }
TORCH_LIBRARY_IMPL(torch_postops, Autograd, m) {
  m.impl("_keep_mask", torch::CppFunction::makeFallthrough());
}

}  // namespace postops
