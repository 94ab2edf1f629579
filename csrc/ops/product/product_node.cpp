#include "ops/product/product_node.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/linear.h>

#include "compat/autograd_internals.h"
#include "compat/internals.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/autograd/twin.h"
#include "ops/chain/passes/private_calls.h"
#include "ops/product/run.h"

namespace postops {
namespace {

using cpu::Axis;

// The tensors of a call, as the caller gave them.
struct Factors {
  const ProductShape& shape;
  const at::Tensor &input, &weight;
};

at::Tensor unrecorded_product(const Factors& factors, const at::Tensor& bias) {
  const auto& [shape, input, weight] = factors;
  if (!is_computed_at_start(shape)) return run::fresh_product(shape, input);
  const BelowAutograd below;
  if (shape.kind == ProductShape::linear) {
    return at::linear(input, shape.weight_is_transposed ? weight.t() : weight, bias);
  }
  return at::convolution(input, weight, bias, shape.spatial(&Axis::stride),
                         shape.spatial(&Axis::padding), shape.spatial(&Axis::dilation), false,
                         at::DimVector(shape.rank - 2, 0), shape.groups());
}

using Needs = std::array<bool, 3>;  // for the input, the weight and the bias

// What backward must know besides the saved tensors, which hooks may have changed in any way.
struct ProductState {
  ProductShape shape;
  int64_t dtype, has_bias, input_is_batched, input_is_by_columns, weight_strides[4];

