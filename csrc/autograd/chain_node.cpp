#include "autograd/chain_node.h"

#include <ATen/TensorOperators.h>
#include <c10/util/bit_cast.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/library.h>

#include "autograd/zero_curvature.h"
#include "chain/overlap.h"
#include "composite/plain_backward.h"
#include "plan/private_calls.h"
#include "pytorch/internals.h"

namespace postops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool any_requires_grad(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(), std::mem_fn(&at::Tensor::requires_grad));
}

// All that a node keeps besides tensors.
struct NodeState {
  static constexpr size_t kHeader = 4;

  c10::SmallVector<int64_t, kCodesPerStep * kMaxPassSteps> codes;
  c10::SmallVector<double, kNumbersPerStep * kMaxPassSteps> numbers;
  Geometry::Packed geometry;
  int64_t criteria;
  int64_t rank;
  int64_t cpu_scalars;  // a bit for each operand that lives on the CPU, apart from the input

  // One list, since each entry costs a small tensor's whole pass. Compiled autograd takes a list as
  // a constant, but a bare integer as an input.
  void save(AutogradContext* ctx) const {
    c10::List<int64_t> list;
    list.reserve(kHeader + codes.size() + numbers.size() + geometry.size());
    for (const int64_t n : {criteria, rank, cpu_scalars, int64_t(codes.size())}) list.push_back(n);
    for (const int64_t n : codes) list.push_back(n);
    for (const double n : numbers) list.push_back(c10::bit_cast<int64_t>(n));
    for (const int64_t n : geometry) list.push_back(n);
    ctx->saved_data["state"] = std::move(list);
  }

  static NodeState load(AutogradContext* ctx) {
    const c10::ArrayRef<c10::IValue> list = ctx->saved_data["state"].toListRef();
    NodeState state{{}, {}, {}, list[0].toInt(), list[1].toInt(), list[2].toInt()};
    const size_t steps = list[3].toInt() / kCodesPerStep;
    auto next = list.begin() + kHeader;
    while (state.codes.size() < steps * kCodesPerStep) state.codes.push_back(next++->toInt());
    while (state.numbers.size() < steps * kNumbersPerStep) {
      state.numbers.push_back(c10::bit_cast<double>(next++->toInt()));
    }
    while (next != list.end()) state.geometry.push_back(next++->toInt());
    return state;
  }

  SavedForward with_saved(AutogradContext* ctx) const {
    Geometry unpacked = Geometry::unpack(geometry, rank);
    Chain chain = decode_one_pass({codes, numbers}, unpacked.operands.size());
    SavePlan plan(chain, SaveCriteria::unpack(criteria));
    // Asking raises on a second backward, which PyTorch allows where nothing was saved.
    variable_list saved = plan.saved_count() ? ctx->get_saved_variables() : variable_list();
    return {std::move(chain), std::move(plan), std::move(unpacked), std::move(saved)};
  }
};

variable_list backward_on_engine(const NodeState& state, const SavedForward& forward,
                                 const at::Tensor& grad, Wanted wanted) {
  const at::AutoDispatchBelowADInplaceOrView below;
  return private_ops::backward(grad, {state.codes, state.numbers}, forward.saved, state.criteria,
                               state.geometry, wanted);
}

variable_list gradients(const NodeState& state, const SavedForward& forward,
                        const variable_list& arriving, Wanted wanted);

variable_list gradients_of_result(const NodeState& state, const SavedForward& forward,
                                  const at::Tensor& grad, Wanted wanted) {
  variable_list arriving(forward.chain.size() + 1);
  arriving.back() = grad;
  return gradients(state, forward, arriving, wanted);
}

