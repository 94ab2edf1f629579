// Runs a program over one thread's tile of values, held in registers.
//
// A Tile says where the values come from:
//   V, kCount                        the tile is V[kCount]
//   kTakes<F>                        whether a formula can meet this dtype
//   load_input, store_output         the two ends of a forward pass
//   load, store                      a snapshot, or the input's gradient
//   load_gradient                    the source of a backward pass, before any load_mask
//   load_operand                     a view of any dtype that the engine takes
//   load_operand_or_mask             that, or booleans; in forward also bits, or a drawn mask
//   store_operand_grad               such a view, or a sum
//   round                            rounds values as storing them in 16 bits would
//   Bits, set_bit, get_bit           one mask bit for each value of the tile
//   store_mask, load_mask            those bits in a plane
#pragma once

#include "kernels/common/pass.h"

namespace postops {

template <class V>
POSTOPS_INLINE At<V> parameters_of(const Instruction& step) {
  At<V> x{};
  x.o = x.a = V(step.a.as<typename V::Scalar>());
  x.b = V(step.b.as<typename V::Scalar>());
  return x;
}

// The two kinds of step get a dispatch each, so that a number never fills a tile of registers.
template <bool kTensorOperand, bool kRecords, class Tile, class V, int kCount>
POSTOPS_INLINE void evaluate(const Instruction& step, Tile& tile, V (&v)[kCount]) {
  constexpr bool kInteger = std::is_integral_v<typename V::Scalar>;
  [[maybe_unused]] V operand[kCount];
  if constexpr (kTensorOperand) tile.template load_operand_or_mask<kRecords>(step.operand, operand);
  At<V> x = parameters_of<V>(step);
  const auto at = [&](int i) -> const At<V>& {
    x.v = v[i];
    if constexpr (kTensorOperand) x.o = operand[i];
    return x;
  };

  visit(step.code, [&](auto formula) {
    using F = decltype(formula);
    if constexpr ((F::kBinary || !kTensorOperand) && (F::kIntegers || !kInteger) &&
                  Tile::template kTakes<F>) {
      if constexpr (kRecords && F::kMaskBits > 0) {
        if (step.mask != kNone) {
          [[maybe_unused]] typename Tile::Bits bit0 = 0, bit1 = 0;
          POSTOPS_UNROLL
          for (int i = 0; i < kCount; ++i) {
            Tile::set_bit(bit0, i, F::bit0(at(i)));
            if constexpr (F::kMaskBits == 2) Tile::set_bit(bit1, i, F::bit1(at(i)));
          }
          tile.store_mask(step.mask, bit0);
          if constexpr (F::kMaskBits == 2) tile.store_mask(step.mask + 1, bit1);
        }
      }
      if constexpr (kInteger && F::kSaturates) {
        if (step.saturate) {
          POSTOPS_UNROLL
          for (int i = 0; i < kCount; ++i) v[i] = saturated(formula, at(i));
          return;
        }
      }
      POSTOPS_UNROLL
      for (int i = 0; i < kCount; ++i) v[i] = F::value(at(i));
    }
  });
}

template <bool kRecords, class Tile, class V, int kCount>
POSTOPS_INLINE void run_step(const Instruction& step, Tile& tile, V (&v)[kCount]) {
  if (step.operand != kNone) {
    evaluate<true, kRecords>(step, tile, v);
  } else {
    evaluate<false, kRecords>(step, tile, v);
  }
}

template <class Tile>
POSTOPS_INLINE void run_forward(const Program& program, Tile& tile) {
  using V = typename Tile::V;
  constexpr bool kRecords = std::is_floating_point_v<typename V::Scalar>;
  V v[Tile::kCount];
  tile.load_input(v);
  for (int k = 0; k < program.count; ++k) {
    const Instruction& step = program.steps[k];
    if constexpr (kRecords) {
      Tile::round(step.value_rounding, v);
      if (step.snapshot != kNone) tile.store(step.snapshot, v);
    }
    run_step<kRecords>(step, tile, v);
  }
  tile.store_output(program.result, v);
}

// Takes the gradient `g` back through one step, given the value `v` that entered it.
template <bool kValues, bool kTensorOperand, class Tile, class V, int kCount>
POSTOPS_INLINE void differentiate(const Instruction& step, Tile& tile,
                                  [[maybe_unused]] V (&v)[kCount], V (&g)[kCount]) {
  // Holds the operand, and then its gradient.
  [[maybe_unused]] V operand[kCount];
  At<V> x = parameters_of<V>(step);
  if constexpr (kTensorOperand) {
    if (step.grad_reads_operand) {
      tile.load_operand(step.operand, operand);
    } else {
      POSTOPS_UNROLL
      for (int i = 0; i < kCount; ++i) operand[i] = x.a;
    }
  }

  visit(step.code, [&](auto formula) {
    using F = decltype(formula);
    if constexpr ((F::kBinary || !kTensorOperand) && Tile::template kTakes<F> &&
                  (kValues || F::kBinary || !(F::kGradReads & kValue))) {
      [[maybe_unused]] typename Tile::Bits bit0, bit1;
      if constexpr (F::kMaskBits > 0) bit0 = tile.load_mask(step.mask);
      if constexpr (F::kMaskBits > 1) bit1 = tile.load_mask(step.mask + 1);
      const auto at = [&](int i) -> const At<V>& {
        x.g = g[i];
        if constexpr (kValues) x.v = v[i];
        if constexpr (kTensorOperand) x.o = operand[i];
        if constexpr (F::kMaskBits > 0) x.bit0 = Tile::get_bit(bit0, i);
        if constexpr (F::kMaskBits > 1) x.bit1 = Tile::get_bit(bit1, i);
        return x;
      };
      if constexpr (F::kFromOutput) {
        if (step.from_output) {
          POSTOPS_UNROLL
          for (int i = 0; i < kCount; ++i) g[i] = F::output_grad(at(i));
          return;
        }
      }
      POSTOPS_UNROLL
      for (int i = 0; i < kCount; ++i) {
        g[i] = F::grad(at(i));
        if constexpr (kTensorOperand) operand[i] = F::operand_grad(x);
      }
    }
  });
  if constexpr (kTensorOperand) {
    if (step.operand_grad != kNone) tile.store_operand_grad(step.operand_grad, operand);
  }
}

// Without kValues no step has a snapshot, and the loop needs a third fewer registers.
template <bool kValues, class Tile>
POSTOPS_INLINE void run_backward(const Program& program, Tile& tile) {
  using V = typename Tile::V;
  V g[Tile::kCount];
  tile.load_gradient(g);
  for (int k = program.count - 1; k >= program.first; --k) {
    const Instruction& step = program.steps[k];
    V v[Tile::kCount] = {};
    if constexpr (kValues) {
      if (step.snapshot != kNone) {
        tile.load(step.snapshot, v);
        for (int j = step.replay_from; j <= k; ++j) {
          Tile::round(program.steps[j].value_rounding, v);
          if (j < k) run_step<false>(program.steps[j], tile, v);
        }
      }
    }
    if (step.grad_reads_operand || step.operand_grad != kNone) {
      differentiate<kValues, true>(step, tile, v, g);
    } else {
      differentiate<kValues, false>(step, tile, v, g);
    }
    Tile::round(step.grad_rounding, g);
  }
  if (program.result != kNone) tile.store(program.result, g);
}

}  // namespace postops
