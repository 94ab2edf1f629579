// A normalisation and its chain take turns on each block, while it is in the L1 cache.
#pragma once

#include "kernels/cpu/chain/runner.h"
#include "kernels/cpu/norm/norm_lines.h"

namespace postops::cpu {
namespace {

// A block of normalised values, and the chain with one view replaced by a ring over that block.
template <class T>
struct HostedChain {
  static_assert(kNormBlock > kBufferSize<T>, "a shorter ring would be tabulated, and so read once");

  HostedChain(const Pass& planned, int view) : pass(planned) {
    if (view == kNone) return;
    pass.views[view] = {block, kDTypeOf<T>, false, false, {1, {kNormBlock}, {1}}};
  }

  T* at(int64_t element) { return block + element % kNormBlock; }

  Pass pass;
  alignas(64) T block[kNormBlock];
};

template <class Function>
POSTOPS_INLINE void for_each_block(int64_t begin, int64_t end, Function function) {
  for (int64_t stop; begin < end; begin = stop) {
    stop = smaller(end, begin - begin % kNormBlock + kNormBlock);
    function(begin, stop);
  }
}

// The view from which a backward program reads the chain's input.
int view_of_input(const Program& program) {
  for (int k = program.first; k < program.count; ++k) {
    const Instruction& step = program.steps[k];
    if (step.snapshot != kNone && step.replay_from == 0) return step.snapshot;
  }
  return kNone;
}

template <class S>
void norm_forward_as(const NormPass& norm, const Pass* chain, S* result, int64_t begin,
                     int64_t end) {
  using T = ComputedFor<S>;
  const NormLines<S> lines(norm);
  int64_t next_row = begin / norm.set_length;
  const auto measure_rows = [&](int64_t stop) {
    if (norm.sets != Sets::kRows || !norm.measures) return;
    while (next_row * norm.width < stop) lines.measure_row(next_row++);
  };
  if (!chain) {
    return for_each_block(begin, end, [&](int64_t start, int64_t stop) {
      measure_rows(stop);
      lines.normalise(start, stop, result + start, result);
    });
  }
  HostedChain<T> hosted(*chain, kSource);
  Runner<T, true> runner(hosted.pass, end - begin);
  // A costly chain hides the wait for its result's lines, and a large result goes past the cache.
  const bool waits = !is_costly(chain->program) && footprint_of(hosted.pass) <= kUncachedBytes;
  const void* written = waits ? chain->views[chain->program.result].data : norm.input;
  for_each_block(begin, end, [&](int64_t start, int64_t stop) {
    measure_rows(stop);
    lines.normalise(start, stop, hosted.at(start), static_cast<const S*>(written));
    runner.run(start, stop);
  });
  runner.finish();
}

template <class S>
void norm_backward_as(const NormPass& norm, const Pass* chain, double* const* chain_sums,
                      const S* grad, S* input_grad, int64_t begin, int64_t end, Slot* slots) {
  using T = ComputedFor<S>;
  const NormLines<S> lines(norm);
  ColumnSums<T> columns(slots ? norm.width : 0);
  const int64_t first_set = begin / norm.set_length;
  int64_t next_row = first_set;
  // After a cheap chain, the sums ask for the next block.
  const int64_t ahead =
      chain && !is_costly(chain->program) ? kNormBlock : kPrefetchBytes / sizeof(S);
  const auto take_gradient = [&](int64_t start, int64_t stop) {
    if (norm.sets != Sets::kRows) {
      return lines.add_gradient_sums(grad, start, stop, slots, first_set, ahead, columns);
    }
    while ((next_row + 1) * norm.width <= stop) {
      lines.row_backward(next_row++, grad, input_grad, slots, columns);
    }
  };
  if (!chain) {
    take_gradient(begin, end);
    return columns.flush();
  }
  const int input = view_of_input(chain->program);
  HostedChain<T> hosted(*chain, input);
  hosted.pass.result_is_read_at_once = true;
  for (; begin < end; begin += kMaxSummedRange) {
    const int64_t length = smaller(kMaxSummedRange, end - begin);
    Runner<T, false> runner(hosted.pass, length, chain_sums);
    for_each_block(begin, begin + length, [&](int64_t start, int64_t stop) {
      if (input != kNone)
        lines.normalise(start, stop, hosted.at(start), static_cast<const S*>(norm.input));
      runner.run(start, stop);
      take_gradient(start, stop);
    });
    runner.finish();
  }
  columns.flush();
}

void norm_measure(const NormPass& norm, int64_t begin, int64_t end, Slot* slots) {
  with_stored_type(norm.dtype, [&](auto stored) {
    NormLines<decltype(stored)>(norm).measure(begin, end, slots);
  });
}

void norm_forward(const NormPass& norm, const Pass* chain, void* result, int64_t begin,
                  int64_t end) {
  with_stored_type(norm.dtype, [&](auto stored) {
    norm_forward_as(norm, chain, static_cast<decltype(stored)*>(result), begin, end);
  });
}

void norm_backward(const NormPass& norm, const Pass* chain, double* const* chain_sums,
                   const void* grad, void* input_grad, int64_t begin, int64_t end, Slot* slots) {
  with_stored_type(norm.dtype, [&](auto stored) {
    using S = decltype(stored);
    norm_backward_as(norm, chain, chain_sums, static_cast<const S*>(grad),
                     static_cast<S*>(input_grad), begin, end, slots);
  });
}

void norm_finish_backward(const NormPass& norm, const void* factor, const void* grad,
                          void* input_grad, int64_t begin, int64_t end) {
  with_stored_type(norm.dtype, [&](auto stored) {
    using S = decltype(stored);
    NormLines<S>(norm).finish_backward(factor, static_cast<const S*>(grad),
                                       static_cast<S*>(input_grad), begin, end);
  });
}

}  // namespace
}  // namespace postops::cpu
