// The entries of torch_postops._C for fused calls, and for the other readers of their results.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace postops {

void add_call_entries(pybind11::module_& module);

}  // namespace postops
