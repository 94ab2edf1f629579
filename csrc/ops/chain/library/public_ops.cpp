// The public operators: check, then choose between the engines and the plain form.

#include <torch/library.h>

#include "compat/internals.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/checks.h"
#include "ops/chain/library/inductor.h"
#include "ops/chain/overlap.h"
#include "ops/chain/passes/private_calls.h"
#include "ops/chain/plain/plain.h"

namespace postops {
namespace {

at::Tensor one_pass(const Chain& chain, Encoded encoded, const at::Tensor& input,
                    at::TensorList operands) {
  return dispatcher_is_needed(input, operands)
             ? private_calls::dispatch_chain(encoded, input, operands)
             : differentiable_chain(chain, encoded, input, operands);
}

class Invocation {
 public:
  Invocation(const char* op, const at::Tensor& input, Encoded encoded, at::TensorList operands)
      : op_(op),
        input_(input),
        encoded_(encoded),
        operands_(operands),
        chain_(decode(op, encoded, operands.size())) {
    check_chain(op, chain_, input, operands);
    ordinary_ = is_ordinary(input) && std::all_of(operands.begin(), operands.end(), is_ordinary);
    one_pass_ = fits_one_pass(chain_.size(), operands.size()) && !dequantizes_apart();
    if (quantizes(chain_)) no_grad_.emplace();
#ifndef POSTOPS_WITH_CUDA
    if (input.is_cuda()) {
      TORCH_WARN_ONCE(
          "torch_postops was built without CUDA kernels, so CUDA tensors run unfused. "
          "`python -m torch_postops` says why.");
    }
#endif
  }

  at::Tensor functional() const { return compute(input_, operands_); }

  // Unlike an exported graph, a compiled one is never differentiated later, nor given other kinds
  // of tensor. So its stand-ins may go where the real tensors would.
  at::Tensor compiled() const {
    if (!is_stand_in(input_) || !std::all_of(operands_.begin(), operands_.end(), is_stand_in)) {
      return functional();
    }
    const bool training = needs_grad(input_, operands_);
    if (!beats_inductor(chain_, input_, operands_, training)) {
      return plain_chain(chain_, input_, operands_,
                         training ? Derivatives::possible : Derivatives::never);
    }
    return on_engine(input_, operands_);
  }

  void into(const at::Tensor& out) const {
    check_destination(op_, "out", out, chain_, input_);
    TORCH_CHECK(!needs_grad(input_, operands_) && !needs_grad(out, {}), op_,
                ": out= does not support autograd, got a tensor that needs a gradient");
    write(out);
  }

  void inplace() const {
    check_destination(op_, "input", input_, chain_, input_);
    const bool recorded = needs_grad(input_, operands_);
    // A wrapper, such as vmap's, does not tell whether the tensor inside it needs a gradient.
    if (!recorded && (ordinary_ || !at::GradMode::is_enabled())) return write(input_);
    check_not_inference(input_);
    if (recorded) check_recorded_write(input_);
    if (ordinary_ && one_pass_ && try_record_inplace(chain_, encoded_, input_, operands_)) return;
    // What backward saves must outlive the copy.
    std::vector<at::Tensor> operands = operands_.vec();
    for (at::Tensor& operand : operands) {
      if (!ordinary_ || shares_memory(operand, input_)) operand = operand.clone();
    }
    input_.copy_(compute(input_.clone(), operands));
  }

 private:
  // The engines subtract the zero point in float32, and their backward reads no integers.
  bool dequantizes_apart() const {
    if (!dequantizes(chain_)) return false;
    const bool has_zero_point = chain_[0].operand != kNone || chain_[0].first.real != 0;
    return (has_zero_point && input_.scalar_type() == at::kInt) ||
           Dtypes(chain_, input_.scalar_type()).computed != at::kFloat ||
           (needs_grad(input_, operands_) && !quantizes(chain_));
  }

  at::Tensor compute(const at::Tensor& input, at::TensorList operands) const {
    return ordinary_ ? on_engine(input, operands)
                     : plain_chain(chain_, input, operands, Derivatives::possible);
  }

  at::Tensor on_engine(const at::Tensor& input, at::TensorList operands) const {
    return one_pass_ ? one_pass(chain_, encoded_, input, operands)
                     : in_several_passes(input, operands);
  }

  void write(const at::Tensor& out) const {
    check_not_inference(out);
    if (ordinary_ && one_pass_ && is_ordinary(out)) {
      private_calls::chain_into(chain_, encoded_, input_, operands_, out);
    } else {
      out.copy_(functional());
    }
  }

  // PyTorch itself notices only after the write.
  void check_not_inference(const at::Tensor& destination) const {
    TORCH_CHECK(!destination.is_inference() || c10::InferenceMode::is_enabled(), op_,
                ": an inference tensor can be written only in inference mode");
  }

  // The value stays in the computed type from pass to pass, so that it is rounded only once.
  at::Tensor in_several_passes(const at::Tensor& input, at::TensorList operands) const {
    const Dtypes dtypes(chain_, input.scalar_type());
    const Chain first(chain_.begin(), chain_.begin() + dequantizing_steps(chain_));
    at::Tensor value =
        first.empty() ? input : plain_chain(first, input, operands, Derivatives::never);
    value = value.to(dtypes.computed);
    for (const ChainPiece& pass : cut_into_passes(chain_, encoded_, first.size())) {
      value = one_pass(pass.steps, pass.encoded, value, pass.operands_among(operands));
    }
    return value.to(dtypes.result);
  }