  bool suits(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& weight) const {
    const auto is_usual = [&](const at::Tensor& tensor) {
      return products_can_read(tensor) && int64_t(tensor.scalar_type()) == dtype;
    };
    at::DimVector sizes{shape.images, shape.inputs};
    if (shape.kind != ProductShape::linear) sizes.append(shape.spatial(&Axis::input));
    return (!input.defined() || (is_usual(input) && input.sizes() == sizes)) &&
           (!weight.defined() ||
            (is_usual(weight) && weight.sizes() == run::weight_sizes(shape))) &&
           is_usual(grad);
  }
};
using PackedState = std::array<int64_t, sizeof(ProductState) / sizeof(int64_t)>;

variable_list plain_gradients(const ProductState& state, const at::Tensor& grad,
                              const at::Tensor& input, const at::Tensor& weight, Needs needs) {
  const ProductShape& shape = state.shape;
  if (shape.kind != ProductShape::linear)
    return run::pytorchs_convolution_grads(shape, grad, input, weight, needs);
  const NoAutocast no_autocast;
  variable_list grads(3);
  if (needs[0]) grads[0] = grad.mm(shape.weight_is_transposed ? weight.t() : weight);
  if (needs[1]) {
    // It is laid out like the weight.
    const bool is_by_columns = state.weight_strides[0] < state.weight_strides[1];
    grads[1] =
        is_by_columns == bool(shape.weight_is_transposed) ? grad.t().mm(input) : input.t().mm(grad);
    if (is_by_columns) grads[1] = grads[1].t();
  }
  if (needs[2]) grads[2] = grad.sum(0);
  return grads;
}

// A gradient that the kernels would not get right is left undefined, as where a depthwise
// convolution would multiply its padding by an infinity.
variable_list kernel_gradients(const ProductState& state, const at::Tensor& given,
                               const at::Tensor& input, const at::Tensor& weight, Needs needs) {
  const ProductShape& shape = state.shape;
  const bool is_depthwise = shape.kind == ProductShape::depthwise;
  const bool multiplies_padding = is_depthwise || shape.kind == ProductShape::unfolded;
  const at::Tensor grad = run::readable(shape, given);
  variable_list grads(3);
  // PyTorch's own float32 code gives this one. It needs the most memory, so it goes first.
  if (needs[0] && shape.kind == ProductShape::unfolded && grad.itemsize() == 4)
    grads = plain_gradients(state, grad, input, weight, {std::exchange(needs[0], false)});
  if (needs[2]) grads[2] = run::bias_grad(shape, grad);
  if (needs[1]) {
    grads[1] = run::weight_grad(shape, grad, input, {state.weight_strides, size_t(shape.rank)});
    if (multiplies_padding && !is_all_finite(grads[1])) grads[1].reset();
  }
  if (needs[0] && (!is_depthwise || is_all_finite(weight))) {
    grads[0] = run::input_grad(shape, grad, weight, state.input_is_by_columns);
  }
  return grads;
}

// It keeps just what PyTorch's own nodes would. Backward sees a linear layer's input as a matrix.
struct Product : torch::autograd::Function<Product> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, const Factors* factors) {
    ctx->set_materialize_grads(false);
    const bool is_linear = factors->shape.kind == ProductShape::linear;
    ctx->save_for_backward({!is_linear || weight.requires_grad() ? input : at::Tensor(),
                            !is_linear || input.requires_grad() ? weight : at::Tensor()});
    ProductState state{
        factors->shape, int64_t(input.scalar_type()), bias.has_value(), false, false, {}};
    state.shape.largest_tile_ratio = 0;  // Compiled autograd would compile again for each value.
    if (is_linear) {
      state.shape.rank = 2, state.input_is_batched = input.dim() > 2;
      state.input_is_by_columns =
          input.dim() == 2 && input.stride(0) == 1 && input.stride(1) == input.size(0);
    }
    const bool is_dense = weight.is_non_overlapping_and_dense();
    for (int64_t d = weight.dim() - 1, stride = 1; d >= 0; stride *= weight.size(d--)) {
      state.weight_strides[d] = is_dense ? weight.stride(d) : stride;
    }
    // PyTorch's linear layer makes a contiguous gradient of the transposed weight.
    if (!is_dense && is_linear && !state.shape.weight_is_transposed) {
      state.weight_strides[0] = 1, state.weight_strides[1] = weight.size(0);
    }
    ctx->saved_data["state"] = at::IntArrayRef(c10::bit_cast<PackedState>(state));
    return unrecorded_product(*factors, bias.value_or(at::Tensor()));
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    at::Tensor grad = output_grads[0];
    if (!grad.defined()) return variable_list(4);
    PackedState packed;
    const c10::ArrayRef<c10::IValue> list = ctx->saved_data["state"].toListRef();
    for (size_t i = 0; i < packed.size(); ++i) packed[i] = list[i].toInt();
    ProductState state;
    std::memcpy(static_cast<void*>(&state), packed.data(), sizeof(state));
    const ProductShape& shape = state.shape;
    const variable_list saved = ctx->get_saved_variables();
    const at::Tensor& weight = saved[1];
    const bool flattens = state.input_is_batched && saved[0].defined();
    const at::Tensor input = flattens ? saved[0].reshape({shape.images, shape.inputs}) : saved[0];
    Needs needs{ctx->needs_input_grad(0), ctx->needs_input_grad(1),
                state.has_bias && ctx->needs_input_grad(2)};
    if (grad.is_sparse()) grad = grad.to_dense();
    if (grad.dim() > shape.rank) grad = grad.reshape({shape.images, shape.outputs});
    variable_list grads(3);
    const bool pays = !shape.is_left_to_pytorch || shape.weight_grad_alone_pays();
    if (pays && !at::GradMode::is_enabled() && !operators_are_watched() &&
        state.suits(grad, input, weight)) {
      grads = kernel_gradients(state, grad, input, weight, needs);
      for (size_t i = 0; i < needs.size(); ++i) needs[i] &= !grads[i].defined();
    }
    if (needs != Needs{}) {
      const variable_list rest = plain_gradients(state, grad, input, weight, needs);
      for (size_t i = 0; i < needs.size(); ++i) {
        if (needs[i]) grads[i] = rest[i];
      }
    }
    if (state.input_is_batched && grads[0].defined()) {
      c10::SymDimVector sizes(output_grads[0].sym_sizes());
      sizes.back() = shape.inputs;
      grads[0] = grads[0].view_symint(sizes);
    }
    grads.emplace_back();  // for `factors`
    return grads;
  }
};

// PyTorch's linear layer keeps views, which hold on to the memory that forward read even if the
// program then assigns to `.data`. Its addmm and its convolutions keep the tensors themselves.
at::Tensor recorded_product(const Factors& factors, const at::Tensor& input,
                            const at::Tensor& bias) {
  const auto& [shape, _, weight] = factors;
  const bool is_linear = shape.kind == ProductShape::linear && !shape.weight_is_transposed;
  return Product::apply(is_linear && input.dim() > 2 ? alias_of(input) : input,
                        is_linear ? alias_of(weight) : weight,
                        bias.defined() ? std::optional(bias) : std::nullopt, &factors);
}

}  // namespace

bool is_computed_at_start(const ProductShape& shape) {
  return shape.is_left_to_pytorch || operators_are_watched();
}

at::Tensor start_product(const ProductShape& shape, at::Tensor& input, const at::Tensor& weight,
                         const at::Tensor& bias) {
  const at::Tensor given = input;
  const Factors factors{shape, given, weight};
  const bool is_recorded = needs_grad(input, {weight, bias});
  if (shape.kind == ProductShape::linear && shape.rank > 2 && !input.is_contiguous()) {
    input = input.reshape({shape.images, shape.inputs});
  }
  return is_recorded ? recorded_product(factors, input, bias) : unrecorded_product(factors, bias);
}

}  // namespace postops
