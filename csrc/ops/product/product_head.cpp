#include "ops/product/product_head.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/conv1d.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/linear.h>

#include "base/switches.h"
#include "compat/internals.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/find_operator.h"
#include "ops/fused/public_call.h"
#include "ops/product/product_node.h"
#include "ops/product/run.h"

namespace postops {
namespace {

class ProductHead final : public Head, ProductArguments {
 public:
  explicit ProductHead(ProductArguments arguments) : ProductArguments(std::move(arguments)) {}

  at::Tensor run_public(const ChainBuilder& chain) {
    const Chain steps = decode("fused_postops", chain.encoded(), chain.operands.size());
    const bool suits = suits_fused_call(steps, chain.operands);
    const bool is_one_pass = suits && accepts() && takes_chain(steps, chain.operands);
    if (dequantizes(steps) || !(is_one_pass || pytorch_takes_bias())) return {};
    if (!suits) return run_one_after_the_other(*this, chain);
    if (steps.empty() || !suits_fused_call(steps, chain.operands, 1) || !chain_should_add_bias())
      return start_public_call(*this, chain).finish(nullptr);

    ChainBuilder with_bias;
    with_bias.append(Code::add, 0, 1, std::exchange(bias, {}), is_convolution() ? -1 - form : -1);
    with_bias.append(chain.encoded(), chain.operands);
    // PyTorch does not keep the bias, so the program may change it before backward.
    constexpr Rules kWithBias = public_rules(/*exposed=*/kInputBit << 1);
    FusedCall call = start_public_call(*this, with_bias, kWithBias);
    // Errors count the user's steps, and not the bias.
    check_chain("fused_postops", steps, call.input(), chain.operands);
    return call.finish(nullptr);
  }

  bool accepts() override {
    if (!is_decided_) decide();
    return shape_.has_value();
  }

  bool runs_on_our_kernels() const override { return !is_computed_at_start(*shape_); }

  at::Tensor plain() override {
    if (form == kLinear) return at::linear(input, weight, if_defined(bias));
    if (form == kAddmm) return at::addmm(bias, input, weight);
    if (padding_name)
      return at::conv2d(input, weight, if_defined(bias), stride, *padding_name, dilation, groups);
    return form == kConv1d
               ? at::conv1d(input, weight, if_defined(bias), stride, padding, dilation, groups)
               : at::conv2d(input, weight, if_defined(bias), stride, padding, dilation, groups);
  }

  bool takes_chain(const Chain& chain, at::TensorList) const override { return !converts(chain); }

  at::Tensor start() override { return start_product(*shape_, input, weight, bias); }

  at::Tensor finish(const at::Tensor& product, const PlannedChain& chain) override {
    if (is_computed_at_start(*shape_))
      return chain.steps.empty() ? product : run_planned(chain, product);
    const auto compute = [&](const Pass* pass) {
      run::product(*shape_, input, weight, bias, product, pass);
    };
    if (chain.steps.empty()) return compute(nullptr), product;
    const run::Host host = compute;
    return run_planned(chain, product, &host);
  }

 private:
  static bool autocast_takes(const at::Tensor& tensor) {
    return is_floating(tensor.scalar_type()) && tensor.scalar_type() != at::kDouble;
  }

  bool is_convolution() const { return form == kConv1d || form == kConv2d; }

  // A step takes biases of more shapes and dtypes than PyTorch's products do. Python
  // handles those, and words the refusals.
  bool pytorch_takes_bias() const {
    if (!is_floating(input.scalar_type()) || weight.dim() < 2) return false;
    if (!bias.defined()) return true;
    const bool is_cast =
        autocast_dtype(input.device()) && autocast_takes(input) && autocast_takes(bias);
    return bias.sizes().equals({weight.size(0)}) && bias.device() == input.device() &&
           (is_cast || bias.scalar_type() == input.scalar_type());
  }

  bool chain_should_add_bias() {
    // PyTorch adds the bias before it rounds a product to 16 bits.
    if (!bias.defined() || input.itemsize() < 4 || autocast_dtype(input.device())) return false;
    // The chain's backward sums the bias's gradient as it goes, and cuDNN spends a pass on adding
    // it.
    return accepts() ? needs_grad(bias, {}) && !shape_->is_left_to_pytorch
                     : on_gpu(input.device()) && is_convolution();
  }

  void decide() {
    is_decided_ = true;
    // Selective checkpointing keeps the results of PyTorch's products, by their names.
    if (on_gpu(input.device()) || padding_name || float32_is_lowered(is_convolution()) ||
        in_selective_checkpoint())
      return;
    if (const auto dtype = autocast_dtype(input.device()); dtype && !cast_for_kernels(*dtype))
      return;
    shape_ = is_convolution() ? ProductShape::of_convolution(input, weight, bias, stride, padding,
                                                             dilation, groups)
                              : ProductShape::of_linear(input, weight, bias, form == kAddmm);
    if (shape_ && switches.products_must_pay) leave_unless_it_pays();
    if (shape_ && shape_->kind == ProductShape::dense3x3) {
      shape_->largest_tile_ratio = run::largest_tile_ratio(weight);
      if (shape_->largest_tile_ratio == 0) shape_.reset();
    } else if (shape_ && shape_->kind == ProductShape::unfolded && !shape_->is_left_to_pytorch) {
      const bool pads = shape_->height.padding > 0 || shape_->width.padding > 0;
      if (pads && !is_all_finite(weight)) shape_.reset();
    }
  }

  void leave_unless_it_pays() {
    const bool is_trained = needs_grad(input, weight);
    if (shape_->pays(input, weight, is_trained)) return;
    if (shape_->kind == ProductShape::dense3x3) {
      shape_ = shape_->as_unfolded();
      return shape_ ? leave_unless_it_pays() : void();
    }
    shape_->is_left_to_pytorch = true;
    if (needs_grad(weight, {}) && shape_->weight_grad_alone_pays()) return;
    // PyTorch records a batched linear layer as four nodes, which cost more than our one.
    if (!is_trained || form != kLinear || input.dim() == 2 || !input.is_contiguous())
      shape_.reset();
  }

  // As autocast would, if our kernels take that dtype.
  bool cast_for_kernels(at::ScalarType dtype) {
    const bool is_depthwise =
        groups > 1 && weight.dim() > 2 && weight.size(0) == groups && weight.size(1) == 1;
    const auto is_cast = [](const at::Tensor& t) {
      return !t.defined() || (t.is_cpu() && autocast_takes(t));
    };
    if (!(is_depthwise || products_take(dtype)) || !is_cast(input) || !is_cast(weight) ||
        !is_cast(bias))
      return false;
    for (at::Tensor* tensor : {&input, &weight, &bias}) {
      if (tensor->defined()) *tensor = cast_by_autocast(*tensor, dtype);
    }
    return true;
  }

  bool is_decided_ = false;
  std::optional<ProductShape> shape_;  // where the kernels take the call
};

}  // namespace

std::unique_ptr<Head> make_head(ProductArguments arguments) {
  return std::make_unique<ProductHead>(std::move(arguments));
}

at::Tensor run_public(ProductArguments arguments, const ChainBuilder& chain) {
  return ProductHead(std::move(arguments)).run_public(chain);
}

}  // namespace postops