  const char* op_;
  const at::Tensor& input_;
  Encoded encoded_;
  at::TensorList operands_;
  Chain chain_;
  bool ordinary_, one_pass_;
  std::optional<at::NoGradGuard> no_grad_;
};

// relu and leaky_relu are chains of one step.
class Activation {
 public:
  Activation(Code code, double parameter) : codes_{int64_t(code)}, numbers_{parameter} {}
  Invocation on(const at::Tensor& input) const {
    return Invocation(Code(codes_[0]) == Code::relu ? "relu" : "leaky_relu", input,
                      {codes_, numbers_}, {});
  }

 private:
  int64_t codes_[kCodesPerStep];
  double numbers_[kNumbersPerStep];
};

at::Tensor relu(const at::Tensor& input) {
  return Activation(Code::relu, 0).on(input).functional();
}

at::Tensor& relu_(at::Tensor& input) {
  Activation(Code::relu, 0).on(input).inplace();
  return input;
}

at::Tensor& relu_out(const at::Tensor& input, at::Tensor& out) {
  Activation(Code::relu, 0).on(input).into(out);
  return out;
}

at::Tensor leaky_relu(const at::Tensor& input, double slope) {
  return Activation(Code::leaky_relu, slope).on(input).functional();
}

at::Tensor& leaky_relu_(at::Tensor& input, double slope) {
  Activation(Code::leaky_relu, slope).on(input).inplace();
  return input;
}

at::Tensor& leaky_relu_out(const at::Tensor& input, double slope, at::Tensor& out) {
  Activation(Code::leaky_relu, slope).on(input).into(out);
  return out;
}

at::Tensor fused_postops(const at::Tensor& input, at::IntArrayRef codes,
                         at::ArrayRef<double> numbers, at::TensorList operands) {
  return Invocation("fused_postops", input, {codes, numbers}, operands).functional();
}

at::Tensor& fused_postops_(at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                           at::TensorList operands) {
  Invocation("fused_postops", input, {codes, numbers}, operands).inplace();
  return input;
}

at::Tensor& fused_postops_out(const at::Tensor& input, at::IntArrayRef codes,
                              at::ArrayRef<double> numbers, at::TensorList operands,
                              at::Tensor& out) {
  Invocation("fused_postops", input, {codes, numbers}, operands).into(out);
  return out;
}

// What torch.compile records for the public operator `op`. On real tensors it is that operator.
at::Tensor compiled(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                    at::TensorList operands, std::string op) {
  return Invocation(op.c_str(), input, {codes, numbers}, operands).compiled();
}

void register_writers(torch::Library& library) {
  library.impl("relu_", TORCH_FN(relu_));
  library.impl("relu.out", TORCH_FN(relu_out));
  library.impl("leaky_relu_", TORCH_FN(leaky_relu_));
  library.impl("leaky_relu.out", TORCH_FN(leaky_relu_out));
  library.impl("fused_postops_", TORCH_FN(fused_postops_));
  library.impl("fused_postops.out", TORCH_FN(fused_postops_out));
}

void register_composites(torch::Library& library) {
  library.impl("relu", TORCH_FN(relu));
  library.impl("leaky_relu", TORCH_FN(leaky_relu));
  library.impl("fused_postops", TORCH_FN(fused_postops));
  library.impl("_compiled", TORCH_FN(compiled));
  register_writers(library);
}

}  // namespace

TORCH_LIBRARY(torch_postops, m) {
  for (const char* schema : {
           "relu(Tensor input) -> Tensor",
           "relu_(Tensor(a!) input) -> Tensor(a!)",
           "relu.out(Tensor input, *, Tensor(a!) out) -> Tensor(a!)",
           "leaky_relu(Tensor input, float negative_slope=0.01) -> Tensor",
           "leaky_relu_(Tensor(a!) input, float negative_slope=0.01) -> Tensor(a!)",
           "leaky_relu.out(Tensor input, float negative_slope=0.01, *, Tensor(a!) out) -> "
           "Tensor(a!)",
           "fused_postops(Tensor input, int[] codes, float[] numbers, Tensor[] operands) -> Tensor",
           "fused_postops_(Tensor(a!) input, int[] codes, float[] numbers, Tensor[] operands) -> "
           "Tensor(a!)",
           "fused_postops.out(Tensor input, int[] codes, float[] numbers, Tensor[] operands, *, "
           "Tensor(a!) out) -> Tensor(a!)",
           "_compiled(Tensor input, int[] codes, float[] numbers, Tensor[] operands, str op) -> "
           "Tensor",
       }) {
    m.def(schema, {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(torch_postops, CompositeImplicitAutograd, m) { register_composites(m); }
// Functionalization refuses custom operators that return an alias, unless they decompose first.
TORCH_LIBRARY_IMPL(torch_postops, Functionalize, m) { register_writers(m); }
TORCH_LIBRARY_IMPL(torch_postops, FuncTorchBatchedDecomposition, m) { register_composites(m); }

}  // namespace postops
