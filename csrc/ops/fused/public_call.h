// Runs a head with a chain for the public functions, which know nothing about a graph.
#pragma once

#include "ops/chain/builder.h"
#include "ops/fused/fused_call.h"

namespace postops {

// Whether a FusedCall takes the chain, with room for so many more steps and operands.
bool suits_fused_call(const Chain& steps, at::TensorList operands, size_t more = 0);

// A public function overwrites its own temporaries even under a dispatch mode.
constexpr Rules public_rules(TensorBits exposed) {
  Rules rules;
  rules.exposed = exposed, rules.trusts_dispatch_modes = true;
  return rules;
}
inline constexpr Rules kPublicRules = public_rules(0);

FusedCall start_public_call(Head& head, const ChainBuilder& chain,
                            const Rules& rules = kPublicRules);

// Runs the head alone, and then the public operator, which takes every chain and every operand.
at::Tensor run_one_after_the_other(Head& head, const ChainBuilder& chain);

}  // namespace postops
