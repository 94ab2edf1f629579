#include "ops/loss/logits_node.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>
#include <c10/util/strides.h>

#include "compat/internals.h"
#include "kernels/cpu/thresholds.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/autograd/twin.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/allocation.h"
#include "ops/loss/logit_chain.h"
#include "ops/loss/plain_gradients.h"
#include "ops/product/aligned.h"

namespace postops {
namespace {

// A chain needs memory for a block. Each block costs a GPU some launches.
constexpr int64_t kGpuBlocks = 8;

// Those of a contiguous tensor, except that each row starts at an aligned address.
at::DimVector padded_strides(const at::Tensor& logits) {
  at::DimVector sizes(logits.sizes());
  sizes.back() = aligned_row(logits, sizes.back());
  return c10::contiguous_strides(sizes);
}

bool suits_blocks(const at::Tensor& logits, int64_t class_dim) {
  return logits.is_contiguous() || logits.movedim(class_dim, -1).is_contiguous() ||
         (class_dim == logits.dim() - 1 && logits.strides().equals(padded_strides(logits)));
}

// A view of the shape [outer, classes, inner].
at::Tensor as_one_block(const at::Tensor& logits, int64_t class_dim) {
  const int64_t classes = logits.size(class_dim);
  if (!logits.is_contiguous()) return logits.movedim(class_dim, -1).view({-1, classes, 1});
  return logits.view({-1, classes, c10::multiply_integers(logits.sizes().slice(class_dim + 1))});
}

// Consecutive rows: whole images, or a part of one.
struct Rows {
  int64_t outer, outer_count, inner, inner_count, first;

