#include "base/tensor_checks.h"

#include "compat/internals.h"

namespace postops {

void check_backed(const char* op, const at::Tensor& tensor) {
  if (!has_own_memory(tensor) || tensor.numel() == 0) return;
  const size_t needed = storage_bytes_needed(tensor);
  TORCH_CHECK_VALUE(needed <= tensor.storage().nbytes(), op, ": a tensor of shape ",
                    Shape{tensor.sym_sizes()}, " needs ", needed, " bytes of storage, got ",
                    tensor.storage().nbytes());
}

}  // namespace postops
