#include "ops/norm/gpu.h"

#include <ATen/ops/empty.h>

#include "ops/chain/builder.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/binding.h"
#include "ops/chain/passes/run.h"

namespace postops::gpu {
namespace {

Array source(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor.scalar_type())};
}
Array target(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.mutable_data_ptr(), dtype_of(tensor.scalar_type())};
}

at::Tensor fresh_if(bool is_wanted, const at::Tensor& like) {
  return is_wanted && like.defined() ? fresh_like(like) : at::Tensor();
}

void append_defined(std::vector<at::Tensor>& list, at::TensorList more) {
  std::copy_if(more.begin(), more.end(), std::back_inserter(list),
               std::mem_fn(&at::Tensor::defined));
}

// An input as cells.
class Cells {
 public:
  Cells(const Norm& norm, const at::Tensor& input) : norm_(norm), input_(input) {
    const int64_t rank = input.dim();
    sizes_.assign(rank, 1), strides_.assign(rank, 0);
    const int64_t begin = norm.kind == NormKind::batch,
                  end = norm.has_rows() ? rank - norm.size : 2;
    for (int64_t d = end - 1; d >= begin; --d) {
      sizes_[d] = input.size(d), strides_[d] = count_;
      count_ *= sizes_[d];
    }
  }

  std::array<int64_t, 2> table_shape() const {
    return {!norm_.has_rows() ? kCellRows : norm_.kind == NormKind::layer ? 2 : 1, count_};
  }

  int64_t width() const { return input_.numel() / count_; }

  RowNorm as_rows(const at::Tensor& table, const at::Tensor& weight, Rounding rounding) const {
    return {
        count_,         width(),           norm_.kind == NormKind::layer, rounding, source(input_),
        source(weight), source(table).data};
  }

  CellNorm as_channels(const at::Tensor& table) const {
    const int64_t channels = input_.size(1);
    const int64_t plane = channels == 1 || input_.is_contiguous()
                              ? input_.numel() / input_.size(0) / channels
                              : input_.stride(1);
    return {count_ / channels,
            width() / plane,
            channels,
            plane,
            norm_.kind == NormKind::group ? channels / norm_.size : 1,
            source(input_),
            source(norm_.weight),
            source(norm_.bias),
            source(table).data};
  }

  // From the input to the chain's input. The mean goes first, so that a large one does not cancel.
  ChainBuilder normalising(const at::Tensor& table) const {
    const auto line = [&](CellRow index) {
      return table.as_strided(sizes_, strides_, table.storage_offset() + index * count_);
    };
    const bool has_rows = norm_.has_rows();
    ChainBuilder steps;
    if (norm_.kind != NormKind::rms) steps.append(Code::sub, 0, 1, line(kCellMean));
    steps.append(Code::mul, 0, 0, line(has_rows ? kInverseDeviation : kCellScale));
    if (has_rows && norm_.weight.defined()) steps.append(Code::mul, 0, 0, norm_.weight);
    if (norm_.bias.defined()) {
      steps.append(Code::add, 0, 1, norm_.bias, has_rows ? std::nullopt : std::optional(1));
    }
    return steps;
  }

 private:
  const Norm& norm_;
  const at::Tensor& input_;
  at::DimVector sizes_, strides_;  // by which a line of the table broadcasts to the input
  int64_t count_ = 1;
};

// A kernel's load or store does a chain's final cast, unless that rounds on the way too.
c10::ArrayRef<Step> without_cast(const Chain& chain, at::ScalarType stored) {
  const bool is_done = gives_dtype(chain) && (chain.back().rounding == Rounding::none ||
                                              chain.back().rounding == rounding_to(stored));
  return {chain.data(), chain.size() - is_done};
}

// What the row kernels multiply by.
struct RowWeight {
  at::Tensor tensor;
  Rounding rounding = Rounding::none;
  bool is_operand = false;
};

// They take no steps, or the one by which a norm that is written out applies its weight after a
// cast. `operand` is that of the first step, if it is at hand.
std::optional<RowWeight> whole_chain_of_rows(const Norm& norm, c10::ArrayRef<Step> steps,
                                             const at::Tensor& input, const at::Tensor& operand) {
  if (!norm.has_rows()) return std::nullopt;
  if (steps.empty()) return RowWeight{norm.weight};
  const bool is_weight =
      steps.size() == 1 && steps[0].code == Code::mul && operand.defined() && norm.size == 1 &&
      !norm.weight.defined() && !norm.bias.defined() && operand.device() == input.device() &&
      operand.is_contiguous() &&
      computed_type(operand.scalar_type()) == computed_type(input.scalar_type()) &&
      place(operand, input.dim(), steps[0].dim).varies == uint64_t(1) << (input.dim() - 1);
  return is_weight ? std::optional(RowWeight{operand, steps[0].rounding, true}) : std::nullopt;
}

