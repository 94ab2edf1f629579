#include "ops/attention/attention_node.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/autograd.h>

#include "base/tensor_checks.h"
#include "compat/autograd_internals.h"
#include "ops/attention/threads.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/find_operator.h"
#include "ops/chain/passes/planner.h"
#include "ops/chain/passes/private_calls.h"
#include "ops/chain/plain/plain.h"
#include "ops/dropout/eager_masks.h"

namespace postops {
namespace {

// All that forward and backward read. The first four may get gradients.
struct Tensors {
  at::Tensor query, key, value, mask;
  at::Tensor result = {}, statistics = {}, kept = {};
  at::Tensor operands = {};  // of the chain, with a row for each and a column for each head

  variable_list as_list() const {
    return {query, key, value, mask, result, statistics, kept, operands};
  }
};

struct Options {
  double scale, dropout_p;
  bool is_causal;
  Chain chain;
};

cpu::Heads heads_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const auto stride = [&](int64_t dim) {
    return tensor.dim() >= -dim && tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
  };
  // Asking for a mutable pointer would copy a copy-on-write tensor that is only read.
  return {const_cast<void*>(tensor.const_data_ptr()),
          tensor.scalar_type() == at::kBool ? DType::u8 : dtype_of(tensor.scalar_type()),
          stride(-4), stride(-3), stride(-2)};
}

cpu::Attention for_kernels(const Tensors& t, const Options& options) {
  cpu::Attention a{t.query.dim() == 4 ? t.query.size(0) : 1,
                   t.query.size(-3),
                   t.key.size(-3),
                   t.query.size(-2),
                   t.key.size(-2),
                   t.query.size(-1),
                   t.value.size(-1),
                   heads_of(t.query),
                   heads_of(t.key),
                   heads_of(t.value),
                   heads_of(t.mask),
                   heads_of(t.result),
                   float(options.scale),
                   options.is_causal,
                   t.statistics.data_ptr<float>()};
  if (t.kept.defined())
    a.kept = t.kept.const_data_ptr<uint8_t>(), a.kept_scale = 1 / float(1 - options.dropout_p);
  for (const Step& step : options.chain) {
    const float* operands = step.operand == kNone
                                ? nullptr
                                : t.operands.const_data_ptr<float>() + step.operand * a.heads;
    a.steps[a.step_count++] = {step.code, float(step.first.real), float(step.second.real),
                               operands};
  }
  return a;
}

at::DimVector with_last_size(at::IntArrayRef sizes, int64_t last) {
  at::DimVector result(sizes);
  result.back() = last;
  return result;
}

// Laid out like a tensor whose last dimension is contiguous, but dense.
at::Tensor fresh_in_order_of(const at::Tensor& like, at::IntArrayRef sizes) {
  at::DimVector order = fresh_order(like);
  order.erase(std::find(order.begin(), order.end(), like.dim() - 1));
  order.push_back(like.dim() - 1);
  return fresh_in_order(c10::fromIntArrayRefSlow(sizes), 0, order, like.options());
}

// In PyTorch's operators, for higher derivatives. It holds all the scores.
at::Tensor plain_attention(const Tensors& t, const Options& options) {
  const auto for_each_head = [&](const at::Tensor& shared) {
    return shared.to(at::kFloat).repeat_interleave(t.query.size(-3) / shared.size(-3), -3);
  };
  at::Tensor scores = (t.query.to(at::kFloat) * options.scale).matmul(for_each_head(t.key).mT());
  for (const Step& step : options.chain) {
    scores = plain_step(
        step, scores,
        step.operand == kNone ? at::Tensor() : t.operands[step.operand].view({-1, 1, 1}));
  }
  if (t.mask.defined())
    scores = t.mask.is_floating_point() ? scores + t.mask : scores.masked_fill(~t.mask, -INFINITY);
  if (options.is_causal)
    scores = scores.masked_fill(at::ones({scores.size(-2), scores.size(-1)}, at::kBool).triu(1),
                                -INFINITY);
  at::Tensor weights = safe_softmax(scores);
  if (t.kept.defined()) {
    const at::Tensor bits =
        t.kept.unsqueeze(1).bitwise_right_shift(at::arange(8, at::kByte)).bitwise_and(1);
    weights = weights * bits.flatten().narrow(0, 0, weights.numel()).view(weights.sizes()) /
              (1 - options.dropout_p);
  }
  return weights.matmul(for_each_head(t.value)).to(t.query.scalar_type());
}

using Needs = std::array<bool, 4>;

variable_list plain_gradients(Tensors t, const Options& options, const at::Tensor& grad,
                              Needs needs) {
  const bool creates_graph = at::GradMode::is_enabled();
  const at::AutoGradMode records(true);
  variable_list variables, grads(needs.size());
  at::Tensor* const inputs[] = {&t.query, &t.key, &t.value, &t.mask};
  for (size_t i = 0; i < needs.size(); ++i) {
    // The view tells two arguments apart that are one tensor.
    if (needs[i]) variables.push_back(*inputs[i] = inputs[i]->view_as(*inputs[i]));
  }
  variables = torch::autograd::grad({plain_attention(t, options)}, variables, {grad}, creates_graph,
                                    creates_graph);
  for (size_t i = 0, next = 0; i < needs.size(); ++i) {
    if (needs[i]) grads[i] = variables[next++];
  }
  return grads;
}

variable_list kernel_gradients(const Tensors& t, const Options& options, const at::Tensor& grad,
                               Needs needs) {
  RECORD_USER_SCOPE("torch_postops::attention_backward");
  const auto like = [](bool is_needed, const at::Tensor& tensor) {
    return is_needed ? fresh_in_order_of(tensor, tensor.sizes()) : at::Tensor();
  };
  variable_list grads{like(needs[0], t.query), like(needs[1], t.key), like(needs[2], t.value), {}};
  if (needs[3]) {
    at::DimVector sizes(t.mask.sizes());
    sizes.end()[-2] = t.query.size(-2);
    grads[3] = at::zeros(sizes, at::kFloat);
  }
  cpu::attend_backward(for_kernels(t, options),
                       {heads_of(grad), heads_of(grads[0]), heads_of(grads[1]), heads_of(grads[2]),
                        heads_of(grads[3])});
  if (needs[3]) grads[3] = grads[3].sum_to_size(t.mask.sizes()).to(t.mask.scalar_type());
  return grads;
}

// A saved-tensor hook may hand back anything.
std::vector<int64_t> description_of(const variable_list& tensors) {
  std::vector<int64_t> description;
  for (const at::Tensor& tensor : tensors) {
    description.push_back(tensor.defined() ? int64_t(tensor.scalar_type()) : -1);
    if (tensor.defined())
      description.insert(description.end(), tensor.sizes().begin(), tensor.sizes().end());
  }
  return description;
}

struct Recorded {
  const Tensors& tensors;
  const Options& options;
  Encoded chain;
  bool copies_result;
};

// The result has been computed already.
struct FusedAttention : torch::autograd::Function<FusedAttention> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor&, const at::Tensor&,
                            const at::Tensor&, const std::optional<at::Tensor>&,
                            const Recorded* call) {
    ctx->set_materialize_grads(false);
    Tensors saved = call->tensors;
    if (call->copies_result) saved.result = saved.result.clone();
    ctx->save_for_backward(saved.as_list());
    auto& notes = ctx->saved_data;
    notes["description"] = description_of(saved.as_list());
    notes["numbers"] = std::vector{call->options.scale, call->options.dropout_p},
    notes["is_causal"] = call->options.is_causal;
    notes["chain_codes"] = call->chain.codes, notes["chain_numbers"] = call->chain.numbers;
    return call->tensors.result;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    at::Tensor grad = output_grads[0];
    if (!grad.defined()) return variable_list(5);
    const NoAutocast no_autocast;
    auto& notes = ctx->saved_data;
    variable_list saved = ctx->get_saved_variables();
    TORCH_CHECK_VALUE(description_of(saved) == notes["description"].toIntVector(),
                      "scaled_dot_product_attention: an unpack hook must restore the dtype and "
                      "shape that were packed");
    const auto is_usual = [](const at::Tensor& t) {
      return !t.defined() || (is_ordinary(t) && t.is_cpu() && is_strided(t));
    };
    const bool is_on_kernels = !at::GradMode::is_enabled() && !operators_are_watched() &&
                               is_usual(grad) && std::all_of(saved.begin(), saved.end(), is_usual);
    for (size_t i = 0; is_on_kernels && i < saved.size(); ++i) {
      if (!saved[i].defined()) continue;
      check_backed("scaled_dot_product_attention", saved[i]);
      if (i > 4 || saved[i].stride(-1) != 1) saved[i] = saved[i].contiguous();
    }
    const Tensors tensors{saved[0], saved[1], saved[2], saved[3],
                          saved[4], saved[5], saved[6], saved[7]};
    const std::vector<double> numbers = notes["numbers"].toDoubleVector();
    const Options options{
        numbers[0], numbers[1], notes["is_causal"].toBool(),
        decode("scaled_dot_product_attention",
               {notes["chain_codes"].toIntVector(), notes["chain_numbers"].toDoubleVector()},
               tensors.operands.defined() ? tensors.operands.size(0) : 0)};
    const Needs needs{ctx->needs_input_grad(0), ctx->needs_input_grad(1), ctx->needs_input_grad(2),
                      tensors.mask.defined() && ctx->needs_input_grad(3)};
    if (is_on_kernels && grad.stride(-1) != 1) grad = grad.contiguous();
    variable_list grads = is_on_kernels ? kernel_gradients(tensors, options, grad, needs)
                                        : plain_gradients(tensors, options, grad, needs);
    grads.emplace_back();  // for `call`
    return grads;
  }
};

