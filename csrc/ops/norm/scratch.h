// Working memory from PyTorch's allocator, so that its profiler counts it.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <algorithm>

namespace postops {

template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t size, const T& value = {}) : memory_(allocate(size * sizeof(T))) {
    std::fill_n(data(), size, value);
  }

  T* data() const { return static_cast<T*>(memory_.get()); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  // Aligning a small block takes several times as long as allocating it.
  static c10::DataPtr allocate(size_t bytes) {
    if (bytes > 1024) return c10::GetCPUAllocator()->allocate(bytes);
    void* data = operator new(bytes);
    return {data, data, [](void* block) { operator delete(block); }, c10::kCPU};
  }

  c10::DataPtr memory_;
};

}  // namespace postops
