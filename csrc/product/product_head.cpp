#include "product/product_head.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/conv1d.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/linear.h>

#include "product/product_node.h"
#include "product/run.h"
#include "pytorch/internals.h"

namespace postops {
namespace {

// A convolution's form is its spatial rank.
enum Form : int64_t { kLinear, kConv1d, kConv2d, kAddmm };

// A convolution's option: one number for all spatial dimensions, or one for each.
bool read_option(PyObject* given, size_t rank, at::DimVector& numbers) {
  if (const auto number = exact_integer(given)) numbers = {*number};
  if (numbers.empty() && !read_integers(given, numbers)) return false;
  if (numbers.size() == 1) numbers.resize(rank, int64_t(numbers[0]));
  return numbers.size() == rank;
}

class ProductHead final : public Head {
  enum Place { kForm, kInput, kWeight, kBias, kStride, kPadding, kDilation, kGroups };

 public:
  static constexpr size_t kArgumentCount = kGroups + 1;

  static std::unique_ptr<Head> read(Arguments arguments) {
    auto head = std::make_unique<ProductHead>();
    return head->read_all(arguments) ? std::move(head) : nullptr;
  }

  bool accepts() override {
    if (!is_decided_) decide();
    return shape_.has_value();
  }

  bool runs_on_our_kernels() const override { return !is_computed_at_start(*shape_); }

  at::Tensor plain() override {
    const auto bias = bias_.defined() ? std::optional(bias_) : std::nullopt;
    if (form_ == kLinear) return at::linear(input_, weight_, bias);
    if (form_ == kAddmm) return at::addmm(bias_, input_, weight_);
    if (padding_name_)
      return at::conv2d(input_, weight_, bias, stride_, *padding_name_, dilation_, groups_);
    return form_ == kConv1d
               ? at::conv1d(input_, weight_, bias, stride_, padding_, dilation_, groups_)
               : at::conv2d(input_, weight_, bias, stride_, padding_, dilation_, groups_);
  }

  // A step takes biases of more shapes and dtypes than PyTorch's products do.
  bool is_plain_by_hand() const override {
    if (!is_floating(input_.scalar_type()) || weight_.dim() < 2) return false;
    if (!bias_.defined()) return true;
    const bool is_cast =
        autocast_dtype(input_.device()) && autocast_takes(input_) && autocast_takes(bias_);
    return bias_.sizes().equals({weight_.size(0)}) && bias_.device() == input_.device() &&
           (is_cast || bias_.scalar_type() == input_.scalar_type());
  }

  bool hosts(const Chain& chain, at::TensorList) const override { return !converts(chain); }

  at::Tensor start() override { return start_product(*shape_, input_, weight_, bias_); }

  at::Tensor finish(const at::Tensor& product, const PlannedChain& chain) override {
    if (is_computed_at_start(*shape_))
      return chain.steps.empty() ? product : run_planned(chain, product);
    const auto compute = [&](const Pass* pass) {
      run::product(*shape_, input_, weight_, bias_, product, pass);
    };
    if (chain.steps.empty()) return compute(nullptr), product;
    const run::Host host = compute;
    return run_planned(chain, product, &host);
  }

  std::optional<Bias> give_up_bias() override {
    // PyTorch adds the bias before it rounds a product to 16 bits.
    if (!bias_.defined() || input_.itemsize() < 4 || autocast_dtype(input_.device()))
      return std::nullopt;
    // The chain's backward sums the bias's gradient as it goes, and cuDNN spends a pass on adding
    // it.
    const bool saves_a_pass = accepts() ? needs_grad(bias_, {}) && !shape_->is_left_to_pytorch
                                        : on_gpu(input_.device()) && is_convolution();
    if (!saves_a_pass) return std::nullopt;
    return Bias{std::exchange(bias_, {}), is_convolution() ? -1 - form_ : -1};
  }

 private:
  static bool autocast_takes(const at::Tensor& tensor) {
    return is_floating(tensor.scalar_type()) && tensor.scalar_type() != at::kDouble;
  }

  bool is_convolution() const { return form_ == kConv1d || form_ == kConv2d; }

  bool read_all(Arguments arguments) {
    form_ = exact_integer(arguments[kForm]).value_or(-1);
    if (form_ < kLinear || form_ > kAddmm || !read_tensor(arguments[kInput], input_) ||
        !read_tensor(arguments[kWeight], weight_) ||
        !read_optional_tensor(arguments[kBias], bias_)) {
      return false;
    }
    if (!is_convolution()) return form_ == kLinear || bias_.defined();
    groups_ = exact_integer(arguments[kGroups]).value_or(0);
    if (form_ == kConv2d && PyUnicode_CheckExact(arguments[kPadding])) {
      padding_name_ = pybind11::cast<std::string>(arguments[kPadding]);
    }
    return groups_ > 0 && read_option(arguments[kStride], form_, stride_) &&
           (padding_name_ || read_option(arguments[kPadding], form_, padding_)) &&
           read_option(arguments[kDilation], form_, dilation_);
  }

  void decide() {
    is_decided_ = true;
    // Selective checkpointing keeps the results of PyTorch's products, by their names.
    if (on_gpu(input_.device()) || padding_name_ || float32_is_lowered(is_convolution()) ||
        in_selective_checkpoint())
      return;
    if (const auto dtype = autocast_dtype(input_.device()); dtype && !cast_depthwise(*dtype))
      return;
    shape_ = is_convolution() ? ProductShape::of_convolution(input_, weight_, bias_, stride_,
                                                             padding_, dilation_, groups_)
                              : ProductShape::of_linear(input_, weight_, bias_, form_ == kAddmm);
    if (!shape_ || !switches.products_must_pay) return;
    const bool is_trained = needs_grad(input_, weight_);
    if (shape_->pays(input_, weight_, is_trained)) return;
    // PyTorch records a batched linear layer as four nodes, which cost more than our one.
    shape_->is_left_to_pytorch = true;
    if (!is_trained || form_ != kLinear || input_.dim() == 2 || !input_.is_contiguous())
      shape_.reset();
  }

  // As autocast would. Our other products take float32 only.
  bool cast_depthwise(at::ScalarType dtype) {
    const bool is_depthwise =
        groups_ > 1 && weight_.dim() > 2 && weight_.size(0) == groups_ && weight_.size(1) == 1;
    const auto is_cast = [](const at::Tensor& t) {
      return !t.defined() || (t.is_cpu() && autocast_takes(t));
    };
    if (!is_depthwise || !is_cast(input_) || !is_cast(weight_) || !is_cast(bias_)) return false;
    for (at::Tensor* tensor : {&input_, &weight_, &bias_}) {
      if (tensor->defined()) *tensor = cast_by_autocast(*tensor, dtype);
    }
    return true;
  }

  int64_t form_, groups_ = 1;
  at::Tensor input_, weight_, bias_;
  at::DimVector stride_, padding_, dilation_;
  std::optional<std::string> padding_name_;  // such as "same"
  bool is_decided_ = false;
  std::optional<ProductShape> shape_;  // where the kernels take the call
};

}  // namespace

const HeadKind kProductHead{ProductHead::kArgumentCount, ProductHead::read};

}  // namespace postops
