// The part of a batch or group norm that works on a value for each cell, between the traversals.
#pragma once

#include <ATen/ceil_div.h>

#include <vector>

#include "norm/shape.h"

namespace postops {

// The cell of each of the coefficients that cpu::NormPass lists.
inline std::vector<int64_t> cells_of_coefficients(const NormShape& shape) {
  std::vector<int64_t> cells(shape.distinct_sets * shape.width);
  const int64_t cells_in_set = shape.cells / shape.distinct_sets;
  auto next = cells.begin();
  for (int64_t set = 0; set < shape.distinct_sets; ++set) {
    for (int64_t column = 0, cell = 0, run = 0; column < shape.width; ++column) {
      *next++ = set * cells_in_set + cell;
      if (++run == shape.channel_length) run = 0, cell = cell + 1 < cells_in_set ? cell + 1 : 0;
    }
  }
  return cells;
}

// The slots of every chunk of a traversal. They are visited in one order, whatever the threads.
class Slots {
 public:
  Slots(const NormShape& shape, int64_t numel, int64_t chunk)
      : shape_(shape), numel_(numel), chunk_(chunk), slots_(offset_of(chunks() * chunk)) {}

  int64_t chunks() const { return at::ceil_div(numel_, chunk_); }
  int64_t chunk() const { return chunk_; }

  // Those of the chunk that starts at this element.
  cpu::Slot* from(int64_t begin) { return slots_.data() + offset_of(begin); }

  // Calls function(index of the coefficient, slot). Rows have one set of slots for each chunk.
  template <class Function>
  void for_each(Function function) {
    for (int64_t begin = 0; begin < numel_; begin += chunk_) {
      const cpu::Slot* slot = from(begin);
      const int64_t first = set_at(begin), last = set_at(std::min(begin + chunk_, numel_) - 1);
      for (int64_t set = first, own = first % shape_.distinct_sets; set <= last; ++set) {
        for (int64_t i = own * shape_.width; i < (own + 1) * shape_.width; ++i)
          function(i, *slot++);
        if (++own == shape_.distinct_sets) own = 0;
      }
    }
  }

 private:
  int64_t set_at(int64_t element) const {
    return shape_.sets == cpu::Sets::kRows ? 0 : std::min(element, numel_) / shape_.set_length;
  }
  // A set that two chunks share has slots in both.
  int64_t offset_of(int64_t begin) const { return (set_at(begin) + begin / chunk_) * shape_.width; }

  const NormShape& shape_;
  int64_t numel_, chunk_;
  std::vector<cpu::Slot> slots_;
};

}  // namespace postops
