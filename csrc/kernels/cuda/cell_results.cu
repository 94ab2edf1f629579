// The result of a batch or group norm. Unlike a pass, a thread loads its cells' numbers only once.
#include "kernels/cuda/cell_activation.cuh"

namespace postops::cuda {
namespace {

constexpr int kResultPacks = 2;

__global__ void __launch_bounds__(CellWalk::kThreads, 3)
    cell_result_kernel(const __grid_constant__ Walked<CellResult> arguments) {
  constexpr int N = CellResult::kPack, U = kResultPacks;
  const CellResult& work = arguments.work;
  const Instruction& step = work.activation.step;
  const CellShare<N> share(work.norm, arguments.walk, /*starts_at_end=*/false);
  if (share.is_empty()) return;
  const Normaliser<float, N> normaliser(work.norm, share);
  Float x[N * U], skip[N * U];
  share.for_each<U>([&](const Packs<N, U>& packs) {
    const Fetched<float, N, U> input(work.norm.input, packs);
    const Fetched<float, N, U> residual(
        work.residual, {packs.first, packs.step, work.residual.data ? packs.present : 0});
    prefetch<float>(work.norm.input, packs.next());
    if (work.residual.data) prefetch<float>(work.residual, packs.next());
    input.unpack(x);
    POSTOPS_UNROLL
    for (int i = 0; i < N * U; ++i) x[i] = normaliser.from_centred(i, normaliser.centred(i, x[i]));
    if (work.residual.data) {
      round_values(step.value_rounding, x);
      residual.unpack(skip);
      POSTOPS_UNROLL
      for (int i = 0; i < N * U; ++i) x[i] = x[i] + skip[i];
    }
    ActivationTile tile{};
    if (work.activation.exists) {
      round_values(step.value_rounding, x);
      evaluate</*kTensorOperand=*/false, /*kRecords=*/true>(step, tile, x);
    }
    store<float>(work.result, packs, x);
    POSTOPS_UNROLL
    for (int u = 0; u < U; ++u) {
      if (!work.activation.mask || !packs.has(u)) continue;
      write(work.activation.mask + (packs.at(u) >> 3), uint8_t(tile.bits >> u * N));
    }
  });
}

}  // namespace

void launch(const CellResult& work, const Queue& queue) {
  const CellWalk walk(work.norm, CellResult::kPack);
  launch(cell_result_kernel, {work, walk, {}}, {walk.blocks, CellWalk::kThreads, 0}, queue);
}

}  // namespace postops::cuda
