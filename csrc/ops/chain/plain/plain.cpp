#include "ops/chain/plain/plain.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/where.h>

#include "compat/internals.h"
#include "ops/chain/passes/rounding.h"
#include "ops/chain/plain/tensor_lanes.h"

namespace postops {
namespace {

at::Scalar scalar_of(const Number& number, const at::Tensor& value) {
  if (!value.is_floating_point()) return *number.whole;
  // ATen refuses a number that overflows float32, where the engines round it to infinity.
  const float rounded = number.real;
  return value.scalar_type() == at::kFloat && std::isinf(rounded) ? double(rounded) : number.real;
}

// torch.clamp's gradient on a bound depends on the PyTorch release. Ours is 0.
at::Tensor clamped(const at::Tensor& v, const std::optional<at::Scalar>& low,
                   const std::optional<at::Scalar>& high, Derivatives derivatives) {
  if (!v.is_floating_point() || derivatives == Derivatives::never) return v.clamp(low, high);
  // Outside, only constants are selected: an exported graph would lose a `detach`.
  const double lowest = low ? low->toDouble() : -INFINITY;
  const double highest = high ? high->toDouble() : INFINITY;
  const auto constant = [&](double value) { return v.new_full({}, value); };
  if (std::isunordered(lowest, highest)) return at::where(v.lt(NAN), v, constant(NAN));
  at::Tensor outside = constant(NAN);
  if (high) outside = at::where(v.ge(*high), constant(highest), outside);
  if (low) outside = at::where(v.le(*low), constant(std::min(lowest, highest)), outside);
  const at::Tensor inside = low && high ? v.gt(*low).logical_and(v.lt(*high))
                            : low       ? v.gt(*low)
                                        : v.lt(*high);
  return at::where(inside, v, outside);
}

// `gate if gate > 0 else gate * slope`. The inner selection keeps 0 * inf out of the gradients.
at::Tensor sloped(const at::Tensor& gate, const at::Tensor& slope, Derivatives derivatives) {
  const at::Tensor positive = gate.gt(0);
  const at::Tensor scaled = derivatives == Derivatives::never ? gate : at::where(positive, 0, gate);
  return at::where(positive, gate, scaled * slope);
}

// `value`, which has no gradient, plus a zero whose gradient for `v` is 1. An exported graph would
// lose a `detach`, so that zero is a tiny remainder of `v` that a large number has absorbed.
at::Tensor straight_through(const at::Tensor& v, const at::Tensor& value, Derivatives derivatives) {
  if (derivatives == Derivatives::never) return value;
  const at::Tensor scaled = at::where(v.abs().lt(0x1p100), v, v.new_zeros({})) * 0x1p20;
  return value + (scaled - scaled.round() + 0x1p60 - 0x1p60) * 0x1p-20;
}

// As in kernels/common/conversions.h.
at::Tensor bounded_levels(const at::Tensor& v, const at::Scalar& low, const at::Scalar& high) {
  const at::Tensor not_low = at::where(v.ge(low), v, v.new_full({}, low));
  return at::where(not_low.le(high), not_low, v.new_full({}, high));
}

at::Tensor dequantized(const Step& step, const at::Tensor& input, const at::Tensor& zero_point) {
  // float32 would round an int32 before the subtraction.
  const at::ScalarType exact = input.scalar_type() == at::kInt ? at::kLong : at::kFloat;
  if (zero_point.defined()) return (input.to(exact) - zero_point.to(exact)).to(at::kFloat);
  const int64_t whole = *step.first.whole;
  return (whole == 0 ? input : input.to(exact) - whole).to(at::kFloat);
}

template <class F>
at::Tensor derivative(const at::Tensor& v, const at::Scalar& a, const at::Scalar& b) {
  At<TensorLanes> x;
  x.v = v, x.a = a.toDouble(), x.b = b.toDouble();
  return F::value(x).tensor.to(v.scalar_type());
}

at::Tensor formula(Code code, const at::Tensor& v, const at::Tensor& tensor, const at::Scalar& a,
                   const at::Scalar& b, Derivatives derivatives) {
  const auto operand = [&] { return tensor.defined() ? tensor : v.new_full({}, a); };
  switch (code) {
    case Code::relu:
      return v.relu();
    case Code::leaky_relu:
      return at::leaky_relu(v, a);
    case Code::elu:
      return at::elu(v, a);
    case Code::relu6:
    case Code::hardtanh:
    case Code::clamp:
      return clamped(v, a, b, derivatives);
    case Code::clamp_min:
      return clamped(v, a, std::nullopt, derivatives);
    case Code::clamp_max:
      return clamped(v, std::nullopt, a, derivatives);
    case Code::hardswish:
      return v * (clamped(v, -3, 3, derivatives) + 3).div(6);
    case Code::hardsigmoid:
      return (clamped(v, -3, 3, derivatives) + 3).div(6);
    case Code::gelu:
      return at::gelu(v);
    case Code::gelu_tanh:
      return at::gelu(v, "tanh");
    case Code::silu:
      return at::silu(v);
    case Code::swish:
      return v * v.mul(a).sigmoid();
    case Code::mish:
      return at::mish(v);
    case Code::softplus:
      return at::softplus(v, a, b);
    case Code::sigmoid:
      return v.sigmoid();
    case Code::tanh:
      return v.tanh();
    case Code::abs:
      return v.abs();
    case Code::square:
      return v * v;
    case Code::sqrt:
      return v.sqrt();
    case Code::exp:
      return v.exp();
    case Code::log:
      return v.log();
    case Code::add:
      // ONNX export cannot take an integer number with an alpha.
      return tensor.defined() || !v.is_floating_point() ? v.add(operand(), b) : v.add(a, b);
    case Code::sub:
      return tensor.defined() ? v.sub(tensor) : v.sub(a);
    case Code::sub_reverse:
      return operand() - v;
    case Code::mul:
      return tensor.defined() ? v.mul(tensor) : v.mul(a);
    case Code::div:
      return v / operand();
    case Code::div_reverse:
      return operand() / v;
    case Code::minimum:
      return v.minimum(operand());
    case Code::maximum:
      return v.maximum(operand());
    case Code::prelu:
      return sloped(v, operand(), derivatives);
    case Code::prelu_reverse:
      return sloped(operand(), v, derivatives);
    case Code::masked_fill:
      return at::where(tensor, v.new_full({}, b), v);
    case Code::dropout:
      return v * tensor.to(v.scalar_type()).mul(b);
    case Code::parabola:
      return derivative<Parabola>(v, a, b);
    case Code::silu_slope:
      return derivative<Slope<Silu>>(v, a, b);
    case Code::silu_bend:
      return derivative<Bend<Silu>>(v, a, b);
    case Code::gelu_slope:
      return derivative<Slope<Gelu>>(v, a, b);
    case Code::gelu_bend:
      return derivative<Bend<Gelu>>(v, a, b);
    case Code::gelu_tanh_slope:
      return derivative<Slope<GeluTanh>>(v, a, b);
    case Code::gelu_tanh_bend:
      return derivative<Bend<GeluTanh>>(v, a, b);
    case Code::elu_slope:
      return derivative<Slope<Elu>>(v, a, b);
    case Code::hardswish_slope:
      return derivative<Slope<Hardswish>>(v, a, b);
    case Code::softplus_slope:
      return derivative<Slope<Softplus>>(v, a, b);
    case Code::round:
      return v.round();
    case Code::to_levels:
      return straight_through(v, (v * operand()).round(), derivatives);
    case Code::shift_levels:
      return v.add(operand(), b);
    case Code::bound_levels:
      return bounded_levels(v, a, b);
    case Code::from_levels:
      return straight_through(v, (derivatives == Derivatives::never ? v : v.round()) * operand(),
                              derivatives);
    case Code::dequantize:
      return v - operand();
    case Code::to_int8:
    case Code::to_uint8:
    case Code::to_int16: {
      const auto [low, high] = integer_range(scalar_type_of(traits_of(code).result));
      const at::Tensor level = at::where(v.isnan(), v.new_zeros({}), v) + operand();
      return bounded_levels(level, double(low), double(high));
    }
    case Code::to_float32:
    case Code::to_float64:
    case Code::to_float16:
    case Code::to_bfloat16:
      return v;
  }
  TORCH_INTERNAL_ASSERT(false);
}

// No dtype is wider than int64. But a wrapped result is off by a multiple of 2^64, which even a
// float32 estimate shows.
at::Tensor saturating(Code code, const at::Tensor& v, const at::Tensor& operand,
                      const at::Scalar& a, const at::Scalar& b) {
  const auto in = [&](at::ScalarType dtype) {
    return formula(code, v.to(dtype), operand.defined() ? operand.to(dtype) : operand, a, b,
                   Derivatives::never);
  };
  const auto [low, high] = integer_range(v.scalar_type());
  const at::Tensor wrapped = in(at::kLong);
  if (v.scalar_type() != at::kLong) return wrapped.clamp(low, high).to(v.scalar_type());
  const at::Tensor error = in(at::kFloat) - wrapped.to(at::kFloat);
  return wrapped.masked_fill(error.gt(0x1p62), high).masked_fill(error.lt(-0x1p62), low);
}

// Pointwise operators choose strides from all their arguments, and ours from the input alone.
at::Tensor laid_out_like(const at::Tensor& input, const at::Tensor& result,
                         Derivatives derivatives) {
  if (is_wrapped(result)) return result;
  const at::Tensor model = input.is_non_overlapping_and_dense() ? input : at::empty_like(input);
  const c10::SymIntArrayRef strides = result.sym_strides();
  if (std::equal(strides.begin(), strides.end(), model.sym_strides().begin(), known_equal)) {
    return result;
  }
  const at::Tensor target = result.new_empty_strided_symint(model.sym_sizes(), model.sym_strides());
  // A decomposed export cannot differentiate `copy_`. Adding to -0.0 changes no value.
  const bool may_be_exported =
      derivatives == Derivatives::possible && result.is_floating_point() && is_stand_in(result);
  return may_be_exported ? target.fill_(-0.0).add_(result) : target.copy_(result);
}

at::Tensor cast(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

}  // namespace

at::Tensor plain_rounding(const Step& step, const at::Tensor& value) {
  if (step.rounding == Rounding::none) return value;
  return value.to(scalar_type_of(step.rounding)).to(value.scalar_type());
}

at::Tensor plain_step(const Step& step, const at::Tensor& entering, const at::Tensor& operand,
                      Derivatives derivatives) {
  const NoAutocast no_autocast;
  const at::Tensor value = plain_rounding(step, entering);
  if (step.code == Code::dequantize && !value.is_floating_point()) {
    return dequantized(step, value, operand);
  }
  const at::ScalarType dtype = step.traits().takes_mask ? at::kBool : value.scalar_type();
  const at::Tensor other = operand.defined() ? cast(operand, dtype) : operand;
  const bool saturates = step.saturate && step.traits().saturates && !value.is_floating_point();
  const at::Scalar a = scalar_of(step.first, value), b = scalar_of(step.second, value);
  return saturates ? saturating(step.code, value, other, a, b)
                   : formula(step.code, value, other, a, b, derivatives);
}

at::Tensor plain_chain(const Chain& chain, const at::Tensor& input, at::TensorList operands,
                       Derivatives derivatives) {
  const Dtypes dtypes(chain, input.scalar_type());
  if (quantizes(chain)) derivatives = Derivatives::never;
  at::Tensor value = input;
  for (size_t k = 0; k < chain.size(); ++k) {
    const Step& step = chain[k];
    at::Tensor operand;
    if (step.operand != kNone) {
      operand = operands[step.operand];
      TORCH_CHECK_TYPE(!is_mask_bits(step, operand), "fused_postops: step ", k,
                       " (dropout): the mask must be a boolean tensor, got torch.uint8");
      if (is_rate(step, operand)) {
        operand = at::empty_like(input, at::kBool).bernoulli_(1 - operand.item<double>());
      }
      operand = aligned(operand, place(operand, input.dim(), step.dim), input.dim());
    }
    const bool is_dequantizing = k < dequantizing_steps(chain);
    value = is_dequantizing ? plain_step(step, value, operand, Derivatives::never)
                            : plain_step(step, cast(value, dtypes.computed), operand, derivatives);
  }
  const at::Tensor result = rounded_once(value, dtypes.result);
  return laid_out_like(input, result.is_same(input) ? input.clone() : result, derivatives);
}

}  // namespace postops
