// Stands where csrc/cuda/engine.cpp does, and tells the grid what each launch may touch.
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/CPUAllocator.h>

#include <deque>

#include "cuda/launch_plan.h"
#include "grid.h"
#include "trace.h"

namespace postops::cuda {
namespace {

using simulation::regions;

std::deque<std::array<int64_t, 2>> graph_states;

// While it lives, what the launch planning allocates is added: partial sums and tables.
class WatchingAllocations {
 public:
  WatchingAllocations() {
    allocator.usual = c10::GetCPUAllocator();
    c10::SetCPUAllocator(&allocator);
  }
  ~WatchingAllocations() { c10::SetCPUAllocator(allocator.usual); }

 private:
  struct Allocator : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
      c10::DataPtr data = usual->allocate(bytes);
      regions.push_back({static_cast<char*>(data.get()), bytes, true});
      return data;
    }
    void copy_data(void* to, const void* from, size_t bytes) const override {
      default_copy_data(to, from, bytes);
    }
    c10::Allocator* usual;
  };
  static inline Allocator allocator;
};

// The seed comes from the CPU's generator. An odd one is handed over as during a graph's capture.
Draw next_draw() {
  constexpr uint64_t kOffset = 12, kOffsetOfGraph = 8;
  auto* generator = at::get_generator_or_default<at::CPUGeneratorImpl>(
      std::nullopt, at::detail::getDefaultCPUGenerator());
  const uint64_t seed = generator->random64();
  if (seed % 2 == 0) return {seed, kOffset, nullptr, nullptr, 0};
  const int64_t* state =
      graph_states.emplace_back(std::array<int64_t, 2>{int64_t(seed), kOffsetOfGraph}).data();
  regions.push_back({reinterpret_cast<const char*>(state), 2 * sizeof(int64_t), false});
  return {0, kOffset - kOffsetOfGraph, state, state + 1, 0};
}

// Small tensors take the paths of huge ones too, by a hash of their size, unless launches are
// being counted.
Target target_for(const Pass& pass) {
  const uint64_t hash = uint64_t(pass.numel) * 0x9e3779b97f4a7c15;
  Target target{c10::kCPU, nullptr, next_draw};
  if (simulation::is_tracing()) return target;
  if (hash >> 62 == 0) target.narrow_index_limit = 0;
  if (hash >> 61 & 1) target.tables_from = 0;
  return target;
}

// What a launch may touch. It must write as many bytes as are due.
class Launch {
 public:
  Launch() { regions.clear(), graph_states.clear(); }

  void reads(const void* data, size_t bytes) { add(data, bytes, false, 0); }
  void writes(const void* data, size_t bytes) { add(data, bytes, true, bytes); }

  void add(const void* data, size_t extent, bool is_written, size_t due) {
    if (!data) return;
    regions.push_back({static_cast<const char*>(data), extent, is_written});
    due_.push_back(due);
    bytes_ += is_written ? due : extent;
  }

  template <class Function>
  void run(const char* name, Function function) {
    const size_t earlier = simulation::launches;
    {
      const WatchingAllocations watching;
      function();
    }
    for (size_t i = 0; i < regions.size(); ++i) {
      if (i >= due_.size()) {
        bytes_ += regions[i].bytes_written;
        continue;
      }
      TORCH_CHECK(regions[i].bytes_written == due_[i], "simulated grid: ", regions[i].bytes_written,
                  " of ", due_[i], " bytes were written");
    }
    simulation::trace_launches(name, simulation::launches - earlier, bytes_);
  }

 private:
  std::vector<size_t> due_;
  size_t bytes_ = 0;
};

template <class Function>
void watched(const Pass& pass, bool is_forward, Function function) {
  Launch launch;
  const size_t plane_bytes = (pass.numel + 7) / 8;
  for (int i = 0; i < pass.view_count; ++i) {
    const View& view = pass.views[i];
    const size_t bytes = element_bytes(view.dtype);
    if (view.holds == Holds::bits) {
      launch.reads(view.data, plane_bytes);
    } else if (!view.summed) {
      launch.add(view.data, extent_of(view.layout) * bytes, view.written,
                 view.written * pass.numel * bytes);
    }
  }
  const size_t mask_bytes = pass.mask_planes * plane_bytes;
  launch.add(pass.masks, mask_bytes, is_forward, is_forward * mask_bytes);
  // Only a forward that writes mask bits shuffles.
  simulation::needs_fibers = is_forward && pass.mask_planes > 0;
  launch.run(is_forward ? "forward" : "backward", [&] { function(target_for(pass)); });
}

void start_norm(const NormStart& start) {
  const NormCells& cells = start.cells;
  const size_t row = cells.count * element_bytes(cells.computed);
  const size_t vector = cells.parameters * element_bytes(cells.parameter_dtype);
  Launch launch;
  launch.writes(cells.table, cells.rows * row);
  for (const void* moment : {start.mean, start.spread})
    launch.reads(moment, row / cells.per_statistic);
  for (const void* parameter : {start.weight, start.bias}) launch.reads(parameter, vector);
  for (void* written :
       {start.weight_copy, start.bias_copy, start.running_mean, start.running_variance}) {
    launch.writes(written, vector);
  }
  simulation::needs_fibers = false;
  launch.run("start_norm", [&] { cuda::launch(start, nullptr); });
}

void end_group_norm(const GroupNormEnd& end) {
  const NormCells& cells = end.cells;
  const size_t row = cells.count * element_bytes(cells.computed);
  Launch launch;
  launch.reads(cells.table, cells.rows * row);
  launch.reads(end.sums, 2 * row);
  launch.writes(end.slopes, 2 * row);
  for (void* grad : {end.weight_grad, end.bias_grad}) {
    launch.writes(grad, cells.parameters * element_bytes(cells.parameter_dtype));
  }
  simulation::needs_fibers = false;
  launch.run("end_group_norm", [&] { cuda::launch(end, nullptr); });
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

constexpr Engine kEngine{forward, backward, /*is_gpu=*/true, start_norm, end_group_norm};
const Engine *cpu_set_aside = &kEngine, *cuda_set_aside = &kEngine;

}  // namespace

extern "C" C10_EXPORT void swap_cpu_engine() { std::swap(engine_for(c10::kCPU), cpu_set_aside); }

// Only fake tensors may then be on that device.
extern "C" C10_EXPORT void swap_cuda_engine() { std::swap(engine_for(c10::kCUDA), cuda_set_aside); }

extern "C" C10_EXPORT void read_last_backward(int64_t* visited, int64_t* partials) {
  *visited = last_backward.visited;
  *partials = last_backward.partials;
}

}  // namespace postops::cuda
