#include "norm/composed.h"

#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mean.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/var.h>
#include <ATen/ops/var_mean.h>
#include <c10/core/DeviceGuard.h>

#include "chain/builder.h"
#include "plan/allocation.h"
#include "plan/binding.h"
#include "plan/find_operator.h"
#include "plan/private_calls.h"
#include "plan/run.h"
#include "pytorch/internals.h"

namespace postops::composed {
namespace {

// The most steps and tensors that normalising adds to a pass. A group norm's backward adds its
// mean, scale and bias, two sums and the input.
constexpr size_t kOwnSteps = 4, kOwnViewsOfGroups = 6;

const void* source(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}
void* target(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}
at::Tensor fresh_if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? fresh_like(tensor) : tensor;
}

void append_defined(std::vector<at::Tensor>& list, at::TensorList more) {
  std::copy_if(more.begin(), more.end(), std::back_inserter(list),
               std::mem_fn(&at::Tensor::defined));
}

// An input as cells.
class Cells {
 public:
  Cells(const Norm& norm, const at::Tensor& input)
      : norm_(norm), input_(input), computed_(computed_type(input.scalar_type())) {
    const int64_t rank = input.dim();
    shape_.assign(rank, 1);
    const int64_t begin = norm.kind == NormKind::batch,
                  end = norm.has_rows() ? rank - norm.size : 2;
    for (int64_t d = begin; d < end; ++d) shape_[d] = input.size(d);
    count_ = c10::multiply_integers(shape_);
    parameters_ = norm.has_rows() ? input.numel() / count_ : input.size(1);
    per_statistic_ = norm.kind == NormKind::group ? parameters_ / norm.size : 1;
  }

  std::array<int64_t, 2> table_shape() const {
    return {!norm_.has_rows() ? kCellRows : norm_.kind == NormKind::layer ? 2 : 1, count_};
  }

  // It also moves the running statistics, and fills the copies that are defined.
  at::Tensor measure(const run::RunningStatistics& running, const at::Tensor& weight_copy,
                     const at::Tensor& bias_copy) const {
    const auto [mean, spread] = moments();
    const at::Tensor table = at::empty(table_shape(), input_.options().dtype(computed_));
    const c10::DeviceGuard guard(input_.device());
    engine().start_norm({describe(table, running.mean), source(mean), source(spread),
                         source(norm_.weight), source(norm_.bias), target(weight_copy),
                         target(bias_copy), target(running.mean), target(running.variance),
                         norm_.eps, running.momentum});
    return table;
  }

  // From the input to the chain's input. The mean goes first, so that a large one does not cancel.
  ChainBuilder normalising(const at::Tensor& table) const {
    ChainBuilder steps;
    if (norm_.kind != NormKind::rms) steps.append(Code::sub, 0, 1, row(table, kCellMean));
    steps.append(Code::mul, 0, 0, row(table, norm_.has_rows() ? kInverseDeviation : kCellScale));
    if (norm_.has_rows() && norm_.weight.defined()) steps.append(Code::mul, 0, 0, norm_.weight);
    // A group norm's backward takes a sum at this step. Adding -0.0 changes no value.
    if (norm_.bias.defined() || norm_.kind == NormKind::group) {
      steps.append(Code::add, -0.0, 1, norm_.bias,
                   norm_.has_rows() ? std::nullopt : std::optional(1));
    }
    return steps;
  }

