// Tells the grid what some launches may touch, and checks that they wrote all that was due.
#pragma once

#include <c10/core/CPUAllocator.h>

#include "grid.h"
#include "trace.h"

namespace simulation {

// While it lives, what the launch planning allocates is added: partial sums and tables.
class WatchingAllocations {
 public:
  WatchingAllocations() {
    allocator.usual = c10::GetCPUAllocator();
    c10::SetCPUAllocator(&allocator);
  }
  ~WatchingAllocations() { c10::SetCPUAllocator(allocator.usual); }

 private:
  struct Allocator : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
      c10::DataPtr data = usual->allocate(bytes);
      regions.push_back({static_cast<char*>(data.get()), bytes, true});
      return data;
    }
    void copy_data(void* to, const void* from, size_t bytes) const override {
      default_copy_data(to, from, bytes);
    }
    c10::Allocator* usual;
  };
  static inline Allocator allocator;
};

class Launch {
 public:
  Launch() { regions.clear(); }

  void reads(const void* data, size_t bytes, int trips = 1) { add(data, bytes, false, 0, trips); }
  void writes(const void* data, size_t bytes) { add(data, bytes, true, bytes); }

  // `trips` is how often the launches read all of it.
  void add(const void* data, size_t extent, bool is_written, size_t due, int trips = 1) {
    if (!data) return;
    regions.push_back({static_cast<const char*>(data), extent, is_written});
    due_.push_back(due);
    bytes_ += is_written ? due : extent * trips;
  }

  template <class Function>
  void run(const char* name, Function function) {
    const size_t earlier = launches;
    {
      const WatchingAllocations watching;
      function();
    }
    for (size_t i = 0; i < regions.size(); ++i) {
      if (i >= due_.size()) {
        bytes_ += regions[i].bytes_written;
        continue;
      }
      TORCH_CHECK(regions[i].bytes_written == due_[i], "simulated grid: ", regions[i].bytes_written,
                  " of ", due_[i], " bytes were written");
    }
    trace_launches(name, launches - earlier, bytes_);
  }

 private:
  std::vector<size_t> due_;
  size_t bytes_ = 0;
};

}  // namespace simulation
