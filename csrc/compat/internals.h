// This folder and python/compat.cpp hold our uses of PyTorch's private C++ API: check them against
// each new release. What needs the heavy autograd headers is in autograd_internals.h.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace postops {

// Kinds of tensor.

// Whether `torch.func` or `vmap` has wrapped the tensor.
bool is_wrapped(const at::Tensor& tensor);

// Whether the tensor is of no subclass, and is just the values in its memory: not wrapped, dual,
// lazily negated or the like.
bool is_plain(const at::Tensor& tensor);

// Whether its storage should hold the tensor's elements. A wrapper's or a fake one's does not.
bool has_own_memory(const at::Tensor& tensor);

// Whether this is the compiler's stand-in for a plain tensor. The question goes to Python.
bool is_stand_in(const at::Tensor& tensor);

// Sizes and memory.

// The size in the call that is being compiled, or nothing where it depends on data. It adds no
// guard, so it may decide speed but never values.
std::optional<int64_t> size_hint(const c10::SymInt& size);

inline bool has_symbolic_sizes(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

inline int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

// The same memory and version counter. Unlike `detach`, this calls no operator.
inline at::Tensor without_graph(const at::Tensor& tensor) {
  return at::Tensor(tensor.tensor_data());
}

inline const at::TensorBase& base_of(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base() : tensor;
}

inline const void* address_of(const c10::weak_intrusive_ptr<c10::StorageImpl>& storage) {
  return storage._unsafe_get_target();
}

inline bool is_storage_of(const c10::weak_intrusive_ptr<c10::StorageImpl>& storage,
                          const at::Tensor& tensor) {
  return address_of(storage) == tensor.storage().unsafeGetStorageImpl();
}

inline void bump_version(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

// The same memory, which autograd takes for a tensor of its own.
at::Tensor untracked_view(const at::Tensor& contiguous, at::IntArrayRef sizes);

// A copy that shares the tensor's memory until one of the two is written, which moves that one to
// new memory. Undefined where PyTorch does not own the memory.
at::Tensor copy_on_write(const at::Tensor& tensor);

// Whether no other tensor or array would see a write to this tensor, apart from its own base.
bool has_memory_to_itself(const at::Tensor& tensor);

size_t storage_bytes_needed(const at::Tensor& tensor);

// A trip through the dispatcher would be a tenth of a small call.
at::Tensor empty_on_cpu(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype);

// Whether PyTorch multiplies this 16-bit dtype with oneDNN, and not with plain loops.
bool onednn_takes(at::ScalarType dtype);

// Attention.

// Whether PyTorch would run this attention as separate operators. It refuses bad arguments.
bool attention_is_unfused(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& mask, double dropout_p, bool is_causal,
                          std::optional<double> scale, bool enable_gqa);

// Their softmax over the last dimension, which gives zeros for a row of -inf.
at::Tensor safe_softmax(const at::Tensor& scores);

// Random numbers.

const at::Generator& default_cpu_generator();

// It locks a CPU generator, and lets the function advance the state of its Mersenne Twister: 624
// words, and the first of those that has not been drawn.
void with_twister(const at::Generator& generator,
                  c10::function_ref<void(uint32_t* words, int64_t& next)> function);

// The state of the running thread.

bool autograd_is_bypassed();
C10_EXPORT bool in_func_transform();
C10_EXPORT bool in_torch_function_mode();
bool in_dispatch_mode();
bool in_selective_checkpoint();
C10_EXPORT bool in_anomaly_mode();
C10_EXPORT bool graph_is_retained();      // by the backward that is running, or else true
C10_EXPORT bool operators_are_watched();  // by a dispatch mode or a tracer

// Whether the dispatcher would do more with a call on these tensors than autograd and the kernel:
// for a dispatch mode, a tracer or the profiler, say.
C10_EXPORT bool dispatcher_is_needed(const at::Tensor& input, at::TensorList others);

// Nothing where autocast is off.
std::optional<at::ScalarType> autocast_dtype(at::Device device);

// Whether autocast is on, and has a rule for this operator, such as "aten::rms_norm".
bool autocast_has_rule(const char* name, at::Device device);

// The copy that autocast would use. It makes one of a weight only once in a block.
at::Tensor cast_by_autocast(const at::Tensor& tensor, at::ScalarType dtype);

// An argument of a product, cast if autocast would cast it.
inline at::Tensor as_autocast_gives(const at::Tensor& tensor) {
  const auto dtype = autocast_dtype(tensor.device());
  const bool is_cast = dtype && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
  return is_cast ? cast_by_autocast(tensor, *dtype) : tensor;
}

// Whether the user lets the CPU's products round float32 to fewer bits.
bool float32_is_lowered(bool for_convolutions);

size_t saved_tensor_hook_count();
inline bool has_saved_tensor_hooks() { return saved_tensor_hook_count() > 0; }
bool saved_tensor_hooks_are_free();  // They are allowed, and none are set.
// Whether the innermost hooks are others than PyTorch's checkpoints and `save_on_cpu`.
bool saved_tensors_may_change();
void pop_saved_tensor_hooks();
bool set_saved_tensor_hooks_aside(bool are_aside);  // It returns the earlier setting.

using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

// While it lives, no dispatch mode, tracer or autocast sees this thread's operators.
struct Unwatched {
  c10::impl::ForceDispatchKeyGuard guard{
      c10::default_included_set & c10::impl::tls_local_dispatch_key_set().included_,
      c10::impl::tls_local_dispatch_key_set().excluded_ | c10::autocast_dispatch_keyset};
};

struct NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};

}  // namespace postops
