// Runs the works of csrc/kernels/common/gpu_work.h, with a list of what each may touch.
#include "work.h"

#include <cstring>

#include "kernels/cuda/work.h"
#include "launch.h"

namespace simulation {
namespace {

using namespace postops;

size_t bytes_of(const Array& array, int64_t count) { return count * element_bytes(array.dtype); }
size_t computed_bytes(DType dtype, int64_t count) {
  return count * element_bytes(computed_dtype(dtype));
}

void reads(Launch& launch, std::initializer_list<Array> arrays, int64_t count, int trips = 1) {
  for (const Array& array : arrays) launch.reads(array.data, bytes_of(array, count), trips);
}
void writes(Launch& launch, std::initializer_list<Array> arrays, int64_t count) {
  for (const Array& array : arrays) launch.writes(array.data, bytes_of(array, count));
}

size_t table_bytes(const RowNorm& norm) {
  return computed_bytes(norm.input.dtype, (1 + norm.subtracts_mean) * norm.rows);
}
size_t table_bytes(const CellNorm& norm) {
  return computed_bytes(norm.input.dtype, kCellRows * norm.images * norm.channels);
}
int64_t numel_of(const CellNorm& norm) {
  return norm.images * norm.rows * norm.channels * norm.plane;
}

// Each returns the work's name for the counts.

const char* describe(const RowForward& work, Launch& launch) {
  const RowNorm& norm = work.norm;
  reads(launch, {norm.input}, norm.rows * norm.width);
  writes(launch, {work.result}, norm.rows * norm.width);
  reads(launch, {norm.weight, work.bias}, norm.width);
  writes(launch, {work.weight_copy, work.bias_copy}, norm.width);
  launch.add(norm.table, table_bytes(norm), work.measures, work.measures * table_bytes(norm));
  return "row norm";
}

const char* describe(const RowBackward& work, Launch& launch) {
  const RowNorm& norm = work.norm;
  reads(launch, {norm.input, work.grad}, norm.rows * norm.width);
  writes(launch, {work.input_grad}, norm.rows * norm.width);
  reads(launch, {norm.weight}, norm.width);
  writes(launch, {work.weight_grad, work.bias_grad}, norm.width);
  launch.reads(norm.table, table_bytes(norm));
  return "row norm backward";
}

const char* describe(const CellForward& work, Launch& launch) {
  const CellNorm& norm = work.norm;
  reads(launch, {norm.input}, numel_of(norm));
  reads(launch, {norm.weight, norm.bias}, norm.channels);
  writes(launch, {work.weight_copy, work.bias_copy, work.running_mean, work.running_variance},
         norm.channels);
  launch.writes(norm.table, table_bytes(norm));
  return "cell statistics";
}

const char* describe(const CellResult& work, Launch& launch) {
  const CellNorm& norm = work.norm;
  reads(launch, {norm.input, work.residual}, numel_of(norm));
  writes(launch, {work.result}, numel_of(norm));
  launch.writes(work.activation.mask, numel_of(norm) / 8);
  reads(launch, {norm.bias}, norm.channels);
  launch.reads(norm.table, table_bytes(norm));
  return "cell norm";
}

const char* describe(const CellBackward& work, Launch& launch) {
  const CellNorm& norm = work.norm;
  reads(launch, {norm.input, work.grad}, numel_of(norm), /*trips=*/2);
  launch.reads(work.activation.mask, (numel_of(norm) + 7) / 8, /*trips=*/2);
  writes(launch, {work.input_grad, work.activation_grad}, numel_of(norm));
  reads(launch, {norm.weight, norm.bias}, norm.channels);
  writes(launch, {work.weight_grad, work.bias_grad}, norm.channels);
  launch.reads(norm.table, table_bytes(norm));
  return "cell norm backward";
}

void describe(const SoftmaxPass& pass, int64_t rows, bool writes_numbers, Launch& launch) {
  const size_t element = element_bytes(pass.dtype);
  const auto extent = [&](const LogitStrides& strides) {
    const int64_t last =
        (rows / pass.inner - 1) * strides.outer + (pass.classes - 1) * strides.classes;
    return (last + pass.inner) * element;
  };
  launch.reads(pass.logits, extent(pass.strides),
               /*trips=*/1 + (writes_numbers && pass.is_detailed));
  launch.add(pass.written, extent(pass.written_strides), true, rows * pass.classes * element);
  launch.reads(pass.labels, rows * sizeof(int64_t));
  launch.reads(pass.smoothing, computed_bytes(pass.dtype, pass.classes));
  const int moments = pass.is_detailed ? kMoments : kPlainMoments;
  const int slopes = pass.is_detailed ? kSlopes : kPlainSlopes;
  for (int line = 0; line < (writes_numbers ? moments : slopes); ++line) {
    const size_t bytes = computed_bytes(pass.dtype, rows);
    launch.add(
        static_cast<char*>(pass.numbers) + computed_bytes(pass.dtype, line * pass.numbers_stride),
        bytes, writes_numbers, writes_numbers * bytes);
  }
}

const char* describe(const SoftmaxMoments& work, Launch& launch) {
  return describe(work.pass, work.rows, /*writes_numbers=*/true, launch), "softmax";
}

const char* describe(const SoftmaxGradient& work, Launch& launch) {
  return describe(work.pass, work.rows, /*writes_numbers=*/false, launch), "softmax backward";
}

const char* describe(const Rotation& work, Launch& launch) {
  for (const Rotation::Strided* tensor : {&work.input, &work.cos, &work.sin}) {
    int64_t extent = 2 * work.half;
    for (int d = 0; d < Rotation::kDims; ++d) extent += (work.sizes[d] - 1) * tensor->strides[d];
    reads(launch, {tensor->array}, extent);
  }
  writes(launch, {work.result.array},
         work.sizes[0] * work.sizes[1] * work.sizes[2] * 2 * work.half);
  return "rotation";
}

// The CPU runs the same code for these, and the sanitizers check it there.
const char* describe(const RowLabels&, Launch&) { return "criterion"; }
const char* describe(const RowLosses&, Launch&) { return "criterion"; }
const char* describe(const RowSlopes&, Launch&) { return "criterion"; }

}  // namespace

void run_work(const GpuWork& work) {
  std::vector<c10::DataPtr> scratch;
  const cuda::Queue queue{
      nullptr, [&](size_t bytes) {
        void* data = scratch.emplace_back(c10::GetCPUAllocator()->allocate(bytes)).get();
        return std::memset(data, 0xff, bytes);  // NaN, for what is read before it is written
      }};
  needs_fibers = true;
  std::visit(
      [&](const auto& chosen) {
        Launch launch;
        launch.run(describe(chosen, launch), [&] { cuda::launch(chosen, queue); });
      },
      work);
}

}  // namespace simulation
