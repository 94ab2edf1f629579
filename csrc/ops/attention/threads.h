// Deals attention out to threads. No result depends on how many there are.
#pragma once

#include "kernels/cpu/attention/attention_pass.h"

namespace postops::cpu {

void attend(const Attention& attention);
void attend_backward(const Attention& attention, const AttentionGrads& grads);

}  // namespace postops::cpu
