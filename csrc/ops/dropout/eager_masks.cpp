#include "ops/dropout/eager_masks.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/zeros.h>

#include "compat/internals.h"
#include "kernels/common/engine.h"
#include "kernels/cpu/engine.h"
#include "kernels/cpu/instruction_sets.h"

namespace postops {
namespace {

at::Tensor room_for_bits(int64_t count) {
  const int64_t bytes = (count + 7) / 8 + 8;
  const at::Tensor bits = empty_on_cpu({bytes}, {1}, at::kByte);
  std::fill_n(bits.mutable_data_ptr<uint8_t>() + bytes - 8, 8, 0);
  return bits;
}

at::Tensor by_our_twister(const at::Generator& generator, int64_t count, double p) {
  const at::Tensor bits = room_for_bits(count);
  with_twister(generator, [&](uint32_t* words, int64_t& next) {
    cpu::Twister twister{words, next};
    const int64_t threshold = std::ceil((1 - p) * 0x1p53);
    cpu::best_kernel().draw_like_pytorch(twister, threshold, bits.mutable_data_ptr<uint8_t>(),
                                         count);
    next = twister.next;
  });
  return bits;
}

// The mask is dense.
void unpack_into(const at::Tensor& mask, const at::Tensor& bits) {
  const int64_t count = mask.numel();
  const uint8_t* bytes = bits.const_data_ptr<uint8_t>();
  bool* kept = mask.mutable_data_ptr<bool>();
  cpu::unpack_bits(bytes, count / 8, kept);
  for (int64_t i = count / 8 * 8; i < count; ++i) kept[i] = bytes[i / 8] >> i % 8 & 1;
}

// Some builds of PyTorch draw through MKL, so this compares the two once, on private generators.
bool our_twister_is_pytorchs() {
  static const bool is_same = [] {
    const Unwatched unwatched;
    at::Generator generators[] = {at::make_generator<at::CPUGeneratorImpl>(7),
                                  at::make_generator<at::CPUGeneratorImpl>(7)};
    for (const int64_t count : {1, 4099, 100'003}) {
      const at::Tensor ours = at::zeros({count}, at::kBool), theirs = at::zeros({count}, at::kBool);
      unpack_into(ours, by_our_twister(generators[0], count, 0.3));
      if (!theirs.bernoulli_(1 - 0.3, generators[1]).equal(ours)) return false;
    }
    return generators[0].get_state().equal(generators[1].get_state());
  }();
  return is_same;
}

// A dispatch mode must see the draw.
bool may_use_our_twister() { return !operators_are_watched() && our_twister_is_pytorchs(); }

}  // namespace

at::Tensor eagers_keep_mask(const at::Tensor& like, double p) {
  if (on_gpu(like.device())) {
    const BelowAutograd below;
    return std::get<1>(at::native_dropout(like, p, /*train=*/true));
  }
  const at::Tensor mask = at::empty_like(like, at::kBool);
  if (!mask.is_cpu() || !is_plain(mask) || mask.numel() == 0 || !may_use_our_twister())
    return mask.bernoulli_(1 - p);
  unpack_into(mask, by_our_twister(default_cpu_generator(), mask.numel(), p));
  return mask;
}

at::Tensor eagers_keep_bits(int64_t count, double p) {
  if (may_use_our_twister()) return by_our_twister(default_cpu_generator(), count, p);
  const at::Tensor bits = room_for_bits(count);
  const at::Tensor kept = at::zeros({bits.numel() * 8}, at::kByte);
  kept.narrow(0, 0, count).bernoulli_(1 - p);
  return bits.copy_(
      kept.view({-1, 8}).bitwise_left_shift_(at::arange(8, at::kByte)).sum(1, false, at::kByte));
}

}  // namespace postops