  // The gradients of the input, the weight and the bias, by ATen's kernels. `grad` is that of the
  // chain's input, and is laid out like the input.
  std::array<at::Tensor, 3> gradients(const at::Tensor& table, const at::Tensor& grad) const {
    const bool has_weight = norm_.weight.defined(), has_bias = norm_.bias.defined();
    const at::Tensor inverse_deviation = table[kInverseDeviation];
    at::Tensor of_input, of_weight, of_bias;
    if (norm_.kind == NormKind::batch) {
      std::tie(of_input, of_weight, of_bias) = at::native_batch_norm_backward(
          by_channel(grad), by_channel(input_), if_defined(norm_.weight), {}, {}, table[kCellMean],
          inverse_deviation, /*train=*/true, norm_.eps, {true, has_weight, has_bias});
    } else {
      // These kernels take one dtype.
      const auto like_grad = [&](const at::Tensor& t) {
        return t.defined() ? std::optional(t.flatten().to(grad.scalar_type())) : std::nullopt;
      };
      const at::Tensor rows = by_row(input_).to(grad.scalar_type());
      if (norm_.kind == NormKind::layer) {
        std::tie(of_input, of_weight, of_bias) = at::native_layer_norm_backward(
            by_row(grad), rows, {parameters_}, table[kCellMean].unsqueeze(1),
            inverse_deviation.unsqueeze(1), like_grad(norm_.weight), like_grad(norm_.bias),
            {true, has_weight, has_bias});
      } else {
        std::tie(of_input, of_weight) = rms_norm_backward(
            by_row(grad), rows, inverse_deviation.unsqueeze(1), like_grad(norm_.weight));
      }
    }
    const auto shaped = [](const at::Tensor& gradient, const at::Tensor& like) {
      return like.defined() ? gradient.view_as(like).to(like.scalar_type()) : like;
    };
    return {
        of_input.contiguous().as_strided(input_.sizes(), input_.strides()).to(input_.scalar_type()),
        shaped(of_weight, norm_.weight), shaped(of_bias, norm_.bias)};
  }

  // The same for a group norm, whose pass has left `scaled`, the gradient times the scale, and the
  // `sums` of GroupNormEnd. ATen's kernels would want NCHW, and statistics in 16 bits.
  std::array<at::Tensor, 3> group_gradients(const at::Tensor& table, const at::Tensor& scaled,
                                            const at::Tensor& sums) const {
    const at::Tensor slopes = fresh_like(sums), of_weight = fresh_if_defined(norm_.weight),
                     of_bias = fresh_if_defined(norm_.bias);
    {
      const c10::DeviceGuard guard(input_.device());
      engine().end_group_norm(
          {describe(table, {}), source(sums), target(slopes), target(of_weight), target(of_bias)});
    }
    ChainBuilder steps;
    steps.append(Code::sub, 0, 1, row(table, kCellMean));
    steps.append(Code::mul, 0, 0, row(slopes, 0));
    steps.append(Code::add, 0, 1, row(slopes, 1));
    steps.append(Code::add, 0, 1, scaled);
    const at::Tensor of_input = input_.scalar_type() == computed_ ? scaled : fresh_like(input_);
    run::chain_into(steps.decoded(), input_, steps.operands, of_input);
    return {of_input, of_weight, of_bias};
  }

  // It broadcasts to the input.
  at::Tensor row(const at::Tensor& table, int index) const { return table[index].view(shape_); }

 private:
  const Engine& engine() const { return *engine_for(input_.device().type()); }

  NormCells describe(const at::Tensor& table, const at::Tensor& running) const {
    const at::Tensor& parameter = norm_.weight.defined() ? norm_.weight
                                  : norm_.bias.defined() ? norm_.bias
                                  : running.defined()    ? running
                                                         : table;
    return {dtype_of(computed_),
            dtype_of(parameter.scalar_type()),
            count_,
            per_statistic_,
            parameters_,
            double(input_.numel() / count_ * per_statistic_),
            int(table.size(0)),
            table.data_ptr()};
  }

  // Contiguous views of a tensor that is laid out like the input.
  at::Tensor by_row(const at::Tensor& tensor) const {
    return tensor.as_strided({count_, parameters_}, {parameters_, 1});
  }
  at::Tensor by_channel(const at::Tensor& tensor) const {
    const at::Tensor flat = tensor.as_strided({tensor.numel()}, {1});
    const int64_t plane = count_ == 1 ? tensor.numel() : input_.stride(1);
    return plane == 1 ? flat.view({-1, count_}) : flat.view({-1, count_, plane});
  }

