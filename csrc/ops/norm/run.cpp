#include "ops/norm/run.h"

#include <ATen/Dispatch.h>
#include <c10/util/strides.h>

#include <cmath>
#include <numeric>
#include <utility>

#include "compat/internals.h"
#include "kernels/cpu/engine.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/parallel.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/binding.h"
#include "ops/chain/passes/run.h"
#include "ops/norm/cells.h"

namespace postops::run {
namespace {

using cpu::Slot;

struct SumPair {
  double first, second;
};

const cpu::NormKernels& kernels() { return cpu::best_kernel().norm; }

// Calls function(index, element) for each element of a small tensor.
template <class Function>
void for_each_element(const at::Tensor& tensor, Function function) {
  const int64_t count = tensor.numel(), stride = tensor.dim() == 1 ? tensor.stride(0) : 1;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "norm", [&] {
    auto* data = static_cast<scalar_t*>(tensor.data_ptr());
    for (int64_t i = 0; i < count; ++i) function(i, data[i * stride]);
  });
}

// A weight or a bias as an array of T, which is the tensor's own memory where possible.
template <class T>
class ParameterValues {
 public:
  ParameterValues(const at::Tensor& parameter, int64_t count, T otherwise) {
    if (parameter.defined() && parameter.is_contiguous() &&
        parameter.scalar_type() == c10::CppTypeToScalarType<T>()) {
      data_ = parameter.const_data_ptr<T>();
      return;
    }
    copy_ = Scratch<T>(count, otherwise), data_ = copy_.data();
    if (!parameter.defined()) return;
    for_each_element(parameter.dim() == 1 ? parameter : parameter.contiguous(),
                     [&](int64_t i, auto& element) { copy_[i] = element; });
  }

  const T* data() const { return data_; }
  double operator[](int64_t index) const { return data_[index]; }

 private:
  Scratch<T> copy_;
  const T* data_;
};

// T is the computed type.
template <class T>
class Traversals {
 public:
  Traversals(const Norm& norm, const NormShape& shape, const at::Tensor& input,
             const at::Tensor& statistics)
      : norm_(norm),
        shape_(shape),
        numel_(input.numel()),
        parameters_(norm.has_rows() ? shape.width : shape.channels),
        weight_(norm.weight, parameters_, 1),
        bias_(norm.bias, parameters_, -0.0),
        mean_(static_cast<double*>(statistics.data_ptr())),
        inverse_deviation_(mean_ + shape.statistics),
        pass_{shape.sets,
              dtype_of(input.scalar_type()),
              numel_,
              shape.set_length,
              shape.distinct_sets,
              shape.width,
              input.const_data_ptr(),
              {},
              mean_,
              inverse_deviation_,
              norm.kind != NormKind::rms,
              /*measures=*/false,
              norm.eps} {}

  void measure(const RunningStatistics& running) {
    pass_.measures = true;
    if (norm_.has_rows()) return;  // They are measured in the same traversal that normalises them.
    const NormShape measured = shape_.as_measured();
    cpu::NormPass pass = pass_;
    pass.set_length = measured.set_length, pass.distinct_sets = measured.distinct_sets;
    const Slots slots(measured, numel_, chunk_from(cpu::kMinChunk, /*has_chain=*/false));
    for_each_chunk(slots.chunk(), [&](int64_t begin, int64_t end) {
      kernels().measure(pass, begin, end, slots.from(begin));
    });
    const double count = numel_ / shape_.statistics;
    const int64_t each = measured.cells / measured.statistics;
    const Scratch<double> squares(shape_.statistics);
    std::fill_n(mean_, shape_.statistics, 0.0);
    slots.for_each(each, [&](int64_t i, const Slot& s) { mean_[i] += s.count * s.first; });
    for (int64_t i = 0; i < shape_.statistics; ++i) mean_[i] /= count;
    slots.for_each(each, [&](int64_t i, const Slot& s) {
      const double distance = s.first - mean_[i];
      squares[i] += s.second + s.count * distance * distance;
    });
    for (int64_t i = 0; i < shape_.statistics; ++i) {
      inverse_deviation_[i] = 1 / std::sqrt(squares[i] / count + norm_.eps);
    }
    if (!running.mean.defined()) return;
    const auto move = [&](auto& old, double now) {
      old = (1 - running.momentum) * double(old) + running.momentum * now;
    };
    for_each_element(running.mean, [&](int64_t i, auto& old) { move(old, mean_[i]); });
    for_each_element(running.variance,
                     [&](int64_t i, auto& old) { move(old, squares[i] / (count - 1)); });
  }

