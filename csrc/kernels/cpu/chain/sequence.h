// Turns a pass's program into the actions that each tile goes through.
#pragma once

#include <stdexcept>

#include "kernels/cpu/chain/actions.h"
#include "kernels/cpu/chain/stage.h"

namespace postops::cpu {
namespace {

template <class T>
class Sequence {
 public:
  // The actions point at the stages' streams and at `masks`, which move from block to block.
  Sequence(const Program& program, const Stage<T>* stages, uint8_t* const* masks)
      : program_(program), stages_(stages), masks_(masks) {}

  void plan_forward() {
    load(kSource);
    for (int k = 0; k < program_.count; ++k) {
      const Instruction& step = program_.steps[k];
      round(step.value_rounding);
      if (step.snapshot != kNone) store(step.snapshot);
      evaluate(step, /*records=*/step.mask != kNone);
    }
    store</*kLast=*/true>(program_.result);
    // A repeating 16-bit input arrives widened, so the two formats can differ.
    const bool converts =
        !is_computed(*first_loaded_) || !is_computed(stages_[program_.result].stream());
    if (alone_ && end_ == actions_ + 2 && !converts) send_tiles_ = alone_;
  }

  void plan_backward() {
    const Stream* values[kMaxPassSteps] = {};
    recompute(values);
    load(kSource);
    for (int k = program_.count - 1; k >= program_.first; --k) {
      const bool continues = k > program_.first || program_.result != kNone;
      differentiate(program_.steps[k], values[k], continues);
      if (continues) round(program_.steps[k].grad_rounding);
    }
    if (program_.result != kNone) return store</*kLast=*/true>(program_.result);
    append<Nothing, /*kLast=*/true>();
  }

  // `count` is a whole number of tiles.
  void run(uint32_t count) const { send_tiles_(*first_loaded_, actions_, count); }

 private:
  static constexpr bool kFloating = std::is_floating_point_v<T>;

  // The store does its work.
  template <class F>
  static constexpr bool kIsCast = F::kRole == Role::gives_dtype && !F::kBinary;

  // Backward needs the most. To recompute, a step can load a snapshot, round it, be evaluated and
  // store its value. Then it can fetch its operand, take two gradients and round one. The gradient
  // is loaded and stored.
  static constexpr int kMaxActions = (4 + 4) * kMaxPassSteps + 2;

  // Memory for one tile, and a stream over it.
  struct Scratch {
    alignas(64) T values[kTileSize<T>];
    Stream stream;

    const Stream* open() {
      stream = {};
      stream.data = reinterpret_cast<char*>(values);
      return &stream;
    }
  };

  template <class Body, bool kLast = false>
  Action<T>& append(const Stream* stream = nullptr) {
    if (end_ == actions_ + kMaxActions) throw std::length_error("a pass has too many actions");
    end_->function = perform<T, Body, kLast>;
    end_->stream = stream;
    return *end_++;
  }

  template <class Body>
  Action<T>& append(const Instruction& step, const Stream* operand, const Stream* value = nullptr) {
    Action<T>& action = append<Body>();
    action.operand = operand;
    action.value = value;
    action.masks = step.mask == kNone ? nullptr : masks_ + step.mask;
    action.a = step.a.as<T>();
    action.b = step.b.as<T>();
    return action;
  }

  const Stream* stream_of(int view) const { return &stages_[view].stream(); }

  template <class Function>
  static void with_elements(const Stream& stream, Function function) {
    with_format<T>(stream.dtype, [&](auto format) { function(Elements<T, decltype(format)>{}); });
  }

  // Only loads and stores take integers, which keeps the steps' instantiations few.
  template <class Function>
  static void with_any_elements(const Stream& stream, Function function) {
    with_any_format<T>(stream.dtype,
                       [&](auto format) { function(Elements<T, decltype(format)>{}); });
  }

  template <class Function>
  static void with_source(const Stream& stream, Function function) {
    if constexpr (kFloating) {
      if (stream.kind == Stream::kRuns) return function(Runs<T>{});
    }
    with_elements(stream, function);
  }

  template <class Function>
  void with_sink(int view, Function function) const {
    const Stream& stream = stages_[view].stream();
    if (stream.kind == Stream::kRuns) return function(RunSums<T>{});
    if (stages_[view].adds_in_place()) return function(ElementSums<T>{});
    with_elements(stream, function);
  }

  void load(int view) {
    const Stream* stream = stream_of(view);
    const auto load_from = [&](auto source) {
      if (first_loaded_) return void(append<Load<decltype(source)>>(stream));
      first_loaded_ = stream;
      send_tiles_ = send_tiles<T, decltype(source)>;
    };
    if (stream->kind == Stream::kRuns) return with_source(*stream, load_from);
    with_any_elements(*stream, load_from);
  }

  template <bool kLast = false>
  void store(int view) {
    const Stream* stream = stream_of(view);
    with_any_elements(*stream, [&](auto sink) { append<Store<decltype(sink)>, kLast>(stream); });
  }