  // As in NormStart, and in the computed type.
  std::pair<at::Tensor, at::Tensor> moments() const {
    if (norm_.kind == NormKind::rms) {
      return {{}, at::linalg_vector_norm(by_row(input_), 2, 1, /*keepdim=*/false, computed_)};
    }
    if (norm_.kind == NormKind::group && !input_.is_contiguous()) {
      const at::Tensor groups =
          input_.movedim(1, -1).view({input_.size(0), -1, norm_.size, per_statistic_});
      // Both from one pass, if they can have the input's dtype.
      if (input_.scalar_type() == computed_) {
        const auto [variance, mean] = at::var_mean(groups, {1, 3}, /*unbiased=*/false);
        return {mean, variance};
      }
      at::Tensor mean = at::empty({input_.size(0), norm_.size}, input_.options().dtype(computed_)),
                 variance = fresh_like(mean);
      at::mean_out(mean, groups, {1, 3}, /*keepdim=*/false, computed_);
      at::var_out(variance, groups, {1, 3}, /*unbiased=*/false);
      return {mean, variance};
    }
    // Any other statistic is that of a channel, in some view.
    const at::Tensor channels = norm_.kind == NormKind::batch
                                    ? by_channel(input_)
                                    : input_.view({1, count_ / per_statistic_, -1});
    const auto [mean, variance] = at::batch_norm_update_stats(channels, {}, {}, 0);
    return {mean, variance};
  }

  const Norm& norm_;
  const at::Tensor& input_;
  at::ScalarType computed_;
  at::DimVector shape_;  // of a row of the table
  int64_t count_, parameters_, per_statistic_;
};

}  // namespace

bool takes(const Norm& norm, const at::Tensor& input) {
  if (!on_gpu(input.device()) || !has_valid_tensors(norm, input)) return false;
  const auto is_contiguous = [](const at::Tensor& t) { return !t.defined() || t.is_contiguous(); };
  if (!is_contiguous(norm.weight) || !is_contiguous(norm.bias)) return false;
  if (norm.widens && (input.itemsize() != 2 || norm.kind == NormKind::batch)) return false;
  if (norm.has_rows()) {
    return input.is_contiguous() && (norm.kind == NormKind::layer || !norm.bias.defined());
  }
  if (norm.kind == NormKind::batch) return norm.weight.defined() || !norm.bias.defined();
  return input.dim() > 2 && (input.is_contiguous() || input.movedim(1, -1).is_contiguous());
}

bool suits_training(const Norm& norm, const at::Tensor& input) {
  if (norm.kind != NormKind::group) return true;
  // Threads add up only whole packs of a plane or an image. Otherwise every term is written out.
  constexpr int64_t kPack = 4, kFewestPixels = 16;
  const int64_t image = input.numel() / input.size(0), plane = image / input.size(1);
  return plane >= kFewestPixels && (input.is_contiguous() ? plane : image) % kPack == 0;
}

bool has_room(const Norm& norm, const Chain& chain) {
  // The source, the result and a snapshot. An operand may bring a gradient and a snapshot too.
  size_t views = 3 + (norm.kind == NormKind::group ? kOwnViewsOfGroups : kOwnSteps);
  for (const Step& step : chain) {
    if (step.operand != kNone) views += step.code == Code::dropout ? 2 : 3;
  }
  return views <= kMaxViews && chain.size() + kOwnSteps <= kMaxPassSteps && !dequantizes(chain) &&
         !quantizes(chain) && (chain.empty() || chain.back().code != Code::to_float64);
}

std::array<int64_t, 2> statistics_shape(const Norm& norm, const at::Tensor& input) {
  return Cells(norm, input).table_shape();
}

