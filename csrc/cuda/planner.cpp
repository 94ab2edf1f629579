#include "cuda/planner.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

namespace postops::cuda {
namespace {

// About what a large GPU keeps resident.
constexpr int64_t kThreadsToFillGpu = 128 * 1024;
constexpr int64_t kMaxRowsPerThread = 64;

constexpr int64_t kMaxTableLength = 1 << 20;  // stays in the L2 cache

template <class Index>
Dim<Index> dim_of(int64_t size, int64_t stride) {
  using Wide = unsigned __int128;
  uint32_t shift = 0;
  while ((uint64_t(1) << shift) < uint64_t(size)) ++shift;
  const Wide excess = (Wide(1) << shift) - size;
  return {Index(size), Index(stride), Index((excess << 8 * sizeof(Index)) / size + 1), shift};
}

bool is_dense(const Layout& layout, int64_t numel) {
  return layout.rank == 1 && layout.stride[0] == 1 && layout.size[0] == numel;
}

// Whether a backward program reads values, or gets by on masks and operands.
bool reads_values(const Program& program) {
  for (int k = program.first; k < program.count; ++k) {
    if (program.steps[k].checkpoint != kNone) return true;
  }
  return false;
}

Access access_of(const View& view, int64_t numel, int pack) {
  const Layout& layout = view.layout;
  if (layout.rank == 0 || (layout.stride[0] == 0 && layout.size[0] % pack == 0)) {
    return view.summed ? Access::kPackSum : Access::kUniform;
  }
  if (view.summed) return Access::kSum;
  if (layout.stride[0] == 0 && layout.size[0] > pack) return Access::kTwoValues;

  const int alignment = std::min(16, pack * element_bytes(view.dtype));
  if (reinterpret_cast<uintptr_t>(view.data) % alignment != 0) return Access::kScattered;
  if (is_dense(layout, numel)) return Access::kDense;
  const bool rows_aligned = std::all_of(layout.stride + 1, layout.stride + layout.rank,
                                        [&](int64_t stride) { return stride % pack == 0; });
  const bool whole_packs = layout.stride[0] == 1 && layout.size[0] % pack == 0;
  return whole_packs && rows_aligned ? Access::kWide : Access::kScattered;
}

// Rows hold a whole number of packs and of every sum's period. Few long rows give many threads;
// many short ones give few partials. Returns 0 where nothing is summed.
template <class T, Kernel kKernel>
int64_t row_length_for(const Pass& pass) {
  int64_t unit = 0;
  for (int i = 0; i < pass.view_count; ++i) {
    const View& view = pass.views[i];
    if (view.summed) unit = std::lcm(unit ? unit : kPackSize<T>, period_of(view.layout));
  }
  if (unit == 0) return 0;
  const int64_t rows = std::clamp<int64_t>(
      at::round_up<int64_t>(pass.numel / kPackSize<T> / kThreadsToFillGpu, kPacks<T, kKernel>),
      kPacks<T, kKernel>, kMaxRowsPerThread);
  return std::min(at::round_up(at::ceil_div(pass.numel, rows), unit),
                  at::round_up<int64_t>(pass.numel, kPackSize<T>));
}

template <class T, Kernel kKernel, class Index>
void launch_indexed(const Pass& pass, int64_t row_length, const Target& target) {
  Arguments<Index> arguments;
  arguments.program = pass.program;
  arguments.numel = pass.numel;
  arguments.plane_bytes = pass.plane_bytes;
  arguments.masks = pass.masks;
  arguments.row_length = row_length;
  arguments.prefetched = 0;
  arguments.view_count = pass.view_count;
  arguments.sums_per_thread = 0;
  for (int i = 0; i < pass.view_count; ++i) {
    const View& view = pass.views[i];
    DeviceView<Index>& device_view = arguments.views[i];
    device_view.data = view.data;
    device_view.dtype = view.dtype;
    device_view.access = access_of(view, pass.numel, kPackSize<T>);
    device_view.rank = view.layout.rank;
    device_view.first_sum = arguments.sums_per_thread;
    for (int d = 0; d < view.layout.rank; ++d) {
      device_view.dims[d] = dim_of<Index>(view.layout.size[d], view.layout.stride[d]);
    }
    if (view.summed) {
      arguments.sums_per_thread += device_view.access == Access::kSum ? kPackSize<T> : 1;
    }
    if (i != kSource && !view.written && device_view.access == Access::kDense &&
        view.dtype == pass.views[kSource].dtype) {
      arguments.prefetched |= 1u << i;
    }
  }
  const int64_t blocks =
      row_length ? at::ceil_div<int64_t>(row_length, kThreads * kPackSize<T>)
                 : at::ceil_div<int64_t>(pass.numel, kThreads * kPackSize<T> * kPacks<T, kKernel>);
  const size_t shared_bytes =
      arguments.sums_per_thread * kThreads * std::max(sizeof(T), sizeof(float));
  launch<T, kKernel>(arguments, {unsigned(blocks), unsigned(shared_bytes), target.stream});
}

template <class T, Kernel kKernel>
void launch_typed(const Pass& pass, int64_t row_length, const Target& target) {
  // Threads form element numbers up to one tile past the end.
  int64_t reach =
      pass.numel + kPacks<T, kKernel> * std::max<int64_t>(row_length, kThreads * kPackSize<T>);
  for (int i = 0; i < pass.view_count; ++i) {
    reach = std::max(reach, extent_of(pass.views[i].layout));
  }
  if (reach < target.narrow_index_limit) {
    launch_indexed<T, kKernel, uint32_t>(pass, row_length, target);
  } else {
    launch_indexed<T, kKernel, uint64_t>(pass, row_length, target);
  }
}

template <class Function>
void with_input_type(const Pass& pass, Function function) {
  switch (pass.views[kSource].dtype) {
    case DType::f32:
      return function(float{});
    case DType::f64:
      return function(double{});
    case DType::f16:
      return function(Float16{});
    case DType::bf16:
      return function(BFloat16{});
    case DType::i8:
      return function(int8_t{});
    case DType::i16:
      return function(int16_t{});
    case DType::i32:
      return function(int32_t{});
    case DType::i64:
      return function(int64_t{});
    case DType::u8:
      return function(uint8_t{});
  }
}

using Tables = c10::SmallVector<at::Tensor, kMaxPassOperands>;

// An operand that repeats every 3 or 49 elements straddles packs. For a large input it pays to
// write it out first, until it repeats in whole packs. The tables must outlive the launch.
template <class T>
Tables tabulate_short_patterns(Pass& pass, const Target& target) {
  Tables tables;
  if (pass.numel < target.tables_from) return tables;
  for (int i = kSource + 1; i < pass.view_count; ++i) {
    View& view = pass.views[i];
    if (view.written || access_of(view, pass.numel, kPackSize<T>) < Access::kTwoValues) continue;
    const int64_t length = std::lcm(period_of(view.layout), kPackSize<T>);
    if (length > std::min(kMaxTableLength, pass.numel / 8)) continue;
    tables.push_back(at::empty({length * element_bytes(view.dtype)},
                               at::device(target.device).dtype(at::kByte)));
    launch_forward(tabulate(view, length, tables.back().mutable_data_ptr(), view.dtype), target);
  }
  return tables;
}

// Gives a summed view its partials: one for each element of a row, or for each pack.
template <class T>
Partials attach_partials(View& view, int64_t numel, int64_t row_length, at::Device device) {
  const int64_t fold = access_of(view, numel, kPackSize<T>) == Access::kPackSum ? kPackSize<T> : 1;
  const auto dtype = std::is_same_v<T, double> ? at::kDouble : at::kFloat;
  const at::Tensor values = at::empty({row_length / fold}, at::device(device).dtype(dtype));
  view.data = values.mutable_data_ptr();
  Partials partials{values, view.layout};
  if (view.layout.rank > 0) partials.layout.size[0] /= fold;
  if (row_length > numel) partials.values = values.narrow(0, 0, at::ceil_div(numel, fold));
  return partials;
}

template <class T, Kernel kKernel>
AllPartials run(Pass pass, const Target& target) {
  const Tables tables = tabulate_short_patterns<T>(pass, target);
  const int64_t row_length = row_length_for<T, kKernel>(pass);
  AllPartials partials;
  for (int i = 0; i < pass.view_count; ++i) {
    if (!pass.views[i].summed) continue;
    partials.push_back(attach_partials<T>(pass.views[i], pass.numel, row_length, target.device));
  }
  launch_typed<T, kKernel>(pass, row_length, target);
  return partials;
}

}  // namespace

void launch_forward(const Pass& pass, const Target& target) {
  with_input_type(pass, [&](auto input) { run<decltype(input), Kernel::kForward>(pass, target); });
}

AllPartials launch_backward(const Pass& pass, const Target& target) {
  AllPartials partials;
  with_input_type(pass, [&](auto input) {
    using T = decltype(input);
    if constexpr (!std::is_integral_v<T>) {
      partials = reads_values(pass.program) ? run<T, Kernel::kBackwardFromValues>(pass, target)
                                            : run<T, Kernel::kBackwardFromMasks>(pass, target);
    }
  });
  return partials;
}

}  // namespace postops::cuda
