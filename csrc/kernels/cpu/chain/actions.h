// The things that can be done to a tile. Each is a small function that ends by jumping to the next,
// with the tile still in its argument registers. So a chain costs one jump for each step, and the
// processor can look ahead to the loads of later tiles.
#pragma once

#include "kernels/cpu/chain/stream.h"
#include "kernels/cpu/math.h"

namespace postops::cpu {
namespace {

template <class T>
struct Action {
  using N = NativeVector<T>;
  using Function = void (*)(const Action*, uint32_t position, N, N, N, N, N, N, N, N);

  Function function;
  const Stream* stream;   // what is loaded or stored
  const Stream* operand;  // the step's, if it is a tensor
  const Stream* value;    // what entered the step, for backward
  uint8_t* const* masks;  // the step's planes
  T a, b;

  POSTOPS_INLINE At<Vec<T>> parameters() const {
    At<Vec<T>> x{};
    x.o = x.a = a;
    x.b = b;
    return x;
  }
};

template <class T>
POSTOPS_INLINE void pass_to(const Action<T>* action, uint32_t position, const Tile<T>& t) {
  action->function(action, position, t[0].native, t[1].native, t[2].native, t[3].native,
                   t[4].native, t[5].native, t[6].native, t[7].native);
}

template <class T, class Body, bool kLast, class N = NativeVector<T>>
[[gnu::flatten]] void perform(const Action<T>* action, uint32_t position, N v0, N v1, N v2, N v3,
                              N v4, N v5, N v6, N v7) {
  using V = Vec<T>;
  Tile<T> tile = {V::of(v0), V::of(v1), V::of(v2), V::of(v3),
                  V::of(v4), V::of(v5), V::of(v6), V::of(v7)};
  Body::run(*action, position, tile);
  if constexpr (!kLast) pass_to(action + 1, position, tile);
}

// Loads each tile of a block, and sends it through the actions.
template <class T, class Source>
[[gnu::flatten]] void send_tiles(const Stream& stream, const Action<T>* actions, uint32_t count) {
  const Stream own = stream;  // A copy, which no store can alias.
  for (uint32_t position = 0; position < count; position += kTileSize<T>) {
    Tile<T> tile;
    Source::load(own, position, tile);
    pass_to(actions, position, tile);
  }
}

// The same for a lone step and its store, where the jumps would be a tenth of the time.
template <class T, class Body>
[[gnu::flatten]] void run_alone(const Stream& stream, const Action<T>* actions, uint32_t count) {
  const Action<T> step = actions[0];
  const Stream source = stream, result = *actions[1].stream;
  for (uint32_t position = 0; position < count; position += kTileSize<T>) {
    Tile<T> tile;
    Elements<T>::load(source, position, tile);
    Body::run(step, position, tile);
    Elements<T>::store(result, position, tile);
  }
}

#define POSTOPS_ACTION \
  template <class T>   \
  static POSTOPS_INLINE void run(const Action<T>& action, uint32_t position, Tile<T>& tile)

struct Nothing {
  template <class T>
  static POSTOPS_INLINE void run(const Action<T>&, uint32_t, Tile<T>&) {}
};

template <class Source>
struct Load {
  POSTOPS_ACTION { Source::load(*action.stream, position, tile); }
};

template <class Sink>
struct Store {
  POSTOPS_ACTION { Sink::store(*action.stream, position, tile); }
};

// Converts an operand into the computed type, in memory.
template <class Source>
struct Fetch {
  POSTOPS_ACTION {
    (void)tile;
    Tile<T> values;
    Source::load(*action.operand, position, values);
    Elements<T>::store(*action.stream, position, values);
  }
};

// Rounds the tile as storing it in 16 bits would.
template <Rounding kRounding>
struct RoundTo {
  static POSTOPS_INLINE void run(const Action<float>&, uint32_t, Tile<float>& tile) {
    if constexpr (kRounding == Rounding::bf16) {
      unrolled<kTileVectors>([&](int i) {
        tile[i] = Floats::of(Floats::Native(bfloat16_bits(tile[i]) & 0xffff0000));
      });
    } else {
      unrolled<kTileVectors / 2>([&](int i) {
        const Words halves = pack_float16(tile[2 * i], tile[2 * i + 1]);
        tile[2 * i] = read_float16(&halves);
        tile[2 * i + 1] = read_float16(reinterpret_cast<const char*>(&halves) + kVectorBytes / 2);
      });
    }
  }
};

// The source of an operand that is a number.
struct NoTensor {};

enum class Variant { kPlain, kRecording, kSaturating };

template <class F, class Source, Variant kVariant>
struct Evaluate {
  POSTOPS_ACTION {
    constexpr bool kTensor = !std::is_same_v<Source, NoTensor>;
    At<Vec<T>> x = action.parameters();
    [[maybe_unused]] Tile<T> operand;
    if constexpr (kTensor) Source::load(*action.operand, position, operand);
    [[maybe_unused]] uint8_t* planes[2];
    if constexpr (kVariant == Variant::kRecording) {
      planes[0] = action.masks[0], planes[1] = action.masks[F::kMaskBits - 1];
    }
    POSTOPS_UNROLL
    for (int i = 0; i < kTileVectors; ++i) {
      x.v = tile[i];
      if constexpr (kTensor) x.o = operand[i];
      if constexpr (kVariant == Variant::kRecording) {
        MaskBits<T>(planes[0], position).set(i, F::bit0(x));
        if constexpr (F::kMaskBits == 2) MaskBits<T>(planes[1], position).set(i, F::bit1(x));
      }
      if constexpr (kVariant == Variant::kSaturating) {
        tile[i] = saturated(F{}, x);
      } else {
        tile[i] = F::value(x);
      }
    }
  }
};

// Calls function(i, x) for each vector of the gradient `tile`, with what kReads names in `x`.
template <class F, unsigned kReads, class T, class Function>
POSTOPS_INLINE void for_each_gradient(const Action<T>& action, uint32_t position,
                                      const Tile<T>& tile, Function function) {
  At<Vec<T>> x = action.parameters();
  [[maybe_unused]] const char *value, *operand;
  [[maybe_unused]] uint8_t* planes[2];
  if constexpr (bool(kReads & kValue)) value = action.value->template fetch<kTileVectors>(position);
  if constexpr (bool(kReads & kOperand))
    operand = action.operand->template fetch<kTileVectors>(position);
  if constexpr (F::kMaskBits > 0) {
    planes[0] = action.masks[0], planes[1] = action.masks[F::kMaskBits - 1];
  }
  POSTOPS_UNROLL
  for (int i = 0; i < kTileVectors; ++i) {
    x.g = tile[i];
    if constexpr (bool(kReads & kValue)) x.v = Computed<T>::vector_at(value, i);
    if constexpr (bool(kReads & kOperand)) x.o = Computed<T>::vector_at(operand, i);
    if constexpr (F::kMaskBits > 0) x.bit0 = MaskBits<T>(planes[0], position).get(i);
    if constexpr (F::kMaskBits > 1) x.bit1 = MaskBits<T>(planes[1], position).get(i);
    function(i, x);
  }
}

// Takes the gradient back through a step.
template <class F, bool kTensorOperand>
struct Differentiate {
  static constexpr unsigned kReads = F::kGradReads & (kTensorOperand ? ~0u : ~kOperand);
  POSTOPS_ACTION {
    for_each_gradient<F, kReads>(action, position, tile,
                                 [&](int i, const auto& x) { tile[i] = F::grad(x); });
  }
};

// The same, where `value` is the step's result.
template <class F>
struct DifferentiateFromOutput {
  POSTOPS_ACTION {
    for_each_gradient<F, kValue>(action, position, tile,
                                 [&](int i, const auto& x) { tile[i] = F::output_grad(x); });
  }
};

template <class F, class Sink>
struct DifferentiateOperand {
  POSTOPS_ACTION {
    Tile<T> grad;
    for_each_gradient<F, F::kOperandGradReads>(
        action, position, tile, [&](int i, const auto& x) { grad[i] = F::operand_grad(x); });
    Sink::store(*action.stream, position, grad);
  }
};

#undef POSTOPS_ACTION

}  // namespace
}  // namespace postops::cpu
