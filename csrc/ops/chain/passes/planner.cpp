#include "ops/chain/passes/planner.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cmath>

#include "kernels/cpu/engine.h"
#include "ops/chain/overlap.h"
#include "ops/chain/passes/rounding.h"

namespace postops {
namespace {

Parameter parameter_of(const Number& number, at::ScalarType input_type) {
  Parameter parameter{};
  if (input_type == at::kDouble) {
    parameter.f64 = number.real;
  } else if (at::isFloatingType(input_type)) {
    parameter.f32 = number.real;
  } else {
    parameter.whole = *number.whole;
  }
  return parameter;
}

bool same_addresses(const Layout& x, const Layout& y) {
  return x.rank == y.rank && std::equal(x.size, x.size + x.rank, y.size) &&
         std::equal(x.stride, x.stride + x.rank, y.stride);
}

// Leaves out the roundings of what has been rounded already.
void plan_roundings(const Chain& chain, at::ScalarType input, Program& program) {
  Rounding rounded = rounding_to(input);
  for (size_t k = 0; k < chain.size(); ++k) {
    const Rounding rounding = chain[k].rounding;
    // The first step's input may come from a normalisation, in float32 whatever its dtype.
    if (rounding != rounded || k == 0) program.steps[k].value_rounding = rounding;
    rounded = chain[k].traits().exact_value ? rounding : Rounding::none;
  }
  rounded = rounding_to(Dtypes(chain, input).result);
  for (int k = int(chain.size()) - 1; k >= 0; --k) {
    const Rounding rounding = chain[k].rounding;
    const bool stays_rounded = chain[k].traits().exact_grad && rounding == rounded;
    const bool store_rounds = k == 0 && rounding == rounding_to(input);
    if (!stays_rounded && !store_rounds) program.steps[k].grad_rounding = rounding;
    rounded = rounding;
  }
}

// Unlike `to`, this leaves an expanded tensor expanded.
at::Tensor converted(const at::Tensor& tensor, at::ScalarType dtype) {
  at::DimVector sizes(tensor.sizes());
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0) sizes[d] = 1;
  }
  if (tensor.sizes().equals(sizes)) return tensor.to(dtype);
  return tensor.as_strided(sizes, tensor.strides()).to(dtype).expand(tensor.sizes());
}

const Engine& engine_of(const at::Tensor& tensor) {
  const Engine* engine = engine_for(tensor.device().type());
  TORCH_CHECK_NOT_IMPLEMENTED(engine, "torch_postops was built without kernels for ",
                              tensor.device());
  return *engine;
}

}  // namespace

DType dtype_of(at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return DType::f32;
    case at::kDouble:
      return DType::f64;
    case at::kHalf:
      return DType::f16;
    case at::kBFloat16:
      return DType::bf16;
    case at::kChar:
      return DType::i8;
    case at::kShort:
      return DType::i16;
    case at::kInt:
      return DType::i32;
    case at::kLong:
      return DType::i64;
    case at::kByte:
    case at::kBool:
      return DType::u8;
    default:
      TORCH_INTERNAL_ASSERT(false, "unchecked dtype ", type);
  }
}

Instruction instruction_of(const Step& step, at::ScalarType dtype) {
  Instruction instruction;
  instruction.code = step.code;
  instruction.saturate = step.saturate;
  instruction.a = parameter_of(step.first, dtype);
  instruction.b = parameter_of(step.second, dtype);
  if ((step.code == Code::clamp || step.code == Code::hardtanh) &&
      std::isunordered(step.first.real, step.second.real)) {
    instruction.code = Code::clamp_min;
    instruction.a = parameter_of({NAN, std::nullopt}, dtype);
  }
  return instruction;
}

Planner::Planner(const Chain& chain, const at::Tensor& source, at::ScalarType input,
                 at::IntArrayRef order, const at::Tensor* destination)
    : source_(source),
      dtype_(converts(chain) ? Dtypes(chain, input).computed : source.scalar_type()),
      order_(order),
      destination_(destination),
      whole_(place(source, source.dim())) {
  pass_.dtype = dtype_of(dtype_);
  pass_.numel = source.numel();
  pass_.program.count = chain.size();
  for (size_t k = 0; k < chain.size(); ++k)
    pass_.program.steps[k] = instruction_of(chain[k], dtype_);
  if (computed_type(dtype_) == at::kFloat) plan_roundings(chain, input, pass_.program);
  read(source, whole_, /*as_it_is=*/dequantizes(chain) && dtype_ == at::kFloat);
}