  void forward(const Pass* chain, void* result) {
    set_forward_coefficients();
    for_each_range(unit(chain), [&](int64_t begin, int64_t end) {
      kernels().forward(pass_, chain, result, begin, end);
    });
  }

  // With a chain, `grad` is where that writes. Returns the gradients of the weight and the bias.
  std::vector<at::Tensor> backward(const Pass* chain, c10::ArrayRef<at::TensorBase> chain_sums,
                                   const void* grad, void* input_grad) {
    set_forward_coefficients();
    const bool has_slots = !norm_.has_rows() || norm_.weight.defined() || norm_.bias.defined();
    std::optional<Slots> slots;
    const auto plan_chunks = [&](int64_t least) {
      const int64_t chunk = chunk_from(least, chain);
      if (has_slots) slots.emplace(shape_, numel_, chunk);
      return chunk;
    };
    const auto run_chunk = [&](const Pass* pass, int64_t begin, int64_t end, double* const* sums) {
      kernels().backward(pass_, pass, sums, grad, input_grad, begin, end,
                         slots ? slots->from(begin) : nullptr);
    };
    if (chain) {
      const auto run = [&](const Pass& pass, auto... rest) { run_chunk(&pass, rest...); };
      cpu::host_backward(*chain, chain_sums, {plan_chunks, run});
    } else {
      for_each_chunk(plan_chunks(cpu::kMinChunk),
                     [&](int64_t begin, int64_t end) { run_chunk(nullptr, begin, end, nullptr); });
    }
    if (!slots) return {};
    if (norm_.has_rows()) return parameter_grads(slots->add_up_rows());
    const Scratch<SumPair> cells(shape_.cells);
    slots->for_each(1, [&](int64_t cell, const Slot& s) {
      cells[cell].first += s.first, cells[cell].second += s.second;
    });
    slots.reset();
    return parameter_grads(finish_backward(cells, grad, input_grad).data());
  }

 private:
  int64_t cells_per_statistic() const { return shape_.cells / shape_.statistics; }

  // The bias's are the first of the sums, and the weight's the second.
  template <class Sums>
  std::vector<at::Tensor> parameter_grads(const Sums* sums) const {
    std::vector<at::Tensor> grads;
    const auto append = [&](const at::Tensor& parameter, double Sums::* sum) {
      if (!parameter.defined()) return;
      for_each_element(grads.emplace_back(empty_on_cpu(parameter.sizes(),
                                                       c10::contiguous_strides(parameter.sizes()),
                                                       parameter.scalar_type())),
                       [&](int64_t i, auto& element) { element = sums[i].*sum; });
    };
    append(norm_.weight, &Sums::second), append(norm_.bias, &Sums::first);
    return grads;
  }

  // Ranges and chunks begin at a multiple of this.
  int64_t unit(bool has_chain) const {
    if (!norm_.has_rows()) return cpu::kRangeAlignment;
    return std::lcm(shape_.width, has_chain ? cpu::kLongestTile : 1);
  }

  // Long enough for its slots to be small beside it, and such that the chunks are of one size.
  int64_t chunk_from(int64_t least, bool has_chain) const {
    least = std::max(least, cpu::kLinesPerSlot * shape_.width);
    const int64_t chunks = std::max<int64_t>(numel_ / least / 2 * 2, numel_ > least ? 2 : 1);
    return at::round_up(at::ceil_div(numel_, chunks), unit(has_chain));
  }

  template <class Function>
  void for_each_chunk(int64_t chunk, const Function& function) const {
    cpu::parallel_for(at::ceil_div(numel_, chunk), 1, [&](int64_t first, int64_t last) {
      for (int64_t c = first; c < last; ++c) function(c * chunk, std::min((c + 1) * chunk, numel_));
    });
  }

