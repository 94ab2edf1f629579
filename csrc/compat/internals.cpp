#include "compat/internals.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_lazy_clone.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/record_function.h>
#include <c10/core/impl/COW.h>

#include "compat/python_side.h"

namespace postops {
namespace {

using Key = c10::DispatchKey;

constexpr c10::DispatchKeySet kWrappers =
    at::kFunctorchWrappedTensors | c10::DispatchKeySet(Key::Batched);

bool is_transformed(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kKeys =
      kWrappers | c10::DispatchKeySet({Key::Negative, Key::ZeroTensor});
  return tensor.key_set().has_any(kKeys) || tensor._fw_grad(0).defined();
}

bool has_unusual_keys(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kUsual({Key::CPU, Key::CUDA, Key::ADInplaceOrView, Key::AutogradCPU,
                                        Key::AutogradCUDA, Key::AutocastCPU, Key::AutocastCUDA});
  return (tensor.key_set() | kUsual) != kUsual;
}

namespace cow = c10::impl::cow;

// NumPy's, a file's or another process's memory is not.
bool is_pytorchs_memory(const at::Storage& storage) {
  return storage.resizable() && (cow::has_simple_data_ptr(*storage.unsafeGetStorageImpl()) ||
                                 cow::is_cow_data_ptr(storage.data_ptr()));
}

}  // namespace

const PythonSide* python_side = nullptr;

bool is_wrapped(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kKeys(
      {Key::FuncTorchBatched, Key::FuncTorchGradWrapper, Key::Batched});
  return tensor.key_set().has_any(kKeys);
}

bool is_plain(const at::Tensor& tensor) {
  return !tensor.key_set().has(Key::Python) && !is_transformed(tensor);
}

bool has_own_memory(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kKeys =
      kWrappers | c10::DispatchKeySet({Key::Python, Key::ZeroTensor});
  return (tensor.is_cpu() || tensor.is_cuda()) && !tensor.key_set().has_any(kKeys);
}

bool is_stand_in(const at::Tensor& tensor) {
  return tensor.key_set().has(Key::Python) && !is_transformed(tensor) && python_side &&
         python_side->is_stand_in(tensor);
}

std::optional<int64_t> size_hint(const c10::SymInt& size) {
  if (const auto known = size.maybe_as_int()) return known;
  return python_side ? python_side->size_hint(size) : std::nullopt;
}

at::Tensor untracked_view(const at::Tensor& contiguous, at::IntArrayRef sizes) {
  return at::_unsafe_view(contiguous, sizes);
}

at::Tensor copy_on_write(const at::Tensor& tensor) {
  const BelowAutograd below;
  return is_pytorchs_memory(tensor.storage()) ? at::_lazy_clone(tensor) : at::Tensor();
}

bool has_memory_to_itself(const at::Tensor& tensor) {
  const at::Storage& storage = tensor.storage();
  return is_pytorchs_memory(storage) && storage.use_count() == size_t(1 + tensor.is_view());
}

size_t storage_bytes_needed(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

at::Tensor empty_on_cpu(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_cpu(shape, strides, dtype);
}

bool onednn_takes(at::ScalarType dtype) {
  const auto ask = [](const char* name) {
    const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
    const Unwatched unwatched;
    return op && op->typed<bool()>().call();
  };
  static const bool takes_bfloat16 = ask("mkldnn::_is_mkldnn_bf16_supported"),
                    takes_float16 = ask("mkldnn::_is_mkldnn_fp16_supported");
  return dtype == at::kHalf ? takes_float16 : takes_bfloat16;
}

bool attention_is_unfused(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& mask, double dropout_p, bool is_causal,
                          std::optional<double> scale, bool enable_gqa) {
  return at::_fused_sdp_choice(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa) ==
         int64_t(at::SDPBackend::math);
}

at::Tensor safe_softmax(const at::Tensor& scores) { return at::_safe_softmax(scores, -1); }

const at::Generator& default_cpu_generator() { return at::detail::getDefaultCPUGenerator(); }

void with_twister(const at::Generator& generator,
                  c10::function_ref<void(uint32_t*, int64_t&)> function) {
  auto* own = generator.get<at::CPUGeneratorImpl>();
  const std::lock_guard lock(own->mutex_);
  at::mt19937 engine = own->engine();
  at::mt19937_data_pod state = engine.data();
  // It counts one more word as left than it has.
  int64_t next = at::MERSENNE_STATE_N + 1 - state.left_;
  function(state.state_.data(), next);
  state.next_ = next, state.left_ = at::MERSENNE_STATE_N + 1 - next;
  engine.set_data(state);
  own->set_engine(engine);
}

bool dispatcher_is_needed(const at::Tensor& input, at::TensorList others) {
  return operators_are_watched() || has_unusual_keys(input) ||
         std::any_of(others.begin(), others.end(), has_unusual_keys) || at::hasCallbacks();
}

}  // namespace postops
