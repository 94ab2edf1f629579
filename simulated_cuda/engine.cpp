// Stands where csrc/kernels/cuda/engine.cpp does, and tells the grid what each launch may touch.
#include <ATen/CPUGeneratorImpl.h>

#include <deque>

#include "kernels/cuda/launch_plan.h"
#include "launch.h"
#include "work.h"

namespace postops::cuda {
namespace {

using simulation::regions;

std::deque<std::array<int64_t, 2>> graph_states;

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

template <class Function>
void watched(const Pass& pass, bool is_forward, Function function) {
  simulation::Launch launch;
  graph_states.clear();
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

constexpr Engine kEngine{forward, backward, simulation::run_work};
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