  template <class Function>
  void for_each_range(int64_t unit, const Function& function) const {
    const int64_t grain = at::ceil_div(cpu::kNormElementsPerThread, unit);
    cpu::parallel_for(at::ceil_div(numel_, unit), grain, [&](int64_t first, int64_t last) {
      function(first * unit, std::min(last * unit, numel_));
    });
  }

  // Calls function(cell, its channel, its statistic).
  template <class Function>
  void for_each_cell(Function function) const {
    const int64_t each = cells_per_statistic();
    for (int64_t statistic = 0, cell = 0, channel = 0; statistic < shape_.statistics; ++statistic) {
      for (int64_t i = 0; i < each; ++i) {
        function(cell++, channel, statistic);
        if (++channel == shape_.channels) channel = 0;
      }
    }
  }

  // Fills `array` with the value of each coefficient's cell.
  template <class Function>
  const T* spread(Scratch<T>& array, Function value_of) const {
    array = Scratch<T>(shape_.cells);
    for_each_cell([&](int64_t cell, int64_t c, int64_t s) { array[cell] = value_of(c, s); });
    if (shape_.coefficients() == shape_.cells) return array.data();
    const Scratch<T> of_cells = std::exchange(array, Scratch<T>(shape_.coefficients()));
    const ColumnGroups cells(shape_, 1);
    T* next = array.data();
    for (int64_t set = 0; set < shape_.distinct_sets; ++set) {
      cells.for_each(set, [&](int64_t cell) { *next++ = of_cells[cell]; });
    }
    return array.data();
  }

  // What rounding takes from a mean. Shifts make up for it, so a large mean does not cancel.
  double lost(int64_t statistic) const { return mean_[statistic] - T(mean_[statistic]); }

  void set_forward_coefficients() {
    if (norm_.has_rows()) {
      pass_.coefficients = {nullptr, weight_.data(), bias_.data()};
      return;
    }
    const auto scale = [&](int64_t c, int64_t s) { return weight_[c] * inverse_deviation_[s]; };
    pass_.coefficients = {
        spread(center_, [&](int64_t, int64_t s) { return mean_[s]; }), spread(scale_, scale),
        spread(shift_, [&](int64_t c, int64_t s) { return bias_[c] - lost(s) * scale(c, s); })};
  }

  // With n the normalised input and w the weight, the input's gradient is
  //   (g w - mean(g w) - n mean(g w n)) / deviation.
  // Returns each channel's sums of g and of g n.
  Scratch<SumPair> finish_backward(const Scratch<SumPair>& cells, const void* grad,
                                   void* input_grad) {
    Scratch<SumPair> channels(parameters_), means(shape_.statistics);
    const double share = double(shape_.statistics) / numel_;
    for_each_cell([&](int64_t cell, int64_t c, int64_t s) {
      const double plain = cells[cell].first;
      const double normalised = (cells[cell].second - lost(s) * plain) * inverse_deviation_[s];
      channels[c].first += plain, channels[c].second += normalised;
      means[s].first += weight_[c] * plain * share,
          means[s].second += weight_[c] * normalised * share;
    });
    const auto slope = [&](int64_t, int64_t s) {
      return -means[s].second * inverse_deviation_[s] * inverse_deviation_[s];
    };
    Scratch<T> slopes;
    pass_.coefficients.scale = spread(slopes, slope);
    pass_.coefficients.shift = spread(shift_, [&](int64_t c, int64_t s) {
      return -means[s].first * inverse_deviation_[s] - lost(s) * slope(c, s);
    });
    for_each_range(unit(false), [&](int64_t begin, int64_t end) {
      kernels().finish_backward(pass_, scale_.data(), grad, input_grad, begin, end);
    });
    return channels;
  }

  const Norm& norm_;
  const NormShape& shape_;
  int64_t numel_, parameters_;
  ParameterValues<T> weight_, bias_;
  double *mean_, *inverse_deviation_;
  cpu::NormPass pass_;
  Scratch<T> center_, scale_, shift_;
};

template <class Function>
void with_traversals(const Norm& norm, const NormShape& shape, const at::Tensor& input,
                     const at::Tensor& statistics, Function function) {
  if (input.scalar_type() == at::kDouble) {
    function(Traversals<double>(norm, shape, input, statistics));
  } else {
    function(Traversals<float>(norm, shape, input, statistics));
  }
}

}  // namespace

