// Presents any view as a stream, a block at a time, so that tiles know no layouts.
#pragma once

#include <variant>

#include "kernels/cpu/chain/element_stage.h"
#include "kernels/cpu/chain/run_stage.h"
#include "kernels/cpu/chain/table_stage.h"

namespace postops::cpu {
namespace {

template <class T>
class Stage {
 public:
  // `length` is that of the range. `sums` is for a summed view.
  void start(const Pass& pass, const View& view, int64_t length, double* sums) {
    memory_.stream = {};
    const Staged<T> staged{view, view.layout.rank > 0 ? view.layout : kSingleValue, sums, memory_};
    if (RunStage<T>::suits(view, staged.layout)) {
      kind_.template emplace<RunStage<T>>(staged);
    } else if (TableStage<T>::suits(view, pass.numel)) {
      kind_.template emplace<TableStage<T>>(staged, length);
    } else {
      kind_.template emplace<ElementStage<T>>(staged, pass, length);
    }
  }

  const Stream& stream() const { return memory_.stream; }

  // For a summed view: whether its terms are added to the stream, and not written to it.
  bool adds_in_place() const { return std::holds_alternative<TableStage<T>>(kind_); }

  // Moves to the block at `begin`, a multiple of the tile's size. Returns how long that block
  // should be at most: at least a tile.
  POSTOPS_INLINE int64_t seek(int64_t begin) {
    return with_kind([&](auto& kind) { return kind.seek(begin); });
  }

  // A `count` that is not a whole number of tiles is less than one.
  POSTOPS_INLINE void open(int64_t begin, int64_t count) {
    with_kind([&](auto& kind) { kind.open(begin, count); });
  }

  POSTOPS_INLINE void close(int64_t begin, int64_t count) {
    with_kind([&](auto& kind) { kind.close(begin, count); });
  }

  void finish() {
    with_kind([](auto& kind) { kind.finish(); });
  }

 private:
  static constexpr Layout kSingleValue{1, {1}, {1}};

  template <class Function>
  POSTOPS_INLINE auto with_kind(Function function) {
    if (auto* elements = std::get_if<ElementStage<T>>(&kind_)) return function(*elements);
    if (auto* table = std::get_if<TableStage<T>>(&kind_)) return function(*table);
    return function(std::get<RunStage<T>>(kind_));
  }

  std::variant<std::monostate, RunStage<T>, TableStage<T>, ElementStage<T>> kind_;
  Workspace<T> memory_;
};

}  // namespace
}  // namespace postops::cpu
