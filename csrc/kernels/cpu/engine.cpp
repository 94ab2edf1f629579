// The CPU engine: picks the instruction set, and deals the elements out to threads.
#include "kernels/cpu/engine.h"

#include <ATen/Version.h>
#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cmath>

#include "kernels/cpu/chain/partial_sums.h"
#include "kernels/cpu/huge_pages.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/parallel.h"

namespace postops::cpu {
namespace {

int64_t elements_per_thread(const Pass& pass) {
  const int64_t bytes = element_bytes(computed_dtype(pass.dtype));
  return kBytesPerThread / bytes / (is_costly(pass.program) ? kCostOfFunctions : 1);
}

template <class Function>
void for_ranges(const Pass& pass, const Function& function) {
  const int64_t numel = pass.numel, grain = elements_per_thread(pass) / kRangeAlignment;
  parallel_for(at::ceil_div(numel, kRangeAlignment), grain, [&](int64_t begin, int64_t end) {
    function(begin * kRangeAlignment, std::min(end * kRangeAlignment, numel));
  });
}

using Tables = c10::SmallVector<c10::DataPtr, kMaxPassOperands>;

// Walking runs as short as a 3x3 plane costs more than the chain. Where such a pattern repeats and
// fits the L2 cache, it is written out once. Threads do that themselves for the shortest patterns.
bool is_worth_a_table(const View& view, int64_t numel) {
  const int64_t period = period_of(view.layout);
  const DType dtype = computed_dtype(view.dtype);
  const int64_t bytes = period * element_bytes(dtype);
  if (view.written || bytes <= kBufferBytes || bytes > kMaxTableBytes) return false;
  const bool spreads = view.layout.stride[0] == 0 && (dtype == DType::f32 || dtype == DType::f64);
  return view.layout.size[0] < (spreads ? kShortestRun : kShortestWalkedRun) &&
         period * kMinRepeats <= numel;
}

Tables tabulate_short_runs(Pass& pass) {
  Tables tables;
  for (int i = kSource + 1; i < pass.view_count; ++i) {
    View& view = pass.views[i];
    if (!is_worth_a_table(view, pass.numel)) continue;
    const int64_t period = period_of(view.layout);
    const DType dtype = computed_dtype(view.dtype);
    tables.push_back(c10::GetCPUAllocator()->allocate(period * element_bytes(dtype)));
    best_kernel().forward(tabulate(view, period, tables.back().get(), dtype), 0, period);
  }
  return tables;
}

void forward(const Pass& planned) {
  host_forward(planned, [](const Pass& pass) {
    for_ranges(pass, [&](int64_t begin, int64_t end) { best_kernel().forward(pass, begin, end); });
  });
}

void backward_in_chunks(const Pass& pass, c10::ArrayRef<Sum> sums, const BackwardHost& host) {
  int64_t shared = 0;  // accumulators that a chunk may have in common with the next
  for (const Sum& sum : sums) shared += sum.slice_sums;
  const int64_t chunk = host.plan_chunks(
      std::max({kMinChunk, pass.numel / kMaxChunksOfMinSize, shared * kMinTermsPerAccumulator}));
  const PartialSums partials(sums, pass.numel, chunk);
  parallel_for(partials.chunks(), 1, [&](int64_t first, int64_t last) {
    for (int64_t c = first; c < last; ++c) {
      double* totals[kMaxViews];
      partials.open(c, totals);
      host.run_chunk(pass, c * chunk, std::min((c + 1) * chunk, pass.numel), totals);
    }
  });
  partials.write_results();
}

// A large slice with few terms for each sum would leave one chunk, and so one thread. Its terms are
// written out instead, and summed afterwards.
bool is_better_written_out(const Sum& sum, int64_t numel) {
  return numel > 2 * kMinChunk && sum.slice_sums * kMinTermsPerAccumulator * 2 > numel;
}

// Without a host, only sums need chunks.
void run_backward(const Pass& planned, c10::ArrayRef<at::TensorBase> results,
                  const BackwardHost* host) {
  Pass pass = planned;
  const Tables tables = tabulate_short_runs(pass);
  c10::SmallVector<Sum, kMaxPassOperands> sums;
  c10::SmallVector<std::pair<Sum, at::Tensor>, kMaxPassOperands> written_out;
  auto result = results.begin();
  for (int i = 0; i < pass.view_count; ++i) {
    View& view = pass.views[i];
    if (!view.summed) continue;
    const Sum sum = Sum::of(pass, i, *result++);
    const bool is_double = pass.dtype == DType::f64;
    view.dtype = is_double ? DType::f64 : DType::f32;
    if (is_better_written_out(sum, pass.numel)) {
      const at::Tensor terms = at::empty({pass.numel}, is_double ? at::kDouble : at::kFloat);
      advise_huge_pages(terms.mutable_data_ptr(), terms.nbytes());
      view = {terms.mutable_data_ptr(), view.dtype, true, false, {1, {pass.numel}, {1}}};
      written_out.emplace_back(sum, terms);
    } else {
      sums.push_back(sum);
    }
  }

  if (host) {
    backward_in_chunks(pass, sums, *host);
  } else if (sums.empty()) {
    for_ranges(pass, [&](int64_t begin, int64_t end) {
      best_kernel().backward(pass, begin, end, nullptr);
    });
  } else {
    const auto plan_chunks = [](int64_t least) { return at::round_up(least, kRangeAlignment); };
    const auto run_chunk = [](const Pass& pass, int64_t begin, int64_t end, double* const* totals) {
      for (; begin < end; begin += kMaxSummedRange) {
        best_kernel().backward(pass, begin, std::min(begin + kMaxSummedRange, end), totals);
      }
    };
    backward_in_chunks(pass, sums, {plan_chunks, run_chunk});
  }
  for (const auto& [sum, terms] : written_out) {
    sum_partials(terms, planned.views[sum.view].layout, *sum.result);
  }
}

void backward(const Pass& pass, c10::ArrayRef<at::TensorBase> sums) {
  run_backward(pass, sums, nullptr);
}

constexpr Engine kEngine{forward, backward};
[[maybe_unused]] const Engine* const registered = engine_for(c10::DeviceType::CPU) = &kEngine;

}  // namespace

void host_forward(const Pass& planned, c10::function_ref<void(const Pass&)> run) {
  const auto is_short = [&](const View& view) { return is_worth_a_table(view, planned.numel); };
  if (std::none_of(planned.views + 1, planned.views + planned.view_count, is_short))
    return run(planned);
  Pass pass = planned;
  const Tables tables = tabulate_short_runs(pass);
  run(pass);
}

void host_backward(const Pass& pass, c10::ArrayRef<at::TensorBase> sums, const BackwardHost& host) {
  run_backward(pass, sums, &host);
}

void draw_keep_mask(const at::TensorBase& mask, uint64_t seed, double p) {
  const int64_t numel = mask.numel(), grain = kBytesPerThread / sizeof(float) / kCostOfFunctions;
  const uint64_t threshold = std::llround(p * 0x1p32);
  bool* kept = mask.mutable_data_ptr<bool>();
  parallel_for(at::ceil_div(numel, kRangeAlignment), grain / kRangeAlignment,
               [&](int64_t begin, int64_t end) {
                 best_kernel().draw(seed, threshold, kept, begin * kRangeAlignment,
                                    std::min(end * kRangeAlignment, numel));
               });
}

void unpack_bits(const uint8_t* bytes, int64_t length, bool* booleans) {
  parallel_for(length, kBytesPerThread / 8, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      // Each byte of the word keeps its own bit, and an addition carries that to the top.
      const uint64_t own_bits = bytes[i] * 0x0101010101010101u & 0x8040201008040201u;
      const uint64_t eight = (own_bits + 0x7f7f7f7f7f7f7f7fu) >> 7 & 0x0101010101010101u;
      std::memcpy(booleans + 8 * i, &eight, sizeof(eight));
    }
  });
}

}  // namespace postops::cpu
