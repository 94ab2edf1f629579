#pragma once

#include <c10/macros/Export.h>

#include <atomic>
#include <cstdint>
#include <optional>

namespace postops {

// Tests and benchmarks turn these, to reach the kernels and the recipes with tensors of any size.
struct Switches {
  bool norms_must_pay = true, products_must_pay = true, losses_must_pay = true;
  // Below this, a recipe would cost more time than the operators around it.
  int64_t least_recipe_bytes = 64 << 10;
  std::optional<int64_t> gpu_chunk_rows;  // of the loss
};
C10_EXPORT extern Switches switches;

// Of all dense convolutions so far. Tests and benchmarks read these.
struct TileCounts {
  std::atomic<int64_t> all, direct;
};
C10_EXPORT extern TileCounts tile_counts;

}  // namespace postops