std::vector<at::Tensor> norm(const Norm& norm, const NormOutput& output, const Chain& chain,
                             const SavePlan& plan, const at::Tensor& input, at::TensorList operands,
                             at::Tensor statistics, const run::RunningStatistics& running) {
  const NoAutocast no_autocast;
  const Cells cells(norm, input);
  std::vector<at::Tensor> measured;
  if (!statistics.defined()) {
    const auto copy_of = [&](const at::Tensor& parameter) {
      return output.copies_parameters ? fresh_if_defined(parameter) : at::Tensor();
    };
    const at::Tensor weight = copy_of(norm.weight), bias = copy_of(norm.bias);
    statistics = cells.measure(running, weight, bias);
    append_defined(measured, {weight, bias, statistics});
  }
  const at::Tensor out =
      fresh_like(input, output.lowered.value_or(Dtypes(chain, norm.dtype_for(input)).result));
  std::vector<at::Tensor> written =
      run::with_recorded_tensors(chain, plan, out, input.scalar_type());
  const at::DimVector order = memory_order(out);
  Planner planner(chain, input, input.scalar_type(), order);
  planner.make_room_for(out);
  bind_recording(planner, plan, at::TensorList(written).slice(1));
  bind_forward(planner, chain, operands, out);
  const ChainBuilder first = cells.normalising(statistics);
  planner.prepend(first.decoded(), first.operands, /*reads_operands=*/true);
  planner.run_forward();
  written.insert(written.end(), measured.begin(), measured.end());
  return written;
}

std::vector<at::Tensor> norm_backward(const Norm& norm, SavedForward forward,
                                      const at::Tensor& input, const at::Tensor& statistics,
                                      const at::Tensor& grad, Wanted wanted) {
  const NoAutocast no_autocast;
  const Cells cells(norm, input);
  const bool is_group = norm.kind == NormKind::group;
  const bool has_wider_weight = norm.has_rows() && !have_one_dtype(norm.weight, input);
  const at::ScalarType inner_dtype =
      is_group || has_wider_weight ? computed_type(input.scalar_type()) : norm.dtype_for(input);
  const at::DimVector& order = forward.geometry.order;
  std::vector<at::Tensor> grads{grad};
  at::Tensor sums;
  if (is_group || !forward.chain.empty() || grad.scalar_type() != inner_dtype ||
      !is_dense_in_order(grad, order)) {
    grads = run::fresh_gradients(forward.geometry, grad, wanted, fresh_like(input, inner_dtype));
    const bool normalises_again = forward.plan.kept_tensors() & 1;
    if (normalises_again) forward.saved[forward.plan.saved_snapshot(0)] = input;
    Planner planner(forward.chain, grad, inner_dtype, order);
    planner.make_room_for(grads[0]);
    bind_backward(planner, forward, wanted, grads);
    const ChainBuilder first = cells.normalising(statistics);
    planner.prepend(first.decoded(), first.operands, normalises_again || is_group);
    if (is_group) {
      // The gradient goes on through the addition and the scale, whose operands' are the sums.
      sums = at::empty({2, statistics.size(1)}, statistics.options());
      Program& program = planner.program();
      Instruction &scaling = program.steps[1], &shifting = program.steps[2];
      const Placement of_cells = place(cells.row(sums, 0), input.dim());
      program.first = 1;
      scaling.grad_reads_operand = true;
      scaling.snapshot = planner.read_snapshot(input);
      scaling.operand_grad = planner.write_operand_grad(cells.row(sums, 0), of_cells);
      shifting.operand_grad = planner.write_operand_grad(cells.row(sums, 1), of_cells);
    }
    planner.run_backward();
  }
  const auto [of_input, of_weight, of_bias] =
      is_group ? cells.group_gradients(statistics, grads[0], sums)
               : cells.gradients(statistics, grads[0]);
  grads[0] = of_input;
  append_defined(grads, {of_weight, of_bias});
  return grads;
}

}  // namespace postops::composed
