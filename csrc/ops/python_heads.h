// The direct entries of normalisations and products. Like the others, they decline anything
// unusual.
#pragma once

#include <pybind11/pybind11.h>

namespace postops {

void add_head_entries(pybind11::module_& module);

}  // namespace postops
