// How threads share the input of a batch or group norm, so that each keeps meeting the same cells.
//
// Along planes, a team takes one piece of one plane. Down columns, which suits short planes, a
// block takes some columns of the [rows, channels * plane] matrix, and each of its teams every so
// many rows. Either leaves pairs of partial sums with the shape [images, parts, channels, pieces].
#pragma once

#include "kernels/cuda/work.cuh"

namespace postops::cuda {

// In double precision, so that a variance can be taken from raw sums without cancelling.
struct alignas(16) SumPair {
  double first, second;
};

struct CellWalk {
  static constexpr int kThreads = 256;

  bool is_along_planes;
  int pack;
  Teams teams;
  int64_t parts, pieces;
  int64_t length;  // of a plane's piece, or the rows of a part
  int64_t tiles;   // the blocks that lie side by side in a row
  int64_t blocks;
  SumPair* partials = nullptr;
  int64_t count = 0;  // of the partials

  CellWalk(const CellNorm& norm, int pack_size)
      : is_along_planes(norm.is_walked_along_planes()), pack(pack_size) {
    is_along_planes ? cut_planes(norm) : cut_columns(norm, norm.line() / pack);
  }

  // For a kernel that leaves partial sums.
  CellWalk(const CellNorm& norm, bool are_aligned, const Queue& queue)
      : CellWalk(norm, are_aligned && norm.line() % kWidePack == 0 ? kWidePack : 1) {
    count = norm.images * parts * norm.channels * pieces;
    partials = static_cast<SumPair*>(queue.scratch(count * sizeof(SumPair)));
  }

  Blocks grid() const { return {blocks, kThreads, 2 * sizeof(double) * pack * kThreads}; }

 private:
  // A thread needs the first to earn back finding its place. With more than the second, the last
  // blocks would leave most of the GPU idle.
  static constexpr int64_t kFewestValues = 32, kMostValues = 256;
  static constexpr int64_t kBlocksToFillGpu = 8 * kMultiprocessors;

  static int64_t values_for_a_thread(const CellNorm& norm) {
    const int64_t numel = norm.images * norm.rows * norm.channels * norm.plane;
    return std::clamp(numel / (kBlocksToFillGpu * kThreads), 2 * kFewestValues, kMostValues);
  }

  void cut_planes(const CellNorm& norm) {
    teams = Teams::sharing(norm.plane / kFewestValues, kThreads, kWarpSize);
    const int64_t step = teams.lanes * pack;
    const int64_t wanted = divide_up(norm.plane, teams.lanes * values_for_a_thread(norm));
    length = divide_up(norm.plane, wanted * step) * step;
    parts = norm.rows, pieces = divide_up(norm.plane, length), tiles = 1;
    blocks = divide_up(norm.images * norm.rows * norm.channels * pieces, teams.count);
  }

  void cut_columns(const CellNorm& norm, int64_t packs) {
    // Where there are few rows, the teams are wider, so that each still gets several.
    const int64_t most_teams = std::clamp<int64_t>(norm.rows * pack / kFewestValues, 1, 8);
    tiles = divide_up(packs, kThreads / most_teams);
    teams.lanes = divide_up(packs, tiles), teams.count = kThreads / teams.lanes;
    const int64_t wanted = divide_up(norm.rows, teams.count * values_for_a_thread(norm) / pack);
    length = divide_up(norm.rows, wanted * teams.count) * teams.count;
    parts = divide_up(norm.rows, length), pieces = norm.plane;
    blocks = norm.images * parts * tiles;
  }
};

// One thread's packs.
template <int N>
class CellShare {
 public:
  // The kernel before has left the end of the tensor in the L2 cache, or else its start.
  POSTOPS_INLINE CellShare(const CellNorm& norm, const CellWalk& walk, bool starts_at_end)
      : norm_(norm),
        walk_(walk),
        team_(walk.teams),
        block_(starts_at_end ? gridDim.x - 1 - blockIdx.x : blockIdx.x) {
    walk.is_along_planes ? place_on_plane() : place_on_columns();
  }

  POSTOPS_INLINE bool is_empty() const { return count_ == 0; }
  POSTOPS_INLINE int count() const { return count_; }
  POSTOPS_INLINE int64_t image() const { return image_; }
  // Element j of every pack has this channel.
  POSTOPS_INLINE int64_t channel(int j) const {
    if (walk_.is_along_planes) return column_;
    return norm_.plane == 1 ? column_ + j : (column_ + j) / norm_.plane;
  }
  POSTOPS_INLINE int64_t cell(int j) const { return image_ * norm_.channels + channel(j); }
  POSTOPS_INLINE Packs<N, 1> first_pack() const { return {first_, step_, count_}; }

  template <int U, class Function>
  POSTOPS_INLINE void for_each(Function function) const {
#pragma unroll 1
    for (Packs<N, U> packs{first_, step_, count_}; packs.has(0); packs = packs.next()) {
      function(packs);
    }
  }

