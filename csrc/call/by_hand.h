// A head with a chain, as the public functions ask for it.
#pragma once

#include "chain/builder.h"
#include "head/head.h"

namespace postops {

// The chain may be any, and is checked here. An undefined result leaves the call to Python, with
// nothing done.
at::Tensor run_by_hand(Head& head, const ChainBuilder& chain);

}  // namespace postops