std::optional<Layout> Planner::layout_of(const at::Tensor& tensor,
                                         const Placement& placement) const {
  const at::IntArrayRef sizes = source_.sizes(), strides = tensor.strides();
  Layout layout;
  int64_t size = 1, stride = 0;  // the dimension being merged
  const auto close = [&] {
    if (size == 1) return true;
    if (layout.rank == kMaxDims) return false;
    layout.size[layout.rank] = size;
    layout.stride[layout.rank++] = stride;
    return true;
  };
  for (auto d = order_.rbegin(); d != order_.rend(); ++d) {
    if (sizes[*d] == 1) continue;
    const int64_t next = placement.varies_along(*d) ? strides[*d - placement.first_dim] : 0;
    if (next != size * stride) {
      if (!close()) return std::nullopt;
      size = 1, stride = next;
    }
    size *= sizes[*d];
  }
  if (stride != 0 && !close()) return std::nullopt;
  return layout;
}

// An element that is written only by the lane that read it is safe.
bool Planner::would_be_overwritten(const at::Tensor& tensor, const Layout& layout) const {
  if (!destination_ || !byte_ranges_meet(tensor, *destination_)) return false;
  const std::optional<Layout> written = layout_of(*destination_, whole_);
  return written &&
         !(tensor.const_data_ptr() == destination_->const_data_ptr() &&
           tensor.itemsize() == destination_->itemsize() && same_addresses(layout, *written));
}

// Engines convert on the fly between float32 and the 16-bit floats, and no others.
bool Planner::engines_take(at::ScalarType dtype) const {
  return dtype == dtype_ || dtype == computed_type(dtype_) || computed_type(dtype) == dtype_;
}

at::Tensor Planner::empty_dense(at::ScalarType dtype) const {
  return at::empty_permuted(source_.sizes(), order_, source_.options().dtype(dtype));
}

int8_t Planner::add_view(const at::Tensor& tensor, const Layout& layout, bool written,
                         bool summed) {
  TORCH_INTERNAL_ASSERT(pass_.view_count < kMaxViews);
  void* data = written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  pass_.views[pass_.view_count] = {data, dtype_of(tensor.scalar_type()), written, summed, layout};
  return pass_.view_count++;
}

void Planner::make_room_for(const at::Tensor& tensor) {
  if (tensor.scalar_type() == dtype_) return;
  dtype_ = computed_type(dtype_);
  pass_.dtype = dtype_of(dtype_);
}

int8_t Planner::read_snapshot(const at::Tensor& snapshot) {
  make_room_for(snapshot);
  return read(snapshot, whole_);
}

int8_t Planner::write_snapshot(const at::Tensor& snapshot) {
  make_room_for(snapshot);
  return write(snapshot);
}

int8_t Planner::read(const at::Tensor& tensor, const Placement& placement, bool as_it_is) {
  const std::optional<Layout> layout = layout_of(tensor, placement);
  if (!as_it_is && !engines_take(tensor.scalar_type())) {
    const at::ScalarType dtype = tensor.scalar_type() == at::kBool ? dtype_ : computed_type(dtype_);
    // A fake quantisation reads its zero points twice.
    if (!tensor.is_same(last_converted_.first))
      last_converted_ = {tensor, converted(tensor, dtype)};
    return read(copies_.emplace_back(last_converted_.second), placement);
  }
  if (!layout) {
    const at::Tensor values = aligned(tensor, placement, source_.dim());
    const at::Tensor& dense = copies_.emplace_back(empty_dense(tensor.scalar_type()).copy_(values));
    return read(dense, whole_, as_it_is);
  }
  if (would_be_overwritten(tensor, *layout)) {
    return read(copies_.emplace_back(tensor.clone()), placement, as_it_is);
  }
  return add_view(tensor, *layout, /*written=*/false, /*summed=*/false);
}

at::Tensor Planner::substitute_for(const at::Tensor& target, const Placement& placement) {
  const at::ScalarType dtype =
      placement.varies == whole_.varies && engines_take(target.scalar_type())
          ? target.scalar_type()
          : computed_type(dtype_);
  substitutes_.push_back({empty_dense(dtype), target, placement});
  return substitutes_.back().dense;
}

int8_t Planner::write(const at::Tensor& tensor) { return write_operand_grad(tensor, whole_); }