bool takes(const RunningStatistics& running, const Norm& norm, const at::Tensor& input) {
  if (!running.mean.defined() && !running.variance.defined()) return true;
  const auto suits = [&](const at::Tensor& statistic) {
    return statistic.defined() && is_norm_parameter(statistic, {input.size(1)}, input) &&
           (statistic.is_contiguous() || !on_gpu(input.device())) && !statistic.requires_grad() &&
           have_one_dtype(statistic, running.mean) && have_one_dtype(statistic, norm.weight) &&
           have_one_dtype(statistic, norm.bias);
  };
  return norm.kind == NormKind::batch && suits(running.mean) && suits(running.variance);
}

at::Tensor statistics_of(const RunningStatistics& running, double eps) {
  const int64_t count = running.mean.numel();
  const at::Tensor statistics = empty_on_cpu({2, count}, {count, 1}, at::kDouble);
  double* data = statistics.mutable_data_ptr<double>();
  for_each_element(running.mean, [&](int64_t i, auto& mean) { data[i] = mean; });
  for_each_element(running.variance, [&](int64_t i, auto& variance) {
    data[count + i] = 1 / std::sqrt(double(variance) + eps);
  });
  return statistics;
}

std::vector<at::Tensor> norm(const Norm& norm, const NormShape& shape, const Chain& chain,
                             const SavePlan& plan, const at::Tensor& input, at::TensorList operands,
                             at::Tensor statistics, const RunningStatistics& running) {
  const bool measures = !statistics.defined();
  if (measures)
    statistics = empty_on_cpu({2, shape.statistics}, {shape.statistics, 1}, at::kDouble);
  std::vector<at::Tensor> written;
  with_traversals(norm, shape, input, statistics, [&](auto&& traversals) {
    if (measures) traversals.measure(running);
    // Only now, when the slots have been freed.
    written = with_recorded_tensors(chain, plan, fresh_like(input), input.scalar_type());
    const at::Tensor& out = written[0];
    if (chain.empty()) return traversals.forward(nullptr, out.mutable_data_ptr());
    const at::DimVector order = memory_order(out);
    Planner planner(chain, input, input.scalar_type(), order);
    bind_recording(planner, plan, at::TensorList(written).slice(1));
    bind_forward(planner, chain, operands, out);
    planner.run_with([&](const Pass& planned, auto) {
      cpu::host_forward(planned, [&](const Pass& pass) { traversals.forward(&pass, nullptr); });
    });
  });
  if (measures) written.push_back(std::move(statistics));
  return written;
}

std::vector<at::Tensor> norm_backward(const Norm& norm, const NormShape& shape,
                                      const SavedForward& forward, const at::Tensor& input,
                                      const at::Tensor& statistics, const at::Tensor& grad,
                                      Wanted wanted) {
  std::vector<at::Tensor> grads = fresh_gradients(forward.geometry, grad, wanted);
  void* input_grad = grads[0].mutable_data_ptr();
  std::vector<at::Tensor> of_parameters;
  with_traversals(norm, shape, input, statistics, [&](auto&& traversals) {
    // Even an empty chain runs, where it has to lay the gradient out like the input.
    if (forward.chain.empty() && is_dense_in_order(grad, forward.geometry.order)) {
      of_parameters = traversals.backward(nullptr, {}, grad.const_data_ptr(), input_grad);
    } else {
      Planner planner(forward.chain, grad, input.scalar_type(), forward.geometry.order);
      bind_backward(planner, forward, wanted, grads);
      planner.run_with([&](const Pass& pass, c10::ArrayRef<at::TensorBase> sums) {
        of_parameters = traversals.backward(&pass, sums, input_grad, input_grad);
      });
    }
  });
  grads.insert(grads.end(), of_parameters.begin(), of_parameters.end());
  return grads;
}

}  // namespace postops::run
