#include "ops/norm/norm_head.h"

#include <ATen/Context.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>

#include "base/switches.h"
#include "compat/internals.h"
#include "ops/chain/autograd/twin.h"
#include "ops/chain/builder.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/allocation.h"
#include "ops/fused/public_call.h"
#include "ops/norm/gpu.h"
#include "ops/norm/norm_node.h"
#include "ops/norm/operators.h"
#include "recompute/saving.h"

namespace postops {
namespace {

// PyTorch makes some results contiguous, such as a group norm's on CUDA.
at::Tensor laid_out_like(const at::Tensor& input, const at::Tensor& result) {
  if (result.strides() == input.strides() || (input.is_contiguous() && result.is_contiguous()))
    return result;
  return fresh_like(input, result.scalar_type()).copy_(result);
}

at::Tensor by_pytorch(const Norm& norm, const at::Tensor& input,
                      const run::RunningStatistics& running, bool is_written_out) {
  if (norm.kind == NormKind::rms && is_written_out && !have_one_dtype(norm.weight, input)) {
    // PyTorch's own kernel takes one dtype.
    return by_pytorch(norm, input.to(norm.weight.scalar_type()), running, false)
        .to(input.scalar_type());
  }
  const bool cudnn = at::globalContext().userEnabledCuDNN();
  const auto weight = if_defined(norm.weight), bias = if_defined(norm.bias);
  if (norm.kind == NormKind::batch) {
    return at::batch_norm(input, weight, bias, if_defined(running.mean),
                          if_defined(running.variance),
                          /*training=*/true, running.momentum, norm.eps, cudnn);
  }
  if (norm.kind == NormKind::group)
    return at::group_norm(input, norm.size, weight, bias, norm.eps, cudnn);
  const at::IntArrayRef shape = input.sizes().slice(input.dim() - norm.size);
  return norm.kind == NormKind::layer ? at::layer_norm(input, shape, weight, bias, norm.eps, cudnn)
                                      : at::rms_norm(input, shape, weight, norm.eps);
}

// Autocast may have widened the arguments in forward, which `dtype` then shows.
at::Tensor by_pytorch_again(Norm norm, at::Tensor input, at::ScalarType dtype,
                            bool is_written_out) {
  if (input.scalar_type() != dtype) {
    for (at::Tensor* tensor : {&input, &norm.weight, &norm.bias}) {
      if (tensor->defined()) *tensor = tensor->to(dtype);
    }
  }
  return laid_out_like(input, by_pytorch(norm, input, {}, is_written_out));
}

bool is_valid(const NormArguments& arguments) {
  const auto& [input, norm, running, measures, is_written_out] = arguments;
  if (!is_floating(input.scalar_type())) return false;
  if (norm.has_rows()) return 1 <= norm.size && norm.size <= input.dim();
  if (input.dim() < 2 || input.numel() == 0) return false;
  if (norm.kind == NormKind::group) return norm.size > 0 && input.numel() / norm.size > 1;
  return norm.eps > 0 && (measures ? input.numel() > input.size(1) : running.mean.defined());
}

class NormHead final : public RecomputableHead {
 public:
  explicit NormHead(NormArguments arguments)
      : norm_(std::move(arguments.norm)),
        input_(std::move(arguments.input)),
        running_(std::move(arguments.running)),
        measures_(arguments.measures),
        is_written_out_(arguments.is_written_out) {
    norm_.widens = autocast_widens();
  }

  at::Tensor run_public(const ChainBuilder& chain) {
    const Chain steps = decode("fused_postops", chain.encoded(), chain.operands.size());
    // A result that autocast widens shares a pass only with a chain that ends with a cast.
    if (norm_.widens && !steps.empty() && !converts(steps) && steps.size() < kMaxPassSteps) {
      ChainBuilder widened = chain;
      widened.append(Code::to_float32, 0, 0);
      return run_public(widened);
    }
    const bool suits = suits_fused_call(steps, chain.operands);
    const bool is_one_pass = suits && accepts() && takes_chain(steps, chain.operands);
    // Python turns any other batch norm in evaluation mode into three steps of its chain.
    if (dequantizes(steps) || !(is_one_pass || measures_)) return {};
    // A bad chain must raise before the running statistics move.
    if (!is_one_pass && running_.mean.defined())
      check_chain("fused_postops", steps, input_, chain.operands);
    // A chain that narrows a widened result again may have float32 operands, which fit neither end.
    const bool narrows = norm_.widens && Dtypes(steps, at::kFloat).result != at::kFloat;
    return suits && !narrows ? start_public_call(*this, chain).finish(nullptr)
                             : run_one_after_the_other(*this, chain);
  }

