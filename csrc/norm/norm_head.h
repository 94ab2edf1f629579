// Batch, group, layer and RMS norm as heads.
#pragma once

#include "head/head.h"

namespace postops {

// Its arguments are the input, and then the members of `Norm` in _functional/norm_call.py.
extern const HeadKind kNormHead;

}  // namespace postops