int8_t Planner::write_operand_grad(const at::Tensor& grad, const Placement& placement) {
  const std::optional<Layout> layout = layout_of(grad, placement);
  const bool summed = placement.varies != whole_.varies;
  const bool is_quantized = dtype_ == at::kFloat && !grad.is_floating_point();
  if (!layout || !(summed || is_quantized || engines_take(grad.scalar_type()))) {
    return write(substitute_for(grad, placement));
  }
  if (summed) sums_.push_back(grad);
  return add_view(grad, *layout, /*written=*/true, summed);
}

int8_t Planner::draw(const at::Tensor& rate) {
  const double p = *rate.const_data_ptr<double>();
  TORCH_CHECK_VALUE(0 <= p && p <= 1, "fused_postops: a dropout's p must be from 0 to 1, got ", p);
  const int8_t index = add_view(rate, {}, /*written=*/false, /*summed=*/false);
  const auto threshold = uint32_t(std::min<int64_t>(std::llround(p * 0x1p32), UINT32_MAX));
  pass_.views[index] = {nullptr, DType::u8, false, false, {}, Holds::draws, threshold};
  return index;
}

int8_t Planner::read_bits(const at::Tensor& plane) {
  if (on_gpu(source_.device())) {
    const bool is_overwritten = destination_ && byte_ranges_meet(plane, *destination_);
    const int8_t index = add_view(is_overwritten ? copies_.emplace_back(plane.clone()) : plane, {},
                                  /*written=*/false, /*summed=*/false);
    pass_.views[index].holds = Holds::bits;
    return index;
  }
  const at::Tensor& mask =
      copies_.emplace_back(at::empty({8 * plane.numel()}, plane.options().dtype(at::kBool)));
  cpu::unpack_bits(plane.const_data_ptr<uint8_t>(), plane.numel(), mask.mutable_data_ptr<bool>());
  const Layout dense = pass_.numel == 1 ? Layout{} : Layout{1, {pass_.numel}, {1}};
  return add_view(mask, dense, /*written=*/false, /*summed=*/false);
}

void Planner::prepend(const Chain& steps, at::TensorList operands) {
  Program& program = pass_.program;
  const int count = steps.size();
  TORCH_INTERNAL_ASSERT(program.count + count <= kMaxPassSteps);
  for (int k = program.count - 1; k >= 0; --k) {
    Instruction& moved = program.steps[k + count] = program.steps[k];
    if (moved.replay_from > 0) moved.replay_from += count;
  }
  program.first += count, program.count += count;
  for (int k = 0; k < count; ++k) {
    program.steps[k] = instruction_of(steps[k], dtype_);
    if (steps[k].operand == kNone) continue;
    const at::Tensor& operand = operands[steps[k].operand];
    bind_operand(k, operand, place(operand, source_.dim(), steps[k].dim));
  }
}

void Planner::bind_operand(int k, const at::Tensor& operand, const Placement& placement) {
  Instruction& instruction = pass_.program.steps[k];
  if (instruction.code == Code::dropout && operand.scalar_type() != at::kBool) {
    instruction.operand = operand.is_floating_point() ? draw(operand) : read_bits(operand);
    return;
  }
  if (operand.device() == source_.device()) {
    const bool is_mask = operand.scalar_type() == at::kBool &&
                         traits_of(instruction.code).takes_mask &&
                         (at::isFloatingType(dtype_) || on_gpu(source_.device()));
    instruction.operand = read(operand, placement, is_mask);
    return;
  }
  // A CPU scalar beside a CUDA input travels as a number, with no copy to the device.
  const int64_t whole = operand.is_floating_point() ? 0 : operand.item<int64_t>();
  const Number number{operand.item<double>(), whole};
  instruction.a = parameter_of(number, dtype_);
}

void Planner::bind_masks(const at::Tensor& masks) {
  const at::Tensor& dense = copies_.emplace_back(masks.contiguous());
  pass_.masks = const_cast<uint8_t*>(dense.const_data_ptr<uint8_t>());
  pass_.mask_planes = masks.size(0);
  pass_.plane_bytes = masks.size(1);
}

void Planner::deliver_substitutes() const {
  for (const auto& [dense, target, placement] : substitutes_) {
    const at::Tensor view = aligned(target, placement, source_.dim());
    view.copy_(rounded_once(dense.sum_to_size(view.sizes()), view.scalar_type()));
  }
}

void Planner::run_forward() {
  const c10::DeviceGuard guard(source_.device());
  engine_of(source_).forward(pass_);
  deliver_substitutes();
}

void Planner::run_backward() {
  const c10::DeviceGuard guard(source_.device());
  engine_of(source_).backward(pass_, sums_);
  deliver_substitutes();
}

}  // namespace postops
