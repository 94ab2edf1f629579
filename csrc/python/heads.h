// Reads a head from Python's positional arguments.
#pragma once

#include "ops/chain/builder.h"
#include "ops/fused/head.h"
#include "python/arguments.h"

namespace postops {

// The functions need the GIL. They give null or an undefined tensor where an argument is unusual.
struct HeadKind {
  size_t argument_count;
  std::unique_ptr<Head> (*read)(Arguments arguments);
  at::Tensor (*run_public)(Arguments arguments, const ChainBuilder& chain);
};

// Their arguments are those of `Norm` and `Product` in torch_postops/_functional.
extern const HeadKind kNormHead, kProductHead;

}  // namespace postops