// The kernels of a batch or group norm take no steps, an activation, or a residual and then an
// activation that reads only mask bits.
bool is_whole_chain_of_channels(c10::ArrayRef<Step> steps, const Geometry& geometry,
                                const at::Tensor& input) {
  if (steps.empty() || steps.size() > 2) return steps.empty();
  const Traits& last = steps.back().traits();
  if (!suits_cell_kernels(last.binary, last.halves, last.from_output, last.mask_bits, last.role)) {
    return false;
  }
  if (steps.size() == 1) return true;
  const Step& add = steps[0];
  if (add.code != Code::add || add.operand == kNone || add.second.real != 1) return false;
  const auto& [placement, dtype] = geometry.operands[add.operand];
  return !(last.grad_reads & kValue) && add.rounding == steps[1].rounding &&
         placement.varies == place(input, input.dim()).varies &&
         computed_type(dtype) == computed_type(input.scalar_type());
}

// For such steps. `masks` is contiguous or undefined.
CellActivation activation_of(c10::ArrayRef<Step> steps, const at::Tensor& input,
                             const at::Tensor& masks) {
  if (steps.empty()) return {};
  Instruction step = instruction_of(steps.back(), input.scalar_type());
  step.value_rounding = step.grad_rounding = steps.back().rounding;
  if (masks.defined()) step.mask = 0;
  return {true, step, static_cast<uint8_t*>(source(masks).data)};
}

// Nothing where its kernel does not take the chain or the tensors. `written` is the result, and
// then what backward needs.
std::optional<CellResult> result_of_channels(const CellNorm& norm, const Chain& chain,
                                             const at::Tensor& input, at::TensorList operands,
                                             at::TensorList written) {
  const at::Tensor& out = written[0];
  const c10::ArrayRef<Step> steps = without_cast(chain, out.scalar_type());
  const Geometry geometry = Geometry::of(chain, input, out, operands);
  const auto is_in_packs = [&](const at::Tensor& tensor) {
    return tensor.sizes() == input.sizes() && is_dense_in_order(tensor, geometry.order) &&
           reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  };
  if (input.scalar_type() == at::kDouble || norm.line() % CellResult::kPack != 0 ||
      !is_whole_chain_of_channels(steps, geometry, input) || !is_in_packs(input) ||
      !std::all_of(operands.begin(), operands.end(), is_in_packs)) {
    return std::nullopt;
  }
  return CellResult{norm,
                    activation_of(steps, input, written.size() > 1 ? written[1] : at::Tensor()),
                    operands.empty() ? Array{} : source(operands[0]), target(out)};
}

// The gradients of the chain's input and operands, by a pass that may normalise again.
std::vector<at::Tensor> through_chain(const Norm& norm, const Cells& cells, SavedForward& forward,
                                      const at::Tensor& input, const at::Tensor& statistics,
                                      const at::Tensor& grad, Wanted wanted) {
  const at::ScalarType dtype = norm.dtype_for(input);
  std::vector<at::Tensor> grads =
      run::fresh_gradients(forward.geometry, grad, wanted, fresh_like(input, dtype));
  const bool normalises_again = forward.plan.kept_tensors() & 1;
  if (normalises_again) forward.saved[forward.plan.saved_snapshot(0)] = input;
  Planner planner(forward.chain, grad, dtype, forward.geometry.order);
  planner.make_room_for(grads[0]);
  bind_backward(planner, forward, wanted, grads);
  if (normalises_again) {
    const ChainBuilder first = cells.normalising(statistics);
    planner.prepend(first.decoded(), first.operands);
  }
  planner.run_backward();
  return grads;
}

}  // namespace

bool takes(const Norm& norm, const at::Tensor& input) {
  if (!on_gpu(input.device()) || !has_valid_tensors(norm, input)) return false;
  const auto is_contiguous = [](const at::Tensor& t) { return !t.defined() || t.is_contiguous(); };
  if (!is_contiguous(norm.weight) || !is_contiguous(norm.bias)) return false;
  if (norm.widens && (input.itemsize() != 2 || norm.kind == NormKind::batch)) return false;
  if (norm.has_rows()) {
    return input.is_contiguous() && (norm.kind == NormKind::layer || !norm.bias.defined());
  }
  if (norm.kind == NormKind::batch) return true;
  return input.dim() > 2 && (input.is_contiguous() || input.movedim(1, -1).is_contiguous());
}

bool suits_training(const Norm& norm, const at::Tensor& input) {
  // Each cell has about 40 bytes of statistics and partial sums.
  constexpr int64_t kFewestInACell = 16;
  // Rows that do not fit a block's registers are slow unless many blocks share them.
  constexpr int64_t kLongestHeldRow = 8192, kRowsToFillGpu = 1024;
  const int64_t width = Cells(norm, input).width();
  if (!norm.has_rows()) return width >= kFewestInACell;
  return width <= kLongestHeldRow || input.numel() / width >= kRowsToFillGpu;
}