  void round([[maybe_unused]] Rounding rounding) {
    if constexpr (std::is_same_v<T, float>) {
      if (rounding == Rounding::f16) append<RoundTo<Rounding::f16>>();
      if (rounding == Rounding::bf16) append<RoundTo<Rounding::bf16>>();
    }
  }

  void evaluate(const Instruction& step, bool records) {
    const Stream* operand = step.operand == kNone ? nullptr : stream_of(step.operand);
    visit(step.code, [&](auto formula) {
      using F = decltype(formula);
      if constexpr ((kFloating || F::kIntegers) && !kIsCast<F>) {
        if constexpr (kFloating && F::kTakesMask) {
          if (operand && operand->dtype == DType::u8) {
            return evaluate_as<F, Elements<T, Booleans<T>>>(step, operand, records);
          }
        }
        if constexpr (F::kBinary) {
          if (operand) {
            return with_source(*operand, [&](auto source) {
              evaluate_as<F, decltype(source)>(step, operand, records);
            });
          }
        }
        evaluate_as<F, NoTensor>(step, operand, records);
      }
    });
  }

  template <class F, class Source>
  void evaluate_as(const Instruction& step, const Stream* operand, [[maybe_unused]] bool records) {
    if constexpr (kFloating && F::kMaskBits > 0) {
      if (records) return void(append<Evaluate<F, Source, Variant::kRecording>>(step, operand));
    }
    if constexpr (!kFloating && F::kSaturates) {
      if (step.saturate) {
        return void(append<Evaluate<F, Source, Variant::kSaturating>>(step, operand));
      }
    }
    using Body = Evaluate<F, Source, Variant::kPlain>;
    append<Body>(step, operand);
    if constexpr (std::is_base_of_v<Piecewise, F>) alone_ = run_alone<T, Body>;
  }

  static bool is_computed(const Stream& stream) {
    return stream.kind == Stream::kElements && stream.dtype == kDTypeOf<T>;
  }

  // Runs forward from each snapshot once, and keeps the values that backward will read.
  void recompute(const Stream* (&values)[kMaxPassSteps]) {
    int loaded = kNone, reached = 0;
    for (int k = program_.first; k < program_.count; ++k) {
      const Instruction& step = program_.steps[k];
      if (step.snapshot == kNone) continue;
      const bool is_ready =
          step.from_output || (step.replay_from == k && step.value_rounding == Rounding::none);
      if (is_ready && is_computed(stages_[step.snapshot].stream())) {
        values[k] = stream_of(step.snapshot);
        continue;
      }
      if (loaded != step.snapshot) {
        load(loaded = step.snapshot);
        reached = step.replay_from;
        // Forward has rounded any later snapshot.
        if (reached == 0) round(program_.steps[0].value_rounding);
      }
      for (; reached < k; ++reached) {
        evaluate(program_.steps[reached], /*records=*/false);
        round(program_.steps[reached + 1].value_rounding);
      }
      append<Store<Elements<T>>>(values[k] = values_[k].open());
    }
  }

  const Stream* fetch(int view) {
    const Stream* stream = stream_of(view);
    if (is_computed(*stream)) return stream;
    with_source(*stream, [&](auto source) {
      append<Fetch<decltype(source)>>(operand_.open()).operand = stream;
    });
    return &operand_.stream;
  }

  void differentiate(const Instruction& step, const Stream* value, bool continues) {
    const Stream* operand = step.grad_reads_operand ? fetch(step.operand) : nullptr;
    visit(step.code, [&](auto formula) {
      using F = decltype(formula);
      if constexpr (F::kBinary && !F::kTakesMask && F::kRole == Role::none) {
        if (step.operand_grad != kNone) {
          const Stream* grad = stream_of(step.operand_grad);
          with_sink(step.operand_grad, [&](auto sink) {
            append<DifferentiateOperand<F, decltype(sink)>>(step, operand, value).stream = grad;
          });
        }
      }
      constexpr bool kPassesItOn =
          std::is_same_v<F, Add> || std::is_same_v<F, Sub> || F::kRole != Role::none;
      if constexpr (!kPassesItOn) {
        if (!continues) return;
        if constexpr (F::kFromOutput) {
          if (step.from_output)
            return void(append<DifferentiateFromOutput<F>>(step, operand, value));
        }
        if constexpr (bool(F::kGradReads & kOperand)) {
          if (operand) return void(append<Differentiate<F, true>>(step, operand, value));
        }
        append<Differentiate<F, false>>(step, operand, value);
      }
    });
  }

  const Program& program_;
  const Stage<T>* stages_;
  uint8_t* const* masks_;
  Action<T> actions_[kMaxActions];
  Action<T>* end_ = actions_;
  const Stream* first_loaded_ = nullptr;
  using Loop = void (*)(const Stream&, const Action<T>*, uint32_t);
  Loop send_tiles_ = nullptr;
  Loop alone_ = nullptr;  // would do, if the last piecewise step were the only one
  Scratch values_[kMaxPassSteps], operand_;
};

}  // namespace
}  // namespace postops::cpu
