// Launches the kernels of kernels/common/gpu_work.h. The caller checks for an error.
#pragma once

#include <functional>

#include "kernels/common/gpu_work.h"

struct CUstream_st;

namespace postops::cuda {

struct Queue {
  CUstream_st* stream;
  std::function<void*(size_t bytes)> scratch;  // The memory lasts until the work is launched.
};

// Each is defined in the .cu file of its kernels.
void launch(const RowForward& work, const Queue& queue);
void launch(const RowBackward& work, const Queue& queue);
void launch(const CellForward& work, const Queue& queue);
void launch(const CellResult& work, const Queue& queue);
void launch(const CellBackward& work, const Queue& queue);
void launch(const SoftmaxMoments& work, const Queue& queue);
void launch(const SoftmaxGradient& work, const Queue& queue);
void launch(const RowLabels& work, const Queue& queue);
void launch(const RowLosses& work, const Queue& queue);
void launch(const RowSlopes& work, const Queue& queue);
void launch(const Rotation& work, const Queue& queue);

}  // namespace postops::cuda