  at::Tensor of_logits(const at::Tensor& whole) const {
    return whole.narrow(0, outer, outer_count).narrow(2, inner, inner_count);
  }
  at::Tensor of_numbers(const at::Tensor& all) const {
    return all.narrow(-1, first, outer_count * inner_count);
  }
};

template <class Function>
void for_each_block(const at::Tensor& whole, bool needs_memory, Function function) {
  const int64_t outer = whole.size(0), inner = whole.size(2);
  const int64_t elements = !needs_memory ? whole.numel()
                           : on_gpu(whole.device())
                               ? whole.numel() / kGpuBlocks
                               : std::min(cpu::kLogitsInABlock, whole.numel() / 4);
  const int64_t rows = at::ceil_div(std::max<int64_t>(elements, 1), whole.size(1));
  const int64_t images = std::max<int64_t>(rows / inner, 1), width = std::min(rows, inner);
  for (int64_t o = 0; o < outer; o += images) {
    for (int64_t i = 0; i < inner; i += width) {
      function(Rows{o, std::min(images, outer - o), i, std::min(width, inner - i), o * inner + i});
    }
  }
}

// Returns the loss and the rows' moments. `copy` is as for measure_softmax().
std::pair<at::Tensor, at::Tensor> measure(const at::Tensor& logits, int64_t class_dim,
                                          const ChainBuilder& steps, const Criterion& criterion,
                                          const at::Tensor& copy = {}) {
  RECORD_USER_SCOPE("torch_postops::cross_entropy");
  const BelowAutograd below;
  const NoAutocast no_autocast;
  const LogitChain chain(steps.encoded(), steps.operands, logits.scalar_type());
  const at::Tensor whole = as_one_block(logits, class_dim);
  const Targets targets(criterion, whole.size(1), chain.computed());
  const at::Tensor moments = at::empty({criterion.moment_lines(), criterion.target.numel()},
                                       logits.options().dtype(chain.computed()));
  for_each_block(whole, !chain.is_empty(), [&](const Rows& rows) {
    chain.measure(rows.of_logits(whole), {rows.of_numbers(targets.labels()), targets.smoothing()},
                  rows.of_numbers(moments), copy.defined() ? as_one_block(copy, class_dim) : copy);
  });
  const at::Tensor losses = targets.empty_losses();
  targets.put_losses(moments, {}, losses);
  return {targets.reduced(losses), moments};
}

// What the node saves, in this order. The chain's operands follow.
enum Saved { kLogits, kTarget, kClassWeight, kKeptMoments, kFirstOperand };

// The inputs are the logits and the operands. Given a `source`, forward fills the logits from that.
struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& logits, at::TensorList operands,
                            int64_t class_dim, const ChainBuilder* chain,
                            const Criterion* criterion, const at::Tensor* source) {
    ctx->set_materialize_grads(false);
    const auto [loss, moments] = source ? measure(*source, class_dim, *chain, *criterion, logits)
                                        : measure(logits, class_dim, *chain, *criterion);
    variable_list saved{logits, criterion->target, criterion->class_weight,
                        moments.narrow(0, 0, criterion->moment_lines_for_backward()).clone()};
    saved.insert(saved.end(), operands.begin(), operands.end());
    ctx->save_for_backward(std::move(saved));
    ctx->saved_data["criterion"] = criterion->pack();
    ctx->saved_data["codes"] = chain->encoded().codes;
    ctx->saved_data["numbers"] = chain->encoded().numbers;
    ctx->saved_data["place"] = std::vector<int64_t>{class_dim, logits.size(class_dim)};
    return loss;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    const variable_list saved = ctx->get_saved_variables();
    if (!output_grads[0].defined()) return variable_list(saved.size() - kFirstOperand + 5);
    const bool may_overwrite = is_left_to_this_node(saved[kLogits]);
    const at::TensorList operands = at::TensorList(saved).slice(kFirstOperand);
    const at::DimVector codes = ctx->saved_data["codes"].toDimVector();
    const std::vector<double> numbers = ctx->saved_data["numbers"].toDoubleVector();
    const at::DimVector place = ctx->saved_data["place"].toDimVector();
    const Criterion criterion =
        Criterion::unpack(ctx->saved_data["criterion"], saved[kTarget], saved[kClassWeight]);
    int64_t wanted = 0;
    for (size_t i = 0; i <= operands.size(); ++i) wanted |= int64_t(ctx->needs_input_grad(i)) << i;

    variable_list grads;
    if (backward_is_ordinary(output_grads[0], saved) && !operators_are_watched()) {
      check_saved(saved, {codes, numbers}, place[0], place[1],
                  criterion.moment_lines_for_backward());
      grads = differentiate(saved, place[0], {codes, numbers}, criterion, output_grads[0], wanted,
                            may_overwrite);
    } else {
      const auto loss = [&](at::TensorList inputs) {
        const at::Tensor rows = inputs[0].movedim(place[0], -1).reshape({-1, place[1]});
        return criterion.plain(plain_logit_chain(rows, {codes, numbers}, inputs.slice(1)),
                               /*clears_ignored=*/true);
      };
      variable_list inputs{saved[kLogits]};
      inputs.insert(inputs.end(), operands.begin(), operands.end());
      grads = plain_loss_gradients(loss, std::move(inputs), wanted, output_grads[0]);
    }
    grads.resize(grads.size() + 4);  // for the other arguments
    return grads;
  }

 private:
  // Saved-tensor hooks may hand back anything.
  static void check_saved(const variable_list& saved, Encoded encoded, int64_t class_dim,
                          int64_t classes, int64_t moments) {
    constexpr const char* kOp = "cross_entropy";
    const at::Tensor &logits = saved[kLogits], &target = saved[kTarget];
    const at::TensorList operands = at::TensorList(saved).slice(kFirstOperand);
    const auto lies_with_logits = [&](const at::Tensor& t, at::IntArrayRef sizes) {
      return t.device() == logits.device() && t.layout() == at::kStrided && t.sizes() == sizes;
    };
    check_input(kOp, logits);
    const int64_t rows = logits.numel() / classes;
    TORCH_CHECK_VALUE(
        logits.is_floating_point() && logits.dim() > class_dim &&
            logits.size(class_dim) == classes && target.scalar_type() == at::kLong &&
            lies_with_logits(target, {rows}) &&
            lies_with_logits(saved[kKeptMoments], {moments, rows}) &&
            (!saved[kClassWeight].defined() || lies_with_logits(saved[kClassWeight], {classes})),
        kOp, ": an unpack hook must restore the dtype, shape and device that were packed");
    for (const at::Tensor& tensor : saved) {
      if (tensor.defined()) check_backed(kOp, tensor);
    }
    if (encoded.codes.empty()) return;
    check_chain(kOp, decode(kOp, encoded, operands.size()), logits.movedim(class_dim, 1), operands);
  }

