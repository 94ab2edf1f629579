// What a device provides to run passes.
#pragma once

#include <ATen/core/TensorBase.h>

#include "engine/pass.h"

namespace postops {

struct Engine {
  void (*forward)(const Pass& pass);
  // `sums` has a tensor for each summed view, in order. Each is dense, and the view's layout maps
  // elements into it.
  void (*backward)(const Pass& pass, c10::ArrayRef<at::TensorBase> sums);
  bool reads_booleans = false;  // as the mask of a floating chain's step
  bool has_heads = false;       // normalisations and products, which host a chain
};

// The engine for a device type, or null. Engines register by assigning to it.
C10_EXPORT const Engine*& engine_for(c10::DeviceType device);

// Adds up `partials` into `sum`. They are dense, and their element i belongs where `layout` says.
C10_EXPORT void sum_partials(const at::TensorBase& partials, const Layout& layout,
                             const at::TensorBase& sum);

}  // namespace postops
