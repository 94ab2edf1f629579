#include "ops/loss/chunks.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/stack.h>
#include <ATen/record_function.h>

#include "base/switches.h"
#include "compat/internals.h"
#include "kernels/common/engine.h"
#include "kernels/cpu/thresholds.h"
#include "ops/loss/logit_chain.h"
#include "ops/product/aligned.h"
#include "ops/product/run.h"

namespace postops {
namespace {

// Each chunk reads the weight and adds to its gradient, which a GPU hides only behind many rows.
constexpr int64_t kFewestGpuRows = 2048;
constexpr int64_t kFewestGpuLogits = 64 << 20;

// The size of the fewest equal pieces of at most `most`.
int64_t evenly(int64_t total, int64_t most) {
  return std::max<int64_t>(at::ceil_div(total, std::max<int64_t>(at::ceil_div(total, most), 1)), 1);
}

// `weight` has the product's dtype.
bool runs_on_own_products(const LinearLoss& loss, const at::Tensor& weight, int64_t rows,
                          bool is_trained) {
  if (on_gpu(weight.device()) || !products_take(loss.dtype)) return false;
  if (!loss.may_use_own_products || float32_is_lowered(/*for_convolutions=*/false)) return false;
  const at::Tensor input = loss.tensors[kInput].slice(0, 0, rows).to(loss.dtype);
  const auto shape = ProductShape::of_linear(input, weight, {}, /*weight_is_transposed=*/false);
  return shape && (!switches.products_must_pay || shape->pays(input, weight, is_trained));
}

class Chunks {
 public:
  Chunks(const LinearLoss& loss, int64_t wanted)
      : loss_(loss),
        classes_(loss.tensors[kLinearWeight].size(0)),
        is_on_cpu_(!on_gpu(loss.tensors[kInput].device())),
        is_trained_(wanted != 0),
        chain_(loss.chain, loss.operands(), loss.dtype, wanted >> kFirstLossOperand),
        targets_(loss.criterion, classes_, chain_.computed()),
        weight_(loss.tensors[kLinearWeight].to(loss.dtype)) {
    const std::vector<at::Tensor> results = results_of_chunks(loss, wanted & 7);
    auto next = results.begin() + 1;
    for (int i = 0; i < kFirstLossOperand; ++i) {
      if (wanted >> i & 1) grads_[i] = *next++;
    }
    if (loss.tensors[kLinearBias].defined())
      bias_ = loss.tensors[kLinearBias].to(loss.dtype).contiguous();
    // Asking which rows count would make a GPU synchronise.
    if (is_on_cpu_) counted_rows_ = targets_.labels().ge(0).nonzero().squeeze(1);
    rows_ = (is_on_cpu_ ? counted_rows_ : targets_.labels()).numel();
    plan();
  }

  std::vector<at::Tensor> run(const at::Tensor& grad) {
    const at::Tensor losses = targets_.empty_losses().zero_();
    // The first chunk overwrites the weight's gradient, and a GPU writes every row of the input's.
    const bool is_overwritten[] = {!is_on_cpu_, rows_ > 0, false};
    for (int i = 0; i < kFirstLossOperand; ++i) {
      if (grads_[i].defined() && !is_overwritten[i]) grads_[i].zero_();
    }
    for (first_row_ = 0; first_row_ < rows_; first_row_ += chunk_rows_) {
      const Targets::Subset subset{first_row_, is_on_cpu_ ? chunk_of(counted_rows_) : at::Tensor()};
      const at::Tensor input = rows_of(loss_.tensors[kInput]).to(loss_.dtype).contiguous();
      const at::Tensor labels = rows_of(targets_.labels());
      const at::Tensor moments = measure(input, labels);
      targets_.put_losses(moments, subset, losses);
      if (is_trained_) differentiate(input, labels, targets_.slopes(moments, subset, grad));
    }
    std::vector<at::Tensor> results{targets_.reduced(losses)};
    const auto is_wanted = std::mem_fn(&at::Tensor::defined);
    std::copy_if(std::begin(grads_), std::end(grads_), std::back_inserter(results), is_wanted);
    std::copy_if(chain_.operand_grads().begin(), chain_.operand_grads().end(),
                 std::back_inserter(results), is_wanted);
    return results;
  }