at::Tensor for_each_head(at::TensorList operands, int64_t heads) {
  if (operands.empty()) return {};
  std::vector<at::Tensor> rows;
  for (const at::Tensor& operand : operands)
    rows.push_back(operand.to(at::kFloat).flatten().expand(heads));
  return at::stack(rows);
}

bool has_a_score_above(const at::Tensor& statistics, double least) {
  const float* numbers = statistics.const_data_ptr<float>();
  for (int64_t i = 0; i < statistics.numel(); i += 2) {
    if (!(numbers[i] > least && numbers[i] < INFINITY)) return false;
  }
  return true;
}

}  // namespace

at::Tensor without_repeats(at::Tensor tensor) {
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1 && !tensor.requires_grad())
      tensor = tensor.narrow(d, 0, 1);
  }
  return tensor;
}

at::Tensor run_attention(const AttentionArguments& a, const Chain& chain, AttentionResult result) {
  RECORD_USER_SCOPE("torch_postops::attention");
  const Options options{a.scale.value_or(1 / std::sqrt(double(a.query.size(-1)))), a.dropout_p,
                        a.is_causal, chain};
  Tensors t{a.query, a.key, a.value, a.mask};
  {
    const Unwatched unwatched;
    const at::NoGradGuard no_grad;
    const at::DimVector sizes = with_last_size(a.query.sizes(), a.value.size(-1));
    t.result = result.is_contiguous ? at::empty(sizes, a.query.options())
                                    : fresh_in_order_of(a.query, sizes);
    t.statistics = at::empty(with_last_size(sizes, 2), at::kFloat);
    t.operands = for_each_head(a.chain.operands, a.query.size(-3));
    at::Generator generator = default_cpu_generator();
    const bool may_undo = a.dropout_p > 0 && a.least_largest_score;
    const at::Tensor state = may_undo ? generator.get_state() : at::Tensor();
    if (a.dropout_p > 0)
      t.kept = eagers_keep_bits(t.statistics.numel() / 2 * a.key.size(-2), a.dropout_p);
    cpu::attend(for_kernels(t, options));
    if (a.least_largest_score && !has_a_score_above(t.statistics, *a.least_largest_score)) {
      if (may_undo) generator.set_state(state);
      return {};
    }
  }
  if (!needs_grad(a.query, {a.key, a.value, a.mask})) return t.result;
  const Recorded call{t, options, a.chain.encoded(), result.is_copied};
  return FusedAttention::apply(a.query, a.key, a.value, if_defined(a.mask), &call);
}

}  // namespace postops