  bool accepts() override {
    if (on_gpu(input_.device())) {
      return gpu_takes() &&
             (!switches.norms_must_pay || !is_trained() || gpu::suits_training(norm_, input_));
    }
    const auto shape = NormShape::of(norm_, input_);
    // Our node differentiates through the batch's statistics.
    if (!shape || !run::takes(running_, norm_, input_) || (!measures_ && is_trained()))
      return false;
    return !switches.norms_must_pay || shape->pays(norm_, input_, is_trained());
  }

  at::Tensor plain() override {
    std::optional<NoAutocast> no_autocast;
    if (is_written_out_) no_autocast.emplace();
    return laid_out_like(input_, by_pytorch(norm_, input_, running_, is_written_out_));
  }

  bool runs_on_our_kernels() const override { return true; }

  bool takes_chain(const Chain& chain, at::TensorList operands) const override {
    // Our node keeps the input, which PyTorch's would not do for an operand's sake.
    return can_host(norm_, chain, input_) && (is_trained() || !needs_grad(input_, operands));
  }

  at::Tensor start() override { return input_; }

  at::Tensor finish(const at::Tensor&, const PlannedChain& chain) override {
    const SavePlan& plan = chain.saves && is_trained() ? *chain.saves : nothing_saved();
    if (lowered_ && !can_lower(norm_, chain.steps, plan, input_)) lowered_.reset();
    // A GPU makes the copies in a launch that it needs anyway.
    const NormOutput output{lowered_, on_gpu(input_.device()) && at::GradMode::is_enabled()};
    weight_is_copy_ = bias_is_copy_ = output.copies_parameters;
    if (!is_trained()) {
      const at::Tensor given = measures_ ? at::Tensor() : run::statistics_of(running_, norm_.eps);
      const std::vector<at::Tensor> written = private_calls::norm(
          norm_, output, chain.steps, chain.encoded, plan, input_, chain.operands, given,
          measures_ ? running_ : run::RunningStatistics{});
      statistics_ = measures_ ? written.back() : given;
      if (output.copies_parameters) adopt_copies(norm_, written);
      return written[0];
    }
    // Where PyTorch's backward does not read them, the program is free to change them first.
    const bool normalises_again = plan.kept_tensors() & 1;
    const bool eager_drops_weight = norm_.kind == NormKind::rms && !input_.requires_grad();
    copy_parameters(normalises_again || eager_drops_weight,
                    normalises_again || norm_.kind != NormKind::layer);
    const bool casts = lowered_ && is_read_once_ && chain.operands.empty() &&
                       chain.steps.size() < kMostStepsBeforeACast;
    Normalised done = casts ? differentiable_and_cast(chain, plan)
                            : differentiable_norm(norm_, output, chain, input_, running_);
    statistics_ = std::move(done.statistics), norm_ = std::move(done.norm);
    return done.result;
  }

  at::Tensor& kept_input() override { return input_; }
  bool is_trained() const override { return needs_grad(input_, {norm_.weight, norm_.bias}); }
  void allow_lowering(at::ScalarType dtype, bool is_read_once) override {
    lowered_ = dtype, is_read_once_ = is_read_once;
  }