 private:
  int64_t gpu_chunk_rows() const {
    return switches.gpu_chunk_rows.value_or(std::max(kFewestGpuLogits / classes_, kFewestGpuRows));
  }

  // On the CPU, a chunk is cut into blocks of classes that stay in the cache.
  void plan() {
    const int64_t most_rows = is_on_cpu_ ? std::clamp(cpu::kLogitsInABlock / classes_,
                                                      cpu::kLossChunkRows, cpu::kLongestPlainSum)
                                         : gpu_chunk_rows();
    // The products work on whole groups of rows.
    const int64_t even =
        at::round_up<int64_t>(evenly(rows_, most_rows), is_on_cpu_ ? 2 * cpu::kSliverRows : 8);
    chunk_rows_ = std::min({even, most_rows, std::max<int64_t>(rows_, 1)});
    block_classes_ = classes_;
    if (is_on_cpu_) {
      const int64_t most = std::min(cpu::kLogitsInABlock / most_rows, cpu::kLongestPlainSum);
      block_classes_ = std::min(at::round_up<int64_t>(evenly(classes_, most), 64), classes_);
    }
    // Without gradients, every block can use the same memory.
    memory_ =
        at::empty({chunk_rows_ * aligned_row(weight_, is_trained_ ? classes_ : block_classes_)},
                  weight_.options());
    if (targets_.smoothing().defined() && block_classes_ < classes_) {
      std::vector<at::Tensor> sums = targets_.smoothing().split(block_classes_);
      for (at::Tensor& sum : sums) sum = sum.sum();
      smoothing_sums_ = at::stack(sums);
    }
    has_own_products_ = runs_on_own_products(loss_, weight_, chunk_rows_, is_trained_);
  }

  at::Tensor chunk_of(const at::Tensor& all) const {
    return all.slice(0, first_row_, first_row_ + chunk_rows_);
  }

  at::Tensor rows_of(const at::Tensor& all) const {
    return is_on_cpu_ ? all.index_select(0, chunk_of(counted_rows_)) : chunk_of(all);
  }

  struct Block {
    at::Tensor logits;  // of the shape [rows, classes]
    BlockTargets targets;

    at::Tensor classes_of(const at::Tensor& all) const {
      return all.defined() ? all.narrow(0, targets.first_class, logits.size(1)) : all;
    }

    // Calls function(part) for the classes of each product.
    template <class Function>
    void for_each_product(Function function) const {
      const int64_t most = aligned_classes(logits, logits.size(1));
      if (most == logits.size(1)) return function(*this);
      function(Block{logits.slice(1, 0, most), {{}, {}, targets.first_class}});
      function(Block{logits.slice(1, most), {{}, {}, targets.first_class + most}});
    }
  };

  template <class Function>
  void for_each_block(const at::Tensor& labels, Function function) const {
    const int64_t rows = labels.numel();
    for (int64_t first = 0; first < classes_; first += block_classes_) {
      const int64_t count = std::min(block_classes_, classes_ - first);
      Block block{memory_.as_strided({rows, count}, {aligned_row(weight_, count), 1},
                                     is_trained_ ? first * rows : 0),
                  {labels, {}, first}};
      block.targets.smoothing = block.classes_of(targets_.smoothing());
      function(block);
    }
  }

  at::Tensor measure(const at::Tensor& input, const at::Tensor& labels) const {
    const at::Tensor parts = at::empty(
        {at::ceil_div(classes_, block_classes_), loss_.criterion.moment_lines(), labels.numel()},
        input.options().dtype(chain_.computed()));
    for_each_block(labels, [&](const Block& block) {
      block.for_each_product([&](const Block& part) {
        multiply(part.logits, input, part.classes_of(weight_).t(), /*adds=*/false,
                 part.classes_of(bias_));
      });
      chain_.measure(block.logits.unsqueeze(2), block.targets,
                     parts[block.targets.first_class / block_classes_]);
    });
    return merged_moments(parts, smoothing_sums_);
  }

