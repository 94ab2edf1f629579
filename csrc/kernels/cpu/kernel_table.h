// All the CPU kernels. Each kernels_*.cpp compiles them for one instruction set.
#pragma once

#include "kernels/cpu/attention/backward.h"
#include "kernels/cpu/attention/forward.h"
#include "kernels/cpu/chain/philox.h"
#include "kernels/cpu/chain/runner.h"
#include "kernels/cpu/chain/twister.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/loss/softmax_kernels.h"
#include "kernels/cpu/norm/norm_kernels.h"
#include "kernels/cpu/pooling/max_pool_kernel.h"
#include "kernels/cpu/product/depthwise_kernel.h"
#include "kernels/cpu/product/rounded.h"
#include "kernels/cpu/product/winograd/convolve.h"
#include "kernels/cpu/product/winograd/weight_grad.h"

namespace postops::cpu {
namespace {

template <class T, bool kForward>
void run_blocks(const Pass& pass, int64_t begin, int64_t end, double* const* sums) {
  Runner<T, kForward> runner(pass, end - begin, sums);
  runner.run(begin, end);
  runner.finish();
}

template <class T>
void forward_as(const Pass& pass, int64_t begin, int64_t end) {
  run_blocks<T, true>(pass, begin, end, nullptr);
}

void forward(const Pass& pass, int64_t begin, int64_t end) {
  switch (pass.dtype) {
    case DType::f32:
    case DType::f16:
    case DType::bf16:
      return forward_as<float>(pass, begin, end);
    case DType::f64:
      return forward_as<double>(pass, begin, end);
    case DType::i8:
      return forward_as<int8_t>(pass, begin, end);
    case DType::i16:
      return forward_as<int16_t>(pass, begin, end);
    case DType::i32:
      return forward_as<int32_t>(pass, begin, end);
    case DType::i64:
      return forward_as<int64_t>(pass, begin, end);
    case DType::u8:
      return forward_as<uint8_t>(pass, begin, end);
  }
}

void backward(const Pass& pass, int64_t begin, int64_t end, double* const* sums) {
  const bool is_double = pass.dtype == DType::f64;
  (is_double ? run_blocks<double, false> : run_blocks<float, false>)(pass, begin, end, sums);
}

// Until the wide registers' upper halves are cleared, SSE code on the same thread can run several
// times slower, and MKL uses SSE on AMD processors. The compiler does not clear them after a
// function that takes vectors as arguments, as the actions do.
template <auto kKernel, class... Arguments>
auto then_clear(Arguments... arguments) {
  [[maybe_unused]] const struct Clearing {
    ~Clearing() {
#ifdef __AVX__
      _mm256_zeroupper();
#endif
    }
  } clearing;
  return kKernel(arguments...);
}

constexpr Kernel kernel_named(const char* instruction_set) {
  return {instruction_set,
          then_clear<forward>,
          then_clear<backward>,
          {then_clear<norm_measure>, then_clear<norm_forward>, then_clear<norm_backward>,
           then_clear<norm_finish_backward>},
          {then_clear<multiply>, then_clear<convolve>, then_clear<add_weight_grad>},
          {then_clear<winograd::sum_filters>, then_clear<winograd::convolve>,
           then_clear<winograd::write_weight_grad>},
          {then_clear<softmax_measure>, then_clear<softmax_differentiate>},
          {then_clear<attention::forward>, then_clear<attention::backward>},
          then_clear<max_pool>,
          then_clear<draw>,
          then_clear<draw_like_pytorch>};
}

}  // namespace
}  // namespace postops::cpu
