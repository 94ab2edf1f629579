#pragma once

#include "kernels/common/gpu_work.h"

namespace simulation {

void run_work(const postops::GpuWork& work);

}  // namespace simulation
