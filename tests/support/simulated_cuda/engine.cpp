// Stands where csrc/cuda/engine.cpp does, and tells the grid what each launch may touch.
#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "cuda/launch_plan.h"
#include "grid.h"

namespace postops::cuda {
namespace {

using simulation::regions;

// Adds what the launch planning allocates: partial sums and tables.
struct AllocationWatcher : c10::MemoryReportingInfoBase {
  bool memoryProfilingEnabled() const override { return true; }
  void reportMemoryUsage(void* data, int64_t bytes, size_t, size_t, c10::Device) override {
    if (bytes > 0) regions.push_back({static_cast<char*>(data), size_t(bytes), true});
  }
};

// Small tensors take the paths of huge ones too, by a hash of their size.
Target target_for(const Pass& pass) {
  const uint64_t hash = uint64_t(pass.numel) * 0x9e3779b97f4a7c15;
  Target target{c10::kCPU, nullptr};
  if (hash >> 62 == 0) target.narrow_index_limit = 0;
  if (hash >> 61 & 1) target.tables_from = 0;
  return target;
}

// Also checks that as many bytes were written as there are to write.
template <class Launch>
void watched(const Pass& pass, bool writes_masks, Launch launch) {
  regions.clear();
  std::vector<size_t> due;
  for (int i = 0; i < pass.view_count; ++i) {
    const View& view = pass.views[i];
    if (view.summed) continue;
    const size_t bytes = element_bytes(view.dtype);
    regions.push_back(
        {static_cast<char*>(view.data), extent_of(view.layout) * bytes, view.written});
    due.push_back(view.written * pass.numel * bytes);
  }
  const size_t mask_bytes = pass.mask_planes * pass.plane_bytes;
  regions.push_back({reinterpret_cast<char*>(pass.masks), mask_bytes, writes_masks});
  due.push_back(writes_masks * mask_bytes);

  const c10::DebugInfoGuard guard(c10::DebugInfoKind::PROFILER_STATE,
                                  std::make_shared<AllocationWatcher>());
  launch(target_for(pass));
  for (size_t i = 0; i < due.size(); ++i) {
    TORCH_CHECK(regions[i].bytes_written == due[i], "simulated grid: ", regions[i].bytes_written,
                " of ", due[i], " bytes were written");
  }
}

struct Work {
  int64_t visited, partials;
};
Work last_backward;

void forward(const Pass& pass) {
  watched(pass, true, [&](const Target& target) { launch_forward(pass, target); });
}

void backward(const Pass& pass, c10::ArrayRef<at::TensorBase> sums) {
  AllPartials partials;
  simulation::elements_visited = 0;
  watched(pass, false, [&](const Target& target) { partials = launch_backward(pass, target); });
  last_backward = {int64_t(simulation::elements_visited), 0};
  for (size_t i = 0; i < sums.size(); ++i) {
    last_backward.partials += partials[i].values.numel();
    sum_partials(partials[i].values, partials[i].layout, sums[i]);
  }
}

constexpr Engine kEngine{forward, backward};
const Engine* set_aside = &kEngine;

}  // namespace

extern "C" C10_EXPORT void swap_cpu_engine() { std::swap(engine_for(c10::kCPU), set_aside); }

extern "C" C10_EXPORT void read_last_backward(int64_t* visited, int64_t* partials) {
  *visited = last_backward.visited;
  *partials = last_backward.partials;
}

}  // namespace postops::cuda
