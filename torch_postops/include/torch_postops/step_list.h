// The one table of steps. The kernels, the Python package and postops.h are all made from it.
// Include postops.h and not this file, whose columns may change.
#pragma once

// Exported programs hold the codes: add new ones, and never renumber or reuse one. `function` is
// the one in torch_postops.steps that makes the step. The last columns give the step's function in
// postops.h, and csrc/kernels/common/step_table.h explains those in between.
// clang-format off
#define POSTOPS_STEPS(STEP) \
  /* code, name, function, formula, Cost, Curvature, Inductor, Backend, C++ arguments */ \
  STEP(1,  relu,            relu,          Relu,             low,  zero,    booleans, chained, fixed, 0, 0) \
  STEP(2,  relu6,           relu6,         Clamp,            low,  zero,    booleans, chained, fixed, 0, 6) \
  STEP(3,  leaky_relu,      leaky_relu,    LeakyRelu,        low,  zero,    booleans, alone,   one, negative_slope, 0.01) \
  STEP(4,  elu,             elu,           Elu,              high, nonzero, fast,     alone32, one, alpha, 1.0) \
  STEP(5,  hardtanh,        hardtanh,      Clamp,            low,  zero,    booleans, chained, two, min_val, -1, max_val, 1) \
  STEP(6,  hardswish,       hardswish,     Hardswish,        high, nonzero, fast,     chained, fixed, 0, 0) \
  STEP(7,  hardsigmoid,     hardsigmoid,   Hardsigmoid,      low,  zero,    booleans, chained, fixed, 0, 0) \
  STEP(8,  gelu,            gelu,          Gelu,             high, nonzero, fast,     alone,   fixed, 0, 0) \
  STEP(9,  gelu_tanh,       gelu,          GeluTanh,         high, nonzero, always,   alone,   fixed, 0, 0) \
  STEP(10, silu,            silu,          Silu,             high, nonzero, fast,     alone32, fixed, 0, 0) \
  STEP(11, mish,            mish,          Mish,             high, nonzero, always,   alone,   fixed, 0, 0) \
  STEP(12, softplus,        softplus,      Softplus,         high, nonzero, fast,     alone32, two, beta, 1.0, threshold, 20.0) \
  STEP(13, sigmoid,         sigmoid,       Sigmoid,          high, nonzero, fast,     alone32, fixed, 0, 0) \
  STEP(14, tanh,            tanh,          Tanh,             high, nonzero, forward,  alone32, fixed, 0, 0) \
  STEP(15, abs,             abs,           Abs,              low,  zero,    fast,     chained, fixed, 0, 0) \
  STEP(16, square,          square,        Square,           low,  nonzero, fast,     chained, fixed, 0, 0) \
  STEP(17, sqrt,            sqrt,          Sqrt,             high, nonzero, fast,     chained, fixed, 0, 0) \
  STEP(18, exp,             exp,           Exp,              high, nonzero, fast,     chained, fixed, 0, 0) \
  STEP(19, log,             log,           Log,              high, nonzero, fast,     chained, fixed, 0, 0) \
  STEP(20, clamp,           clamp,         Clamp,            low,  absent,  booleans, chained, two, min, -INFINITY, max, INFINITY) \
  STEP(21, clamp_min,       clamp,         ClampMin,         low,  absent,  booleans, chained, one, min, -INFINITY) \
  STEP(22, clamp_max,       clamp,         ClampMax,         low,  absent,  booleans, chained, one, max, INFINITY) \
  STEP(23, swish,           swish,         Swish,            high, nonzero, fast,     custom,  one, beta, 1.0) \
  STEP(24, add,             add,           Add,              low,  absent,  fast,     custom,  scaled_operand) \
  STEP(25, sub,             sub,           Sub,              low,  absent,  fast,     custom,  operand, std::nullopt) \
  STEP(26, sub_reverse,     sub,           SubReverse,       low,  absent,  fast,     custom,  operand, std::nullopt) \
  STEP(27, mul,             mul,           Mul,              low,  absent,  fast,     custom,  operand, std::nullopt) \
  STEP(28, div,             div,           Div,              high, absent,  fast,     custom,  operand, std::nullopt) \
  STEP(29, div_reverse,     div,           DivReverse,       high, nonzero, fast,     custom,  operand, std::nullopt) \
  STEP(30, minimum,         minimum,       Minimum,          low,  absent,  fast,     custom,  operand, std::nullopt) \
  STEP(31, maximum,         maximum,       Maximum,          low,  absent,  fast,     custom,  operand, std::nullopt) \
  STEP(32, prelu,           prelu,         Prelu,            low,  zero,    fast,     custom,  operand, 1) \
  STEP(33, prelu_reverse,   prelu,         PreluReverse,     low,  zero,    fast,     custom,  operand, 1) \
  STEP(34, masked_fill,     masked_fill,   MaskedFill,       low,  absent,  fast,     custom,  none) \
  STEP(35, dropout,         dropout,       Dropout,          low,  absent,  fast,     custom,  none) \
  STEP(36, parabola,        tanh,          Parabola,         low,  nonzero, fast,     custom,  none) \
  STEP(37, silu_slope,      silu,          Slope<Silu>,      high, nonzero, fast,     custom,  none) \
  STEP(38, silu_bend,       silu,          Bend<Silu>,       high, nonzero, fast,     custom,  none) \
  STEP(39, gelu_slope,      gelu,          Slope<Gelu>,      high, nonzero, fast,     custom,  none) \
  STEP(40, gelu_bend,       gelu,          Bend<Gelu>,       high, nonzero, fast,     custom,  none) \
  STEP(41, gelu_tanh_slope, gelu,          Slope<GeluTanh>,  high, nonzero, fast,     custom,  none) \
  STEP(42, gelu_tanh_bend,  gelu,          Bend<GeluTanh>,   high, nonzero, fast,     custom,  none) \
  STEP(43, round,           round,         Round,            low,  absent,  fast,     custom,  fixed, 0, 0) \
  STEP(44, to_levels,       quantize,      ToLevels,         low,  absent,  fast,     custom,  none) \
  STEP(45, shift_levels,    fake_quantize, ShiftLevels,      low,  absent,  fast,     custom,  none) \
  STEP(46, bound_levels,    fake_quantize, BoundLevels,      low,  absent,  fast,     custom,  none) \
  STEP(47, from_levels,     dequantize,    FromLevels,       low,  absent,  fast,     custom,  none) \
  STEP(48, dequantize,      dequantize,    Dequantize,       low,  absent,  fast,     custom,  none) \
  STEP(49, to_int8,         quantize,      ToInt8,           low,  absent,  fast,     custom,  none) \
  STEP(50, to_uint8,        quantize,      ToUint8,          low,  absent,  fast,     custom,  none) \
  STEP(51, to_int16,        quantize,      ToInt16,          low,  absent,  fast,     custom,  none) \
  STEP(52, to_float32,      to,            To<DType::f32>,   low,  absent,  fast,     custom,  none) \
  STEP(53, to_float64,      to,            To<DType::f64>,   low,  absent,  fast,     custom,  none) \
  STEP(54, to_float16,      to,            To<DType::f16>,   low,  absent,  fast,     custom,  none) \
  STEP(55, to_bfloat16,     to,            To<DType::bf16>,  low,  absent,  fast,     custom,  none) \
  STEP(56, elu_slope,       elu,           Slope<Elu>,       high, nonzero, fast,     custom,  none) \
  STEP(57, hardswish_slope, hardswish,     Slope<Hardswish>, low,  nonzero, fast,     custom,  none) \
  STEP(58, softplus_slope,  softplus,      Slope<Softplus>,  high, nonzero, fast,     custom,  none)
// clang-format on
