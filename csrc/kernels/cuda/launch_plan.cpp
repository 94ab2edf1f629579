#include "kernels/cuda/launch_plan.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "kernels/cuda/cut.h"

namespace postops::cuda {
namespace {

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
    if (program.steps[k].snapshot != kNone) return true;
  }
  return false;
}

Access access_of(const View& view, int64_t numel, int pack) {
  if (view.holds != Holds::values)
    return view.holds == Holds::bits ? Access::kBits : Access::kDrawn;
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

int64_t columns_of(const Pass& pass, const Cut& cut) {
  return cut.sums ? pass.numel / cut.slice_length * cut.row_length : 0;
}

template <class T, Kernel kKernel, class Index>
void launch_indexed(const Pass& pass, const Cut& cut, const Target& target) {
  Arguments<Index> arguments;
  arguments.program = pass.program;
  arguments.numel = pass.numel;
  arguments.plane_bytes = pass.plane_bytes;
  arguments.masks = pass.masks;
  arguments.mask_planes = pass.mask_planes;
  arguments.columns = columns_of(pass, cut);
  arguments.slice_length = cut.slice_length;
  arguments.row = cut.sums ? dim_of<Index>(cut.row_length, 1) : Dim<Index>{};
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
    if (view.holds == Holds::draws) {
      device_view.draw = target.next_draw();
      device_view.draw.threshold = view.threshold;
    }
    if (view.summed) {
      arguments.sums_per_thread += device_view.access == Access::kSum ? kPackSize<T> : 1;
    }
    if (i != kSource && !view.written && device_view.access == Access::kDense &&
        view.dtype == pass.dtype) {
      arguments.prefetched |= 1u << i;
    }
  }
  const int64_t blocks =
      cut.sums ? at::ceil_div<int64_t>(arguments.columns, kThreads * kPackSize<T>)
               : at::ceil_div<int64_t>(pass.numel, kThreads * kPackSize<T> * kPacks<T, kKernel>);
  const size_t shared_bytes =
      arguments.sums_per_thread * kThreads * std::max(sizeof(T), sizeof(float));
  launch<T, kKernel>(arguments, {unsigned(blocks), unsigned(shared_bytes), target.stream});
}

template <class T, Kernel kKernel>
void launch_typed(const Pass& pass, const Cut& cut, const Target& target) {
  // Threads form element numbers up to one tile past the end.
  int64_t reach =
      pass.numel + kPacks<T, kKernel> * std::max<int64_t>(cut.row_length, kThreads * kPackSize<T>);
  for (int i = 0; i < pass.view_count; ++i) {
    reach = std::max(reach, extent_of(pass.views[i].layout));
  }
  if (reach < target.narrow_index_limit) {
    launch_indexed<T, kKernel, uint32_t>(pass, cut, target);
  } else {
    launch_indexed<T, kKernel, uint64_t>(pass, cut, target);
  }
}

template <class Function>
void with_input_type(const Pass& pass, Function function) {
  switch (pass.dtype) {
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
    const Access access = access_of(view, pass.numel, kPackSize<T>);
    if (view.written || (access != Access::kTwoValues && access != Access::kScattered)) continue;
    const int64_t length = std::lcm(period_of(view.layout), kPackSize<T>);
    if (length > std::min(kMaxTableLength, pass.numel / 8)) continue;
    tables.push_back(at::empty({length * element_bytes(view.dtype)},
                               at::device(target.device).dtype(at::kByte)));
    launch_forward(tabulate(view, length, tables.back().mutable_data_ptr(), view.dtype), target);
  }
  return tables;
}

template <class T>
at::Tensor empty_partials(int64_t count, at::Device device) {
  return at::empty({count},
                   at::device(device).dtype(std::is_same_v<T, double> ? at::kDouble : at::kFloat));
}

// Gives a summed view its partials: one for each column, or for each pack of columns.
template <class T>
Partials attach_partials(View& view, const Pass& pass, const Cut& cut, at::Device device) {
  const bool by_packs = access_of(view, pass.numel, kPackSize<T>) == Access::kPackSum;
  const int64_t fold = by_packs ? kPackSize<T> : 1;
  Partials partials{empty_partials<T>(columns_of(pass, cut) / fold, device),
                    layout_of_partials(view.layout, cut)};
  if (view.layout.rank > 0) partials.layout.size[0] /= fold;
  view.data = partials.values.mutable_data_ptr();
  return partials;
}

// For a sum that the cut does not serve, the kernel writes out every term.
template <class T>
Partials attach_terms(View& view, int64_t numel, at::Device device) {
  const Partials terms{empty_partials<T>(numel, device), view.layout};
  const DType dtype = std::is_same_v<T, double> ? DType::f64 : DType::f32;
  view = {terms.values.mutable_data_ptr(), dtype, true, false, {1, {numel}, {1}}};
  return terms;
}

template <class T, Kernel kKernel>
AllPartials run(Pass pass, const Target& target) {
  const Tables tables = tabulate_short_patterns<T>(pass, target);
  const Cut cut = CutSearch(pass, kPackSize<T>, kPacks<T, kKernel>).best();
  AllPartials partials;
  for (int i = 0; i < pass.view_count; ++i) {
    View& view = pass.views[i];
    if (!view.summed) continue;
    partials.push_back(cut.sums >> i & 1 ? attach_partials<T>(view, pass, cut, target.device)
                                         : attach_terms<T>(view, pass.numel, target.device));
  }
  launch_typed<T, kKernel>(pass, cut, target);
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
