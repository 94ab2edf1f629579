// The part of a normalisation that works on a value for each cell, between the traversals.
#pragma once

#include <ATen/ceil_div.h>

#include "ops/norm/scratch.h"
#include "ops/norm/shape.h"

namespace postops {

// Gives each column of a set its group, which is so many neighbouring cells.
class ColumnGroups {
 public:
  ColumnGroups(const NormShape& shape, int64_t cells_in_group)
      : width_(shape.width),
        length_(shape.channel_length * cells_in_group),
        in_set_(shape.cells / shape.distinct_sets / cells_in_group) {}

  // Calls function(group) for the columns in order.
  template <class Function>
  void for_each(int64_t distinct_set, Function function) const {
    if (width_ == 1) return function(distinct_set);
    const int64_t first = distinct_set * in_set_;
    for (int64_t column = 0, group = 0, run = 0; column < width_; ++column) {
      function(first + group);
      if (++run == length_) run = 0, group = group + 1 < in_set_ ? group + 1 : 0;
    }
  }

 private:
  int64_t width_, length_, in_set_;
};

// The slots of every chunk of a traversal. They are visited in one order, whatever the threads.
class Slots {
 public:
  Slots(const NormShape& shape, int64_t numel, int64_t chunk)
      : shape_(shape), numel_(numel), chunk_(chunk), slots_(offset_of(numel - 1) + shape.width) {}

  int64_t chunk() const { return chunk_; }

  // Those of the chunk that starts at this element.
  cpu::Slot* from(int64_t begin) const { return slots_.data() + offset_of(begin); }

  // Not for rows. Calls function(the slot's group of cells, slot).
  template <class Function>
  void for_each(int64_t cells_in_group, Function function) const {
    const ColumnGroups groups(shape_, cells_in_group);
    for (int64_t begin = 0; begin < numel_; begin += chunk_) {
      const cpu::Slot* slot = from(begin);
      const int64_t first = set_at(begin), last = set_at(std::min(begin + chunk_, numel_) - 1);
      for (int64_t set = first, own = first % shape_.distinct_sets; set <= last; ++set) {
        groups.for_each(own, [&](int64_t group) { function(group, *slot++); });
        if (++own == shape_.distinct_sets) own = 0;
      }
    }
  }

  // Rows have one set of slots for each chunk. This adds the others to the first, and returns that.
  const cpu::Slot* add_up_rows() {
    for (int64_t begin = chunk_; begin < numel_; begin += chunk_) {
      const cpu::Slot* more = from(begin);
      for (int64_t i = 0; i < shape_.width; ++i) {
        slots_[i].first += more[i].first, slots_[i].second += more[i].second;
      }
    }
    return slots_.data();
  }

 private:
  int64_t set_at(int64_t element) const {
    return shape_.sets == cpu::Sets::kRows ? 0 : element / shape_.set_length;
  }
  // A set that two chunks share has slots in both.
  int64_t offset_of(int64_t begin) const { return (set_at(begin) + begin / chunk_) * shape_.width; }

  const NormShape& shape_;
  int64_t numel_, chunk_;
  Scratch<cpu::Slot> slots_;
};

}  // namespace postops