// Backward from masks and constant operands is linear in the incoming gradient, and the part that
// gives the input's gradient is its own transpose. So gradient penalties stay on the engines.
struct LinearBackward : torch::autograd::Function<LinearBackward> {
  static variable_list forward(AutogradContext* ctx, const at::Tensor& grad, const NodeState& state,
                               const SavedForward& recorded, Wanted wanted) {
    ctx->set_materialize_grads(false);
    ctx->save_for_backward(recorded.saved);
    state.save(ctx);
    ctx->saved_data["wanted"] = wanted.bits;
    ctx->saved_data["sizes"] = grad.sizes();
    ctx->saved_data["dtype"] = grad.scalar_type();
    return backward_on_engine(state, recorded, grad, wanted);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& directions) {
    const NodeState state = NodeState::load(ctx);
    const SavedForward recorded = state.with_saved(ctx);
    const Wanted wanted{ctx->saved_data["wanted"].toInt()};
    const at::DimVector sizes = ctx->saved_data["sizes"].toDimVector();
    const at::ScalarType dtype = ctx->saved_data["dtype"].toScalarType();

    at::Tensor total;
    auto direction = directions.begin();
    for (int i = kNone; i < int(recorded.geometry.operands.size()); ++i) {
      if (!(i == kNone ? wanted.input() : wanted.operand(i))) continue;
      const at::Tensor& moved = *direction++;
      if (!moved.defined()) continue;
      const at::Tensor term =
          i == kNone ? gradients_of_result(state, recorded, moved, {1})[0]
                     : plain_operand_tangent(recorded, i, moved, c10::fromIntArrayRefSlow(sizes),
                                             moved.options().dtype(dtype));
      total = total.defined() ? total + term : term;
    }
    return {total.defined() ? total.to(dtype) : total, {}, {}, {}};
  }
};

// A plain addition of a tensor just like the input hands a gradient on unchanged. So the operand
// can share the tensor that holds it, as in eager PyTorch, and the pass writes one tensor less.
class SharedGradients {
 public:
  SharedGradients(const SavedForward& forward, const at::Tensor& grad, Wanted wanted) {
    const Chain& chain = forward.chain;
    const auto adds = [](const Step& step) {
      return step.code == Code::add && step.second.real == 1;
    };
    const uint64_t whole = place(grad, grad.dim()).varies;
    const auto bit_of = [&](const Step& step) -> int64_t {
      if (!wanted.operand(step.operand)) return 0;
      const auto& [placement, dtype] = forward.geometry.operands[step.operand];
      const bool alike =
          placement.varies == whole && placement.rank == grad.dim() && dtype == grad.scalar_type();
      return int64_t(alike) << (1 + step.operand);
    };
    auto last = chain.rbegin();
    for (; last != chain.rend() && adds(*last); ++last) with_result_ |= bit_of(*last);
    if (last == chain.rend()) {
      with_result_ |= wanted.input();
    } else if (wanted.input()) {
      for (auto step = chain.begin(); adds(*step); ++step) with_input_ |= bit_of(*step);
    }
    computed_ = {wanted.bits & ~with_result_ & ~with_input_};
  }

  Wanted computed() const { return computed_; }

  variable_list spread(const variable_list& computed, const at::Tensor& grad, size_t count) const {
    variable_list grads(count);
    auto next = computed.begin();
    for (size_t i = 0; i < count; ++i) {
      if (computed_.bits >> i & 1) grads[i] = *next++;
      if (with_result_ >> i & 1) grads[i] = grad;
      if (with_input_ >> i & 1) grads[i] = grads[0];
    }
    return grads;
  }

 private:
  int64_t with_result_ = 0, with_input_ = 0;
  Wanted computed_;
};

// Takes and returns what plain_backward() does, and uses an engine where it can.
variable_list gradients(const NodeState& state, const SavedForward& forward,
                        const variable_list& arriving, Wanted wanted) {
  const size_t count = 1 + forward.geometry.operands.size();
  const at::Tensor& grad = arriving.back();
  const auto defined = std::mem_fn(&at::Tensor::defined);
  if (std::any_of(arriving.begin(), arriving.end() - 1, defined)) {
    return plain_backward(forward, arriving, wanted);
  }
  if (!grad.defined()) return variable_list(count);

  const bool creates_graph = at::GradMode::is_enabled();
  const bool linear = forward.plan.snapshots.empty() && !any_requires_grad(forward.saved);
  const auto all = [&](bool (*test)(const at::Tensor&)) {
    return test(grad) && std::all_of(forward.saved.begin(), forward.saved.end(), test);
  };
  const bool on_engine =
      all(is_ordinary) ? !creates_graph || linear : !creates_graph && all(is_stand_in);
  if (!on_engine) return plain_backward(forward, arriving, wanted);
  const SharedGradients shared(forward, grad, wanted);
  variable_list computed;
  if (shared.computed().bits != 0) {
    computed = creates_graph && grad.requires_grad()
                   ? LinearBackward::apply(grad, state, forward, shared.computed())
                   : backward_on_engine(state, forward, grad, shared.computed());
  }
  return shared.spread(computed, grad, count);
}

