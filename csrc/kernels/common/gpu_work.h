// All that a GPU's engine runs besides passes.
#pragma once

#include <variant>

#include "kernels/common/criterion_rows.h"
#include "kernels/common/norm_work.h"
#include "kernels/common/rotation_work.h"
#include "kernels/common/softmax_pass.h"

namespace postops {

// If the pass has a place to write to, this copies the logits there. An ignored row gets zeros.
struct SoftmaxMoments {
  SoftmaxPass pass;
  int64_t rows;
};

struct SoftmaxGradient {
  SoftmaxPass pass;
  int64_t rows;
};

using GpuWork =
    std::variant<RowForward, RowBackward, CellForward, CellResult, CellBackward, SoftmaxMoments,
                 SoftmaxGradient, RowLabels, RowLosses, RowSlopes, Rotation>;

}  // namespace postops