  void differentiate(const at::Tensor& input, const at::Tensor& labels, const at::Tensor& slopes) {
    const at::Tensor &of_input = grads_[kInput], &of_bias = grads_[kLinearBias];
    at::Tensor of_chunk;
    if (of_input.defined()) {
      of_chunk = is_on_cpu_ ? of_input.new_empty(input.sizes()) : chunk_of(of_input);
    }
    for_each_block(labels, [&](const Block& block) {
      const at::Tensor logits = block.logits.unsqueeze(2);
      const at::Tensor grad =
          chain_.differentiate(logits, block.targets, slopes, logits).squeeze(2);
      Block{grad, block.targets}.for_each_product([&](const Block& part) {
        if (of_chunk.defined()) {
          multiply(of_chunk, part.logits, part.classes_of(weight_),
                   /*adds=*/part.targets.first_class > 0);
        }
        if (const at::Tensor& total = grads_[kLinearWeight]; total.defined()) {
          multiply(part.classes_of(total), part.logits.t(), input, /*adds=*/first_row_ > 0);
        }
      });
      if (of_bias.defined())
        block.classes_of(of_bias).add_(grad.sum(0, false, of_bias.scalar_type()));
    });
    if (of_chunk.defined() && is_on_cpu_)
      of_input.index_copy_(0, chunk_of(counted_rows_), of_chunk);
  }

  // The result may be wider than the factors.
  void multiply(at::Tensor result, const at::Tensor& left, const at::Tensor& right, bool adds,
                const at::Tensor& bias = {}) const {
    const at::ScalarType dtype = result.scalar_type();
    if (has_own_products_ && result.is_contiguous()) {
      run::matrix_product(left, right, bias, result, adds);
    } else if (bias.defined()) {
      at::addmm_out(result, bias, left, right);
    } else if (left.scalar_type() == dtype) {
      result.addmm_(left, right, /*beta=*/int(adds));
    } else if (!is_on_cpu_) {
      at::addmm_out(result, result, left, right, dtype, /*beta=*/int(adds));
    } else if (left.scalar_type() == at::kBFloat16) {
      adds ? result.add_(left.mm(right)) : result.copy_(left.mm(right));
    } else {
      // In float16, a part of a sum could underflow or overflow where the whole does not.
      result.addmm_(left.to(dtype), right.to(dtype), /*beta=*/int(adds));
    }
  }

  const LinearLoss& loss_;
  const int64_t classes_;
  const bool is_on_cpu_, is_trained_;
  LogitChain chain_;
  const Targets targets_;
  at::Tensor weight_, bias_, grads_[kFirstLossOperand];
  at::Tensor counted_rows_, memory_, smoothing_sums_;
  int64_t rows_, chunk_rows_, block_classes_, first_row_ = 0;
  bool has_own_products_ = false;
};

}  // namespace

bool second_product_pays(const LinearLoss& loss) {
  const at::Tensor& weight = loss.tensors[kLinearWeight];
  // With PyTorch's products, such a loss runs at 0.5 to 0.9 of eager's speed on a CPU.
  const BelowAutograd below;
  return weight.scalar_type() == loss.dtype &&
         runs_on_own_products(loss, weight, cpu::kLossChunkRows, /*is_trained=*/true);
}

std::vector<at::Tensor> results_of_chunks(const LinearLoss& loss, int64_t wanted) {
  const at::Tensor& target = loss.criterion.target;
  const Dtypes dtypes(decode(kLossOp, loss.chain, loss.operands().size()), loss.dtype);
  std::vector<at::Tensor> results{
      at::empty_symint(loss.criterion.loss_sizes(), target.options().dtype(dtypes.computed))};
  for (size_t i = 0; i < loss.tensors.size(); ++i) {
    if (!(wanted >> i & 1)) continue;
    const at::ScalarType dtype =
        i < kFirstLossOperand ? computed_type(loss.dtype) : dtypes.computed;
    // Autograd would copy a weight's gradient that has another layout than the weight.
    const auto format =
        i == kLinearWeight ? at::MemoryFormat::Preserve : at::MemoryFormat::Contiguous;
    results.push_back(at::empty_like(loss.tensors[i], dtype, format));
  }
  return results;
}

std::vector<at::Tensor> run_in_chunks(const LinearLoss& loss, const at::Tensor& grad,
                                      int64_t wanted) {
  RECORD_USER_SCOPE(std::string("torch_postops::") + loss.criterion.op());
  const BelowAutograd below;
  const NoAutocast no_autocast;
  return Chunks(loss, wanted).run(grad);
}

}  // namespace postops
