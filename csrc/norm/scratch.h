// Working memory from PyTorch's allocator, so that its profiler counts it.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <algorithm>

namespace postops {

template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t size, const T& value = {})
      : memory_(c10::GetCPUAllocator()->allocate(size * sizeof(T))) {
    std::fill_n(data(), size, value);
  }

  T* data() const { return static_cast<T*>(memory_.get()); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  c10::DataPtr memory_;
};

}  // namespace postops
