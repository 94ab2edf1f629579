// The public operators of the loss: check, then choose between the chunks and the plain form.

#include <torch/library.h>

#include "compat/internals.h"
#include "ops/chain/passes/find_operator.h"
#include "ops/chain/passes/private_calls.h"
#include "ops/loss/linear_node.h"
#include "ops/loss/logit_chain.h"
#include "ops/loss/operators.h"

namespace postops {
namespace {

using Optional = const std::optional<at::Tensor>&;

// Unlike an exported graph, a compiled one may take its stand-ins where the real tensors would go.
at::Tensor run_loss(const at::Tensor& input, const at::Tensor& linear_weight,
                    const at::Tensor& bias, const Criterion& criterion, Encoded encoded,
                    at::TensorList operands, bool is_compiled) {
  const at::Tensor& target = criterion.target;
  LinearLoss loss{{input, linear_weight, bias},
                  product_dtype(criterion.op(), input, linear_weight, bias),
                  encoded,
                  criterion};
  std::vector<at::Tensor>& tensors = loss.tensors;
  tensors.insert(tensors.end(), operands.begin(), operands.end());
  check_linear_loss(loss);

  const auto suits_chunks = [&](const at::Tensor& tensor) {
    return !tensor.defined() || is_ordinary(tensor) ||
           (is_compiled && is_stand_in(tensor) && engine_for(tensor.device().type()));
  };
  const bool runs_in_chunks = std::all_of(tensors.begin(), tensors.end(), suits_chunks) &&
                              suits_chunks(target) && suits_chunks(loss.criterion.class_weight) &&
                              !in_func_transform();
  const ChainBuilder chain = chain_for_blocks(loss.chain, operands, loss.dtype);
  loss.chain = chain.encoded();
  std::copy(chain.operands.begin(), chain.operands.end(), tensors.begin() + kFirstLossOperand);
  tensors[kInput] = input.reshape_symint({target.sym_numel(), input.sym_size(-1)});
  loss.criterion.target = target.flatten();
  return runs_in_chunks ? differentiable_linear_loss(loss) : plain_linear_loss(loss);
}

template <bool kIsCompiled>
at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& linear_weight,
                                const at::Tensor& target, Optional linear_bias, Optional weight,
                                int64_t reduction, int64_t ignore_index, double label_smoothing,
                                at::IntArrayRef codes, at::ArrayRef<double> numbers,
                                at::TensorList operands) {
  const Criterion criterion{target, or_undefined(weight), reduction, ignore_index, label_smoothing};
  const at::Tensor loss = run_loss(input, linear_weight, or_undefined(linear_bias), criterion,
                                   {codes, numbers}, operands, kIsCompiled);
  return reduction == at::Reduction::None ? loss.view_as(target) : loss;
}

template <bool kIsCompiled>
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> linear_log_probs(
    const at::Tensor& input, const at::Tensor& linear_weight, const at::Tensor& target,
    Optional linear_bias, int64_t ignore_index, at::IntArrayRef codes, at::ArrayRef<double> numbers,
    at::TensorList operands) {
  constexpr int64_t kFields = 1 << kLogProb | 1 << kLogSumExp | 1 << kEntropy | kArgmaxBits;
  const Criterion criterion{target, {}, at::Reduction::None, ignore_index, 0, kFields};
  const std::vector<at::Tensor> fields =
      criterion.split(run_loss(input, linear_weight, or_undefined(linear_bias), criterion,
                               {codes, numbers}, operands, kIsCompiled));
  return {fields[0].view_as(target), fields[1].view_as(target), fields[2].view_as(target),
          fields[3].view_as(target)};
}

void register_losses(torch::Library& library) {
  library.impl("linear_cross_entropy", TORCH_FN(linear_cross_entropy<false>));
  library.impl("_compiled_linear_cross_entropy", TORCH_FN(linear_cross_entropy<true>));
  library.impl("linear_log_probs", TORCH_FN(linear_log_probs<false>));
  library.impl("_compiled_linear_log_probs", TORCH_FN(linear_log_probs<true>));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_postops, m) {
  for (const std::string name : {"linear_cross_entropy", "_compiled_linear_cross_entropy"}) {
    m.def((name + "(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias, "
                  "Tensor? weight, int "
                  "reduction, int ignore_index, float label_smoothing, int[] codes, float[] "
                  "numbers, Tensor[] "
                  "operands) -> Tensor")
              .c_str(),
          {at::Tag::pt2_compliant_tag});
  }
  for (const std::string name : {"linear_log_probs", "_compiled_linear_log_probs"}) {
    m.def((name + "(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias, "
                  "int ignore_index, int[] codes, float[] numbers, Tensor[] operands) "
                  "-> (Tensor, Tensor, Tensor, Tensor)")
              .c_str(),
          {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(torch_postops, CompositeImplicitAutograd, m) { register_losses(m); }
TORCH_LIBRARY_IMPL(torch_postops, FuncTorchBatchedDecomposition, m) { register_losses(m); }

}  // namespace postops