  static variable_list differentiate(const variable_list& saved, int64_t class_dim, Encoded encoded,
                                     const Criterion& criterion, const at::Tensor& loss_grad,
                                     int64_t wanted, bool may_overwrite) {
    RECORD_USER_SCOPE("torch_postops::cross_entropy_backward");
    const BelowAutograd below;
    const NoAutocast no_autocast;
    at::Tensor logits = without_graph(saved[kLogits]);
    if (!suits_blocks(logits, class_dim)) logits = logits.contiguous(), may_overwrite = true;
    // Should this backward fail, another must not take the gradient for the logits.
    if (may_overwrite) bump_version(logits);
    const at::Tensor grad = may_overwrite ? logits : fresh_like(logits);

    LogitChain chain(encoded, at::TensorList(saved).slice(kFirstOperand), logits.scalar_type(),
                     wanted >> 1);
    const at::Tensor whole = as_one_block(logits, class_dim),
                     whole_grad = as_one_block(grad, class_dim);
    const Targets targets(criterion, whole.size(1), chain.computed());
    const at::Tensor slopes =
        targets.slopes(saved[kKeptMoments].to(chain.computed()).contiguous(), {}, loss_grad);
    for_each_block(whole, !chain.is_empty(), [&](const Rows& rows) {
      const at::Tensor spare = rows.of_logits(whole_grad);
      const at::Tensor block = chain.differentiate(
          rows.of_logits(whole), {rows.of_numbers(targets.labels()), targets.smoothing()},
          rows.of_numbers(slopes), spare);
      if (!block.is_same(spare)) spare.copy_(block);
    });
    variable_list grads{wanted & 1 ? grad : at::Tensor()};
    grads.insert(grads.end(), chain.operand_grads().begin(), chain.operand_grads().end());
    return grads;
  }
};

// Room for a GPU's copy of the logits, which will hold their gradient.
at::Tensor unfilled_twin_of(const at::Tensor& logits, bool is_padded) {
  const at::Tensor twin =
      is_padded ? at::empty_strided(logits.sizes(), padded_strides(logits), logits.options())
                : fresh_like(logits);
  share_place_in_graph(twin, logits);
  return twin;
}

}  // namespace

at::Tensor loss_of_logits(const at::Tensor& given, int64_t class_dim, LogitsOrigin origin,
                          const ChainBuilder& chain, const Criterion& criterion) {
  const bool is_copy = !suits_blocks(given, class_dim);
  const at::Tensor logits = is_copy ? given.contiguous() : given;
  if (!needs_grad(given, chain.operands)) return measure(logits, class_dim, chain, criterion).first;

  // PyTorch seldom keeps the logits or the operands, so the program is free to change them.
  variable_list operands;
  for (const at::Tensor& operand : chain.operands) operands.push_back(twin_of(operand));
  const auto keeping = [&](const at::Tensor& kept, const at::Tensor* source = nullptr) {
    return CrossEntropy::apply(kept, at::TensorList(operands), class_dim, &chain, &criterion,
                               source);
  };
  if (is_copy) return keeping(logits);
  if (origin.eager_keeps_them) return keeping(alias_of(logits));
  if (!on_gpu(logits.device())) return keeping(lazy_twin_of(logits, origin.is_new));

  // PyTorch would make a GPU's copy-on-write copy on the default stream, so this one is made now.
  const bool kernel_copies = chain.codes.empty() && !operators_are_watched();
  const bool is_padded =
      kernel_copies && class_dim == logits.dim() - 1 && wants_aligned_gradient(logits);
  if (origin.is_private && !is_padded) return keeping(alias_of(logits));
  return kernel_copies ? keeping(unfilled_twin_of(logits, is_padded), &logits)
                       : keeping(twin_of(logits));
}

}  // namespace postops