// A dimension of size 1 may have any stride, and DDP warns unless a gradient has its parameter's.
class OperandStrides {
 public:
  static void save(AutogradContext* ctx, at::TensorList operands) {
    if (std::none_of(operands.begin(), operands.end(), has_free_strides)) return;
    c10::List<std::vector<int64_t>> all;
    for (const at::Tensor& operand : operands) {
      all.push_back(has_free_strides(operand) ? operand.strides().vec() : std::vector<int64_t>());
    }
    ctx->saved_data[kKey] = std::move(all);
  }

  // `grads` lists the input's gradient, and then each operand's.
  static void restore(AutogradContext* ctx, variable_list& grads) {
    const auto found = ctx->saved_data.find(kKey);
    if (found == ctx->saved_data.end()) return;
    auto grad = grads.begin();
    for (const c10::IValue& entry : found->second.toListRef()) {
      const at::DimVector strides = entry.toDimVector();
      if (!(++grad)->defined() || strides.empty() || !is_ordinary(*grad)) continue;
      if (differ_only_where_free(*grad, strides)) *grad = grad->as_strided(grad->sizes(), strides);
    }
  }

 private:
  static constexpr const char* kKey = "strides";

  static bool has_free_strides(const at::Tensor& operand) {
    if (!operand.requires_grad() || operand.dim() < 2 || !is_ordinary(operand)) return false;
    return std::count(operand.sizes().begin(), operand.sizes().end(), 1) > 0;
  }

  static bool differ_only_where_free(const at::Tensor& grad, at::IntArrayRef strides) {
    for (int64_t d = 0; d < grad.dim(); ++d) {
      if (grad.size(d) != 1 && grad.stride(d) != strides[d]) return false;
    }
    return grad.strides() != strides;
  }
};

struct Call {
  const Chain& chain;
  Encoded encoded;
  SaveCriteria criteria;
  SavePlan plan{chain, criteria};
  AutogradContext* ctx = nullptr;  // set by forward
};

// Hidden snapshots are outputs too. Saved without a graph, they would make double backward wrong.
struct FusedPostops : torch::autograd::Function<FusedPostops> {
  static variable_list forward(AutogradContext* ctx, const at::Tensor& input,
                               at::TensorList operands, Call* call) {
    call->ctx = ctx;
    ctx->set_materialize_grads(false);
    const SavePlan& plan = call->plan;
    const variable_list written = [&] {
      const at::AutoDispatchBelowADInplaceOrView below;
      return private_ops::record(input, call->encoded, operands, call->criteria);
    }();
    auto next = written.begin();
    variable_list outputs{call->criteria.inplace ? input : *next};
    ++next;
    if (call->criteria.inplace) ctx->mark_dirty({input});

    variable_list saved;
    saved.reserve(plan.saved_count());
    if (plan.mask_planes > 0) saved.push_back(*next++);
    for (const int position : plan.snapshots) {
      saved.push_back(plan.is_hidden(position) ? outputs.emplace_back(*next++)
                      : position == 0          ? input
                                               : outputs[0]);
    }
    for (const int i : plan.operands) saved.push_back(operands[i]);
    ctx->save_for_backward(std::move(saved));

    int64_t cpu_scalars = 0;
    for (size_t i = 0; i < operands.size(); ++i) {
      cpu_scalars |= int64_t(operands[i].device() != input.device()) << i;
    }
    NodeState{{call->encoded.codes.begin(), call->encoded.codes.end()},
              {call->encoded.numbers.begin(), call->encoded.numbers.end()},
              Geometry::of(call->chain, outputs[0], operands).pack(),
              call->criteria.pack(),
              input.dim(),
              cpu_scalars}
        .save(ctx);
    OperandStrides::save(ctx, operands);
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    const NodeState state = NodeState::load(ctx);
    const SavedForward recorded = state.with_saved(ctx);
    const size_t operand_count = recorded.geometry.operands.size();
    Wanted wanted{0};
    for (size_t i = 0; i <= operand_count; ++i)
      wanted.bits |= int64_t(ctx->needs_input_grad(i)) << i;
    wanted.bits &= SaveCriteria::unpack(state.criteria).wanted.bits;

    variable_list arriving(recorded.chain.size() + 1);
    auto next = output_grads.begin();
    // A sparse gradient comes from using the result as an embedding's table.
    arriving.back() = next->defined() && next->is_sparse() ? next->to_dense() : *next;
    ++next;
    for (const int position : recorded.plan.snapshots) {
      if (recorded.plan.is_hidden(position)) arriving[position] = *next++;
    }
    variable_list grads = gradients(state, recorded, arriving, wanted);
    OperandStrides::restore(ctx, grads);
    for (size_t i = 0; i < operand_count; ++i) {
      if (state.cpu_scalars >> i & 1 && grads[1 + i].defined()) grads[1 + i] = grads[1 + i].cpu();
    }
    if (const Node* node = at::GradMode::is_enabled() ? running_node(ctx) : nullptr) {
      size_t crossed = recorded.chain.size();
      while (crossed > 0 && !arriving[crossed].defined()) --crossed;
      add_zero_curvature({recorded.chain.data(), crossed}, node->next_edges(), node->input_info_,
                         grads);
    }
    grads.emplace_back();  // for `call`
    return grads;
  }

