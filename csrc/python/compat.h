#pragma once

namespace postops {

// Gives the core the functions of compat/python_side.h.
void connect_core_to_python();

}  // namespace postops
