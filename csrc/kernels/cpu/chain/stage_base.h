// What the three kinds of stage in stage.h have in common.
#pragma once

#include "kernels/cpu/chain/panel.h"
#include "kernels/cpu/chain/runs.h"
#include "kernels/cpu/chain/stream.h"

namespace postops::cpu {
namespace {

// T is the computed type, here and in the stages.
template <class T>
constexpr int64_t kBufferSize = kBufferBytes / sizeof(T);

template <class T>
constexpr int64_t kLongestBlock = kLongestBlockBytes / sizeof(T);

// A stage's memory, which lasts from call to call.
template <class T>
struct Workspace {
  Stream stream;
  Panel panel;
  alignas(64) T buffer[kBufferSize<T> + kFillOverrunBytes / sizeof(T)];
  alignas(64) T table[kBufferSize<T> + kTileSize<T> + kFillOverrunBytes / sizeof(T)];

  void point_at(void* data) { stream.data = static_cast<char*>(data); }

  void hold_computed_values() {
    stream.dtype = kDTypeOf<T>;
    stream.step = sizeof(T);
  }

  // Puts `count` elements of a layout side by side in the table, in the computed type.
  void tabulate(const View& view, const Layout& layout, int64_t first, int64_t count) {
    const bool converts = view.dtype != kDTypeOf<T>;
    gather(view, layout, Cursor(layout, first), count, converts ? buffer : table);
    if (!converts) return;
    const auto convert = [&](auto format) {
      for (int i = 0; i * kLanes<T> < count; ++i) {
        const Vec<T> values = format.vector_at(reinterpret_cast<const char*>(buffer), i);
        write(table + i * kLanes<T>, values.native);
      }
    };
    with_any_format<T>(view.dtype, convert);
  }
};

template <class T>
struct Staged {
  const View& view;
  const Layout& layout;  // of rank 1 or more
  double* sums;          // for a summed view
  Workspace<T>& memory;
};

}  // namespace
}  // namespace postops::cpu