 private:
  using Node = torch::autograd::CppNode<FusedPostops>;

  // The node that holds `ctx`, or null if something other than the autograd engine called it.
  static const Node* running_node(const AutogradContext* ctx) {
    const torch::autograd::Node* running = torch::autograd::get_current_node().get();
    if (const auto* on_view = dynamic_cast<const torch::autograd::CopySlices*>(running)) {
      running = on_view->fn.get();
    }
    const auto* node = dynamic_cast<const Node*>(running);
    return node && &node->ctx_ == ctx ? node : nullptr;
  }
};

// Copies what is to be saved and cannot be: an inference tensor, or what the call overwrites.
at::Tensor apply(Call& call, at::Tensor input, at::TensorList operands) {
  const SavePlan& plan = call.plan;
  if (input.is_inference() && !plan.snapshots.empty() && plan.snapshots[0] == 0)
    input = input.clone();
  c10::SmallVector<at::Tensor, kMaxPassOperands> kept(operands);
  for (const int i : plan.operands) {
    if (kept[i].is_inference() || (call.criteria.inplace && shares_memory(kept[i], input)))
      kept[i] = kept[i].clone();
  }
  return FusedPostops::apply(input, at::TensorList(kept), &call)[0];
}

at::Tensor chain_with_autograd(const at::Tensor& input, at::IntArrayRef codes,
                               at::ArrayRef<double> numbers, at::TensorList operands) {
  if (!needs_grad(input, operands)) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return private_ops::chain(input, {codes, numbers}, operands);
  }
  const Chain chain = decode_one_pass({codes, numbers}, operands.size());
  Call call{chain,
            {codes, numbers},
            SaveCriteria::of(Wanted::of(input, operands), input, operands, false)};
  return apply(call, input, operands);
}

}  // namespace

bool needs_grad(const at::Tensor& input, at::TensorList operands) {
  return (input.requires_grad() || any_requires_grad(operands)) && at::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

void check_recorded_write(const at::Tensor& input) {
  torch::autograd::check_inplace(input, /*requires_grad=*/true);
}

bool try_record_inplace(const Chain& chain, const at::Tensor& input, Encoded encoded,
                        at::TensorList operands) {
  Call call{chain, encoded, SaveCriteria::of(Wanted::of(input, operands), input, operands, true)};
  if (input.is_view() && !call.plan.snapshots.empty()) return false;
  apply(call, input, operands);
  // Compiled autograd asserts that the set is empty. It has done its job, and `input` keeps it
  // alive.
  call.ctx->mark_dirty({});
  return true;
}

TORCH_LIBRARY_IMPL(torch_postops, Autograd, m) { m.impl("_chain", TORCH_FN(chain_with_autograd)); }

}  // namespace postops