  Replay replay(at::ScalarType dtype) override {
    copy_parameters(true, true);
    for (const at::Tensor& held : {norm_.weight, norm_.bias, statistics_}) {
      if (held.defined()) SavingRecipes::show_to_watcher(held);
    }
    return [norm = norm_, statistics = statistics_, dtype, lowered = lowered_,
            is_written_out = is_written_out_](const at::Tensor& input, const PlannedChain& chain) {
      const auto with_statistics = [&](const PlannedChain& hosted) {
        return private_calls::norm(norm, {lowered}, hosted.steps, hosted.encoded, nothing_saved(),
                                   input, hosted.operands, statistics, {})[0];
      };
      if (statistics.defined() && can_host(norm, chain.steps, input)) return with_statistics(chain);
      const at::Tensor normalised = statistics.defined()
                                        ? with_statistics({{}, {}, {}})
                                        : by_pytorch_again(norm, input, dtype, is_written_out);
      if (chain.steps.empty()) return normalised;
      return run_planned(
          {chain.steps, chain.encoded, chain.operands, nullptr, !converts(chain.steps)},
          normalised);
    };
  }

  size_t replay_bytes() const override {
    const auto bytes = [](const at::Tensor& tensor) {
      return tensor.defined() ? tensor.nbytes() : 0;
    };
    return bytes(norm_.weight) + bytes(norm_.bias);
  }

 private:
  static constexpr size_t kMostStepsBeforeACast = kMaxPassSteps - gpu::kOwnSteps;

  static const SavePlan& nothing_saved() {
    static const SavePlan plan({}, {{0}, 0, false});
    return plan;
  }

  bool autocast_widens() const {
    constexpr const char* kNames[] = {"aten::group_norm", "aten::layer_norm", "aten::rms_norm"};
    return on_gpu(input_.device()) && input_.itemsize() == 2 && norm_.kind != NormKind::batch &&
           !is_written_out_ && autocast_has_rule(kNames[int(norm_.kind) - 1], input_.device());
  }

  bool gpu_takes() const {
    // Of PyTorch's own on a GPU, only a batch norm takes parameters wider than its input.
    const bool may_mix = norm_.kind == NormKind::batch || norm_.widens || is_written_out_;
    return measures_ && gpu::takes(norm_, input_) && run::takes(running_, norm_, input_) &&
           (may_mix ||
            (have_one_dtype(norm_.weight, input_) && have_one_dtype(norm_.bias, input_)));
  }

  // Runs the chain as one that ends with the cast, so that its gradient arrives in 16 bits.
  Normalised differentiable_and_cast(const PlannedChain& chain, const SavePlan& plan) const {
    ChainBuilder cast;
    cast.append(chain.encoded, {});
    if (!gives_dtype(chain.steps)) cast.append(Code::to_float32, 0, 0);
    cast.codes[cast.codes.size() - kCodesPerStep] =
        int64_t(*lowered_ == at::kHalf ? Code::to_float16 : Code::to_bfloat16);
    const Chain steps = cast.decoded();
    const SavePlan saves(steps, chain.saves ? plan.criteria : SaveCriteria{{1}, 0, false});
    return differentiable_norm(norm_, {{}, /*copies_parameters=*/true},
                               {steps, cast.encoded(), {}, &saves, false, chain.masks}, input_,
                               running_);
  }

  // The node and the recipe share the copies.
  void copy_parameters(bool weight, bool bias) {
    weight = weight && !std::exchange(weight_is_copy_, true);
    bias = bias && !std::exchange(bias_is_copy_, true);
    if (weight && bias) {
      std::tie(norm_.weight, norm_.bias) = twins_of(norm_.weight, norm_.bias);
    } else if (weight || bias) {
      at::Tensor& parameter = weight ? norm_.weight : norm_.bias;
      parameter = twin_of(parameter);
    }
  }

  Norm norm_;
  at::Tensor input_, statistics_;
  run::RunningStatistics running_;
  bool measures_, is_written_out_;
  std::optional<at::ScalarType>
      lowered_;  // After finish(), the dtype in which it stored the result.
  bool is_read_once_ = false;
  bool weight_is_copy_ = false, bias_is_copy_ = false;
};

}  // namespace

std::unique_ptr<Head> make_head(NormArguments arguments) {
  return is_valid(arguments) ? std::make_unique<NormHead>(std::move(arguments)) : nullptr;
}

at::Tensor run_public(NormArguments arguments, const ChainBuilder& chain) {
  return is_valid(arguments) ? NormHead(std::move(arguments)).run_public(chain) : at::Tensor();
}

}  // namespace postops