  // `sums` has the first sum of each element of a pack, and then the second. The whole block must
  // call this.
  POSTOPS_INLINE void leave_partials(const double (&sums)[2 * N]) const {
    if (walk_.is_along_planes) {
      double pair[2] = {};
      POSTOPS_UNROLL
      for (int j = 0; j < N; ++j) pair[0] += sums[j], pair[1] += sums[N + j];
      team_.add_up(pair);
      const int64_t partial = int64_t(block_) * walk_.teams.count + team_.level;
      if (team_.lane == 0 && partial < walk_.count) {
        write(walk_.partials + partial, {pair[0], pair[1]});
      }
      return;
    }
    const int columns = team_.lanes * N;
    const int64_t width = norm_.channels * norm_.plane, start = int64_t(tile()) * columns;
    add_up_teams<N>(walk_.teams, sums, [&](int place, double total) {
      const int column = place < columns ? place : place - columns;
      SumPair* pair = walk_.partials + slab() * width + start + column;
      if (start + column < width) write(place < columns ? &pair->first : &pair->second, total);
    });
  }

 private:
  POSTOPS_INLINE uint32_t slab() const { return block_ / uint32_t(walk_.tiles); }
  POSTOPS_INLINE uint32_t tile() const { return block_ % uint32_t(walk_.tiles); }

  POSTOPS_INLINE void place_on_plane() {
    const int64_t piece = int64_t(block_) * walk_.teams.count + team_.level;
    const int64_t plane = piece / walk_.pieces, row = plane / norm_.channels;
    const int64_t start = (piece - plane * walk_.pieces) * walk_.length;
    image_ = row / norm_.rows, column_ = plane - row * norm_.channels;
    first_ = plane * norm_.plane + start + team_.lane * N, step_ = team_.lanes * N;
    count_ = steps_within(norm_.plane - start, team_.lane * N, team_.lanes * N);
    if (image_ >= norm_.images) count_ = 0;
  }

  POSTOPS_INLINE void place_on_columns() {
    const int64_t width = norm_.channels * norm_.plane;
    const int64_t row = slab() % uint32_t(walk_.parts) * walk_.length;
    image_ = slab() / uint32_t(walk_.parts);
    column_ = (int64_t(tile()) * team_.lanes + team_.lane) * N;
    first_ = (image_ * norm_.rows + row + team_.level) * width + column_;
    step_ = walk_.teams.count * width;
    count_ = steps_within(norm_.rows - row, team_.level, walk_.teams.count);
    if (column_ >= width || team_.level >= walk_.teams.count) count_ = 0;
  }

  POSTOPS_INLINE int steps_within(int64_t left, int first, int step) const {
    const int length = int(left < walk_.length ? left : walk_.length);
    return length > first ? (length - first + step - 1) / step : 0;
  }

  const CellNorm& norm_;
  const CellWalk& walk_;
  const Team team_;
  const uint32_t block_;
  int64_t first_, step_, image_;
  int64_t column_;  // along planes, the channel
  int count_;
};

// A team adds up the partial sums of some neighbouring channels in some images. It takes
// term(cell, pair) of each. Every thread of the block must call this.
template <class Term>
POSTOPS_INLINE SumPair add_up_partials(const CellNorm& norm, const CellWalk& walk, const Team& team,
                                       int64_t first_image, int64_t images, int64_t first_channel,
                                       int64_t channels, Term term) {
  const int64_t run = channels * walk.pieces, count = images * walk.parts * run;
  double sums[2] = {};
#pragma unroll 4
  for (int64_t i = team.lane; i < count; i += team.lanes) {
    const int64_t slab = run == 1 ? i : i / run, rest = i - slab * run;
    const int64_t first = ((first_image * walk.parts + slab) * norm.channels + first_channel);
    const int64_t image = first_image + (images == 1 ? 0 : slab / walk.parts);
    const int64_t channel = first_channel + (channels == 1 ? 0 : rest / walk.pieces);
    const SumPair pair =
        term(image * norm.channels + channel, read(walk.partials + first * walk.pieces + rest));
    sums[0] += pair.first, sums[1] += pair.second;
  }
  team.add_up(sums);
  return {sums[0], sums[1]};
}

// One team's statistic. One past the last has no images.
struct Statistic {
  int64_t image, images, first_channel, first_cell;
  double terms;

  POSTOPS_INLINE Statistic(const CellNorm& norm, int64_t number)
      : first_cell(number * norm.per_statistic),
        terms(double(norm.rows * norm.plane * norm.per_statistic)) {
    image = first_cell / norm.channels, first_channel = first_cell - image * norm.channels;
    images = image < norm.images;
  }
};

// Enough lanes that each adds up only a few of so many partial sums.
inline Teams teams_for_partials(int64_t count) { return Teams::sharing(divide_up(count, 4), 128); }

// A kernel's argument.
template <class Work>
struct Walked {
  Work work;
  CellWalk walk;
  Teams adding;  // the teams that add up the partial sums
};

template <class T>
POSTOPS_INLINE T* table_entry(const CellNorm& norm, CellRow line, int64_t cell) {
  return static_cast<T*>(norm.table) + line * norm.images * norm.channels + cell;
}

}  // namespace postops::cuda
