// Runs plain operators on one slice of a large tensor at a time. Each operator makes a temporary,
// in float32 even for a 16-bit input. On a slice those are small, and stay in the cache.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace postops {

// What `in_slices` needs to know of a result before it is computed.
struct ResultKind {
  at::DimVector sizes;  // It is summed over each dimension that these sizes broadcast along.
  at::ScalarType dtype;
};

// It takes the slices of the arguments, and the number of elements in all earlier slices. It may
// leave a result undefined, or give it in a wider dtype.
using OnSlice =
    c10::function_ref<std::vector<at::Tensor>(std::vector<at::Tensor> arguments, int64_t offset)>;

// The arguments are undefined, or broadcast to `whole`. `order` lists its dimensions from the
// outermost in memory, and only those in the set of bits `divisible` are cut.
std::vector<at::Tensor> in_slices(const at::Tensor& whole, at::IntArrayRef order,
                                  uint64_t divisible, at::TensorList arguments,
                                  c10::ArrayRef<ResultKind> results, OnSlice function);

}  // namespace postops
