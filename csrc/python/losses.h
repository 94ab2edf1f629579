// The entries of torch_postops._C for the backend's losses.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace postops {

void add_loss_entries(pybind11::module_& module);

}  // namespace postops
