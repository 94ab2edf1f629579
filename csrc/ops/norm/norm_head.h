// A normalisation as the head of a chain.
#pragma once

#include "ops/chain/builder.h"
#include "ops/fused/head.h"
#include "ops/norm/run.h"

namespace postops {

struct NormArguments {
  at::Tensor input;
  Norm norm{};
  run::RunningStatistics running{};
  bool measures = true;  // A batch norm in evaluation mode does not measure its input.
  bool is_written_out =
      false;  // The program spells it in other operators, which autocast does not widen.
};

// Null for what torch.nn.functional refuses before it calls the operator. It computes nothing.
C10_EXPORT std::unique_ptr<Head> make_head(NormArguments arguments);

// The public functions. The chain may be any, and is checked here. An undefined result leaves the
// call to Python, with nothing done.
C10_EXPORT at::Tensor run_public(NormArguments arguments, const ChainBuilder& chain);

}  // namespace postops