bool has_room(const Chain& chain) {
  // The source, the result and a snapshot. An operand may bring a gradient and a snapshot too.
  size_t views = 3 + kOwnSteps;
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
  const Cells cells(norm, input);
  const at::Tensor out =
      fresh_like(input, output.lowered.value_or(Dtypes(chain, norm.dtype_for(input)).result));
  std::vector<at::Tensor> written =
      run::with_recorded_tensors(chain, plan, out, input.scalar_type());
  const bool measures = !statistics.defined(), copies = measures && output.copies_parameters;
  if (measures) {
    const auto options = input.options().dtype(computed_type(input.scalar_type()));
    statistics = at::empty(cells.table_shape(), options);
  }
  const at::Tensor weight_copy = fresh_if(copies, norm.weight);
  const at::Tensor bias_copy = fresh_if(copies, norm.bias);

  const auto whole = whole_chain_of_rows(norm, without_cast(chain, out.scalar_type()), input,
                                         operands.empty() ? at::Tensor() : operands[0]);
  if (whole || (measures && norm.has_rows())) {
    const RowWeight weight = whole.value_or(RowWeight{norm.weight});
    run_on_gpu(input.device(),
               RowForward{cells.as_rows(statistics, weight.tensor, weight.rounding), measures,
                          norm.eps, source(norm.bias), whole ? target(out) : Array{},
                          target(weight_copy), target(bias_copy)});
  } else if (measures) {
    run_on_gpu(input.device(), CellForward{cells.as_channels(statistics), norm.eps,
                                           running.momentum, target(weight_copy), target(bias_copy),
                                           target(running.mean), target(running.variance)});
  }
  const auto of_channels = norm.has_rows() ? std::nullopt
                                           : result_of_channels(cells.as_channels(statistics),
                                                                chain, input, operands, written);
  if (of_channels) {
    run_on_gpu(input.device(), *of_channels);
  } else if (!whole) {
    const at::DimVector order = memory_order(out);
    Planner planner(chain, input, input.scalar_type(), order);
    planner.make_room_for(out);
    bind_recording(planner, plan, at::TensorList(written).slice(1));
    bind_forward(planner, chain, operands, out);
    const ChainBuilder first = cells.normalising(statistics);
    planner.prepend(first.decoded(), first.operands);
    planner.run_forward();
  }
  if (measures) append_defined(written, {weight_copy, bias_copy, statistics});
  return written;
}

std::vector<at::Tensor> norm_backward(const Norm& norm, SavedForward forward,
                                      const at::Tensor& input, const at::Tensor& statistics,
                                      const at::Tensor& grad, Wanted wanted) {
  const Cells cells(norm, input);
  const c10::ArrayRef<Step> steps = without_cast(forward.chain, grad.scalar_type());
  const std::optional<size_t> saved = forward.plan.saved_operand(0);
  std::optional<RowWeight> weight =
      whole_chain_of_rows(norm, steps, input, saved ? forward.saved[*saved] : at::Tensor());
  const bool is_whole =
      is_dense_in_order(grad, forward.geometry.order) &&
      (norm.has_rows() ? weight.has_value()
                       : is_whole_chain_of_channels(steps, forward.geometry, input));
  if (!is_whole) weight = {norm.weight};

  std::vector<at::Tensor> grads =
      is_whole ? run::fresh_gradients(forward.geometry, grad, wanted, fresh_like(input))
               : through_chain(norm, cells, forward, input, statistics, grad, wanted);
  const at::Tensor arriving = is_whole ? grad : grads[0];
  if (grads[0].scalar_type() != input.scalar_type()) grads[0] = fresh_like(input);
  const at::Tensor of_operand = is_whole && grads.size() > 1 ? grads[1] : at::Tensor();
  const at::Tensor of_weight = fresh_if(!norm.is_frozen, norm.weight);
  const at::Tensor of_bias = fresh_if(!norm.is_frozen, norm.bias);
  if (norm.has_rows()) {
    run_on_gpu(input.device(),
               RowBackward{cells.as_rows(statistics, weight->tensor, weight->rounding),
                           source(arriving), target(grads[0]),
                           target(weight->is_operand ? of_operand : of_weight), target(of_bias)});
  } else {
    const bool has_masks = is_whole && forward.plan.mask_planes > 0;
    const at::Tensor masks = has_masks ? forward.saved[0].contiguous() : at::Tensor();
    run_on_gpu(input.device(),
               CellBackward{cells.as_channels(statistics),
                            is_whole ? activation_of(steps, input, masks) : CellActivation{},
                            source(arriving), target(grads[0]), target(of_weight), target(of_bias),
                            target(of_operand)});
  }
  append_defined(grads, {of_weight, of_bias});
  return grads;
}

}  // namespace postops::gpu
