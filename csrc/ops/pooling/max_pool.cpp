#include "ops/pooling/max_pool.h"

#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>
#include <ATen/record_function.h>

#include "compat/autograd_internals.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/parallel.h"
#include "ops/chain/passes/planner.h"
#include "ops/fused/call_recipe.h"
#include "recompute/saving.h"

namespace postops {
namespace {

using cpu::Axis;
using cpu::MaxPool;

constexpr int64_t kMostTaps = 256, kLongestSide = 1 << 30;

struct Windows {
  at::DimVector kernel, stride, padding;
  bool ceil_mode;

  // Nothing where PyTorch refuses the arguments, or a tap would not fit a byte.
  std::optional<MaxPool> over(at::IntArrayRef sizes, at::ScalarType dtype, bool is_planar) const {
    if (sizes.size() != 3 && sizes.size() != 4) return std::nullopt;
    Axis axes[2];
    for (const int d : {0, 1}) {
      const int64_t input = sizes[sizes.size() - 2 + d];
      if (std::min({kernel[d], stride[d], padding[d] + 1}) < 1 || padding[d] > kernel[d] / 2 ||
          std::max(kernel[d], stride[d]) > kMostTaps || input > kLongestSide ||
          input + 2 * padding[d] < kernel[d]) {
        return std::nullopt;
      }
      int64_t output =
          (input + 2 * padding[d] - kernel[d] + ceil_mode * (stride[d] - 1)) / stride[d] + 1;
      output -= (output - 1) * stride[d] >= input + padding[d];  // No window is padding alone.
      axes[d] = {input, output, kernel[d], stride[d], padding[d], 1};
    }
    if (kernel[0] * kernel[1] > kMostTaps) return std::nullopt;
    return MaxPool{dtype_of(dtype),         is_planar, sizes.size() == 4 ? sizes[0] : 1,
                   sizes[sizes.size() - 3], axes[0],   axes[1]};
  }
};

at::MemoryFormat format_of(const MaxPool& pool) {
  return pool.is_planar ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast;
}

int64_t grain_for(int64_t units, const at::Tensor& input) {
  return std::max<int64_t>(1, cpu::kBytesPerThread * units / input.nbytes());
}

// The result, and each window's choice if that is wanted.
std::pair<at::Tensor, at::Tensor> run_max_pool(const MaxPool& pool, const at::Tensor& given,
                                               bool gives_choices) {
  RECORD_USER_SCOPE("torch_postops::max_pool");
  const BelowAutograd below;
  const at::Tensor input = given.contiguous(format_of(pool));
  at::DimVector sizes(input.sizes());
  sizes.end()[-2] = pool.height.output, sizes.back() = pool.width.output;
  const auto fresh = [&](at::ScalarType dtype) {
    return at::empty(sizes, input.options().dtype(dtype), format_of(pool));
  };
  const at::Tensor result = fresh(input.scalar_type()),
                   choices = gives_choices ? fresh(at::kByte) : at::Tensor();
  const void* from = input.const_data_ptr();
  void* to = result.mutable_data_ptr();
  uint8_t* taps = gives_choices ? choices.mutable_data_ptr<uint8_t>() : nullptr;
  cpu::parallel_for(pool.units(), grain_for(pool.units(), input), [&](int64_t first, int64_t last) {
    cpu::best_kernel().max_pool(pool, from, to, taps, {first, last});
  });
  return {result, choices};
}

// Adds each output's gradient to the input that it chose, in PyTorch's order.
template <class S>
void scatter(const MaxPool& pool, const S* grad, const uint8_t* choices, S* result,
             cpu::Range planes) {
  const Axis height = pool.height, width = pool.width;
  // In channels-last, a whole image counts as one plane.
  const int64_t depth = pool.is_planar ? 1 : pool.channels,
                size = height.input * width.input * depth;
  int64_t of_tap[kMostTaps];
  for (int64_t tap = 0; tap < kMostTaps; ++tap)
    of_tap[tap] = (tap / width.kernel * width.input + tap % width.kernel) * depth;
  int64_t next = planes.begin * height.output * width.output * depth;
  for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
    S* const own = result + plane * size;
    for (int64_t y = 0, cleared = 0; y < height.output; ++y) {
      // Rows are cleared just before they are needed, and the last window clears all the rest.
      const int64_t top = y * height.stride - height.padding;
      const int64_t end = y + 1 == height.output
                              ? size
                              : std::min(size, (top + height.kernel) * width.input * depth);
      std::fill(own + std::exchange(cleared, end), own + end, S(0));
      for (int64_t x = 0; x < width.output; ++x) {
        const int64_t corner = (top * width.input + x * width.stride - width.padding) * depth;
        for (int64_t c = 0; c < depth; ++c, ++next) {
          // A saved-tensor hook may have changed the choices.
          const int64_t place = corner + of_tap[choices[next]] + c;
          if (uint64_t(place) < uint64_t(size)) own[place] += grad[next];
        }
      }
    }
  }
}

// As `max_pool2d_with_indices` gives them.
at::Tensor indices_of(const MaxPool& pool, const at::Tensor& choices) {
  const at::Tensor taps = choices.to(at::kLong);
  const auto starts = [&](const Axis& axis) {
    return at::arange(axis.output, taps.options()) * axis.stride - axis.padding;
  };
  const at::Tensor rows = starts(pool.height).unsqueeze(1) + taps.floor_divide(pool.width.kernel);
  return rows * pool.width.input + starts(pool.width) + taps.remainder(pool.width.kernel);
}

struct MaxPooling : torch::autograd::Function<MaxPooling> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& input, const Windows* windows,
                            const MaxPool* pool) {
    ctx->set_materialize_grads(false);
    const auto [result, choices] = run_max_pool(*pool, input, /*gives_choices=*/true);
    ctx->save_for_backward({choices});
    auto& notes = ctx->saved_data;
    notes["kernel"] = at::IntArrayRef(windows->kernel),
    notes["stride"] = at::IntArrayRef(windows->stride);
    notes["padding"] = at::IntArrayRef(windows->padding), notes["ceil_mode"] = windows->ceil_mode;
    notes["sizes"] = input.sizes(), notes["is_planar"] = pool->is_planar;
    return result;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    const at::Tensor& grad = output_grads[0];
    if (!grad.defined()) return variable_list(3);
    const NoAutocast no_autocast;
    auto& notes = ctx->saved_data;
    const Windows windows{notes["kernel"].toDimVector(), notes["stride"].toDimVector(),
                          notes["padding"].toDimVector(), notes["ceil_mode"].toBool()};
    const at::DimVector sizes = notes["sizes"].toDimVector();
    const MaxPool pool = *windows.over(sizes, grad.scalar_type(), notes["is_planar"].toBool());
    const at::Tensor choices = ctx->get_saved_variables()[0];
    const at::Tensor result =
        at::empty(sizes, grad.options().layout(at::kStrided), format_of(pool));
    if (at::GradMode::is_enabled() || !recipes_can_read(grad) || !recipes_can_read(choices)) {
      // PyTorch reads only the shape and the layout of the input.
      return {at::max_pool2d_with_indices_backward(grad, result, windows.kernel, windows.stride,
                                                   windows.padding, {1, 1}, windows.ceil_mode,
                                                   indices_of(pool, choices)),
              {},
              {}};
    }
    RECORD_USER_SCOPE("torch_postops::max_pool_backward");
    TORCH_CHECK_VALUE(choices.sizes() == grad.sizes(),
                      "max_pool2d: an unpack hook must restore the shape that was packed");
    const at::Tensor dense = grad.contiguous(format_of(pool)),
                     taps = choices.contiguous(format_of(pool));
    const int64_t planes = pool.images * (pool.is_planar ? pool.channels : 1);
    AT_DISPATCH_FLOATING_TYPES_AND2(
        at::kHalf, at::kBFloat16, grad.scalar_type(), "max_pool2d", [&] {
          const scalar_t* from = dense.const_data_ptr<scalar_t>();
          const uint8_t* chosen = taps.const_data_ptr<uint8_t>();
          scalar_t* to = result.mutable_data_ptr<scalar_t>();
          cpu::parallel_for(planes, grain_for(planes, result), [&](int64_t first, int64_t last) {
            scatter(pool, from, chosen, to, {first, last});
          });
        });
    return {result, {}, {}};
  }
};

// On a GPU, PyTorch's own node saves the indices without their upper bytes, and not the input.
std::optional<Ingredient> pack_on_gpu(const at::Tensor& saved, int64_t plane) {
  if (saved.is_floating_point()) return Ingredient::without_values(saved);
  if (plane > INT32_MAX || !saved.is_non_overlapping_and_dense()) return std::nullopt;
  const BelowAutograd below;
  const auto widen = [](at::TensorList narrow) { return narrow[0].to(at::kLong); };
  Ingredients narrow{Ingredient::held(saved.to(plane <= INT16_MAX ? at::kShort : at::kInt))};
  return Ingredient::recomputed(std::make_shared<Recipe>(saved, widen, std::move(narrow)), saved,
                                /*is_reader=*/true);
}

}  // namespace

at::Tensor lean_max_pool2d(const at::Tensor& input, at::IntArrayRef kernel, at::IntArrayRef stride,
                           at::IntArrayRef padding, bool ceil_mode) {
  const auto by_pytorch = [&] {
    return at::max_pool2d(input, kernel, stride, padding, 1, ceil_mode);
  };
  const bool has_pairs = kernel.size() == 2 && stride.size() == 2 && padding.size() == 2;
  const bool is_recorded = needs_grad(input, {});
  if (!has_pairs || !recipes_can_read(input) || !heads_can_read(input) ||
      (is_recorded && !is_worth_a_recipe(input)))
    return by_pytorch();
  if (on_gpu(input.device())) {
    const auto pack = [&](const at::Tensor& saved) {
      return pack_on_gpu(saved, input.size(-2) * input.size(-1));
    };
    const SavingRecipes::Packer packer = pack;
    const SavingRecipes saving(&packer);
    return by_pytorch();
  }
  const Windows windows{at::DimVector(kernel), at::DimVector(stride), at::DimVector(padding),
                        ceil_mode};
  const bool is_planar = input.suggest_memory_format() != at::MemoryFormat::ChannelsLast;
  const std::optional<MaxPool> pool = windows.over(input.sizes(), input.scalar_type(), is_planar);
  if (!pool) return by_pytorch();
  return is_recorded ? MaxPooling::apply(input, &windows, &*pool)
                     : run_max_pool(*pool, input, /*gives_choices=*/false).first;
}

}  // namespace postops
