#include "ops/attention/threads.h"

#include "ops/product/parts.h"

namespace postops::cpu {
namespace {

const AttentionKernels& kernels() { return best_kernel().attention; }

int64_t threads_of(const Attention& a) {
  return threads_for(double(a.batch) * a.heads * a.queries * a.keys *
                     (a.key_width + a.value_width));
}

int64_t query_blocks(const Attention& a) { return at::ceil_div(a.queries, kQueriesInABlock); }

// Causal attention's last queries take longest, so they come first.
Range block_of_queries(const Attention& a, int64_t index) {
  const int64_t first = (query_blocks(a) - 1 - index) * kQueriesInABlock;
  return {first, std::min(first + kQueriesInABlock, a.queries)};
}

// One block of queries of one head, among those of the whole batch.
ScoreRange queries_of_task(const Attention& a, int64_t task) {
  const int64_t head = task / query_blocks(a) % a.heads;
  return {task / query_blocks(a) / a.heads,
          {head, head + 1},
          block_of_queries(a, task % query_blocks(a)),
          {0, a.keys}};
}

// A unit is one head of keys, with the heads of queries that share it.
ScoreRange keys_of_unit(const Attention& a, int64_t unit, Range keys) {
  const int64_t head = unit % a.key_heads * a.group_size();
  return {unit / a.key_heads, {head, head + a.group_size()}, {0, a.queries}, keys};
}

// The floats in one key's two gradients, which a thread holds as whole vectors.
int64_t sums_of_a_key(const Attention& a) {
  constexpr int64_t kMostLanes = kLongestTile / kTileVectors;
  return at::round_up(a.key_width, kMostLanes) + at::round_up(a.value_width, kMostLanes);
}

bool key_sums_fit(const Attention& a) { return a.keys * sums_of_a_key(a) <= kMostKeySums; }

// One thread takes a unit in five products. Several can share it in seven, by computing the scores
// once for the queries' gradients and again for the keys', or for the mask's.
constexpr double kCostOfSharing = 7.0 / 5;

// Whatever shares rows of the mask is one task, which adds to their gradient in order. If there are
// enough such tasks, they give the other gradients too, and this returns true.
bool sum_mask_grad(const Attention& a, const AttentionGrads& grads) {
  const int64_t threads = threads_of(a), batches = grads.mask.batch_stride ? a.batch : 1;
  const int64_t groups = grads.mask.head_stride ? a.key_heads : 1;
  const bool gives_all = key_sums_fit(a) && at::round_up(batches * groups, threads) <=
                                                kCostOfSharing * batches * groups;
  if (gives_all) {
    take_turns(batches * groups, threads, [&](int64_t task) {
      const Range own = part_of(a.batch, task / groups, batches),
                  key_heads = part_of(a.key_heads, task % groups, groups);
      for (int64_t batch = own.begin; batch < own.end; ++batch) {
        for (int64_t head = key_heads.begin; head < key_heads.end; ++head)
          kernels().backward(a, grads, keys_of_unit(a, batch * a.key_heads + head, {0, a.keys}));
      }
    });
    return true;
  }
  const int64_t heads = grads.mask.head_stride ? a.heads : 1;
  const AttentionGrads only_mask{grads.output, {}, {}, {}, grads.mask};
  take_turns(batches * heads * query_blocks(a), threads, [&](int64_t task) {
    const Range own = part_of(a.batch, task / query_blocks(a) / heads, batches);
    for (int64_t batch = own.begin; batch < own.end; ++batch) {
      kernels().backward(a, only_mask,
                         {batch,
                          part_of(a.heads, task / query_blocks(a) % heads, heads),
                          block_of_queries(a, task % query_blocks(a)),
                          {0, a.keys}});
    }
  });
  return false;
}

}  // namespace

void attend(const Attention& a) {
  take_turns(a.batch * a.heads * query_blocks(a), threads_of(a),
             [&](int64_t task) { kernels().forward(a, queries_of_task(a, task)); });
}

void attend_backward(const Attention& a, const AttentionGrads& given) {
  if (given.mask.data && sum_mask_grad(a, given)) return;
  const AttentionGrads all{given.output, given.query, given.key, given.value, {}};
  const AttentionGrads of_queries{given.output, given.query, {}, {}, {}},
      of_keys{given.output, {}, given.key, given.value, {}};
  const bool wants_queries = given.query.data, wants_keys = given.key.data || given.value.data;
  const int64_t threads = threads_of(a), units = a.batch * a.key_heads, rest = units % threads;
  const int64_t whole = !(wants_queries && wants_keys && key_sums_fit(a)) ? 0
                        : rest * kCostOfSharing < threads                 ? units - rest
                                                                          : units;

  // Each part of the keys reads all the queries again, so there are only enough to keep threads
  // busy.
  const int64_t most_keys = kMostKeySums / sums_of_a_key(a) - kKeysInABlock;
  const int64_t key_parts =
      std::min(at::ceil_div(a.keys, kKeysInABlock),
               std::max(at::ceil_div(a.keys, most_keys),
                        at::ceil_div(4 * threads, std::max<int64_t>(units - whole, 1))));
  const int64_t key_tasks = wants_keys * (units - whole) * key_parts,
                in_unit = a.group_size() * query_blocks(a);
  take_turns(whole + key_tasks + wants_queries * (units - whole) * in_unit, threads,
             [&](int64_t task) {
               if (task < whole)
                 return kernels().backward(a, all, keys_of_unit(a, task, {0, a.keys}));
               task -= whole;
               if (task >= key_tasks)
                 return kernels().backward(a, of_queries,
                                           queries_of_task(a, whole * in_unit + task - key_tasks));
               kernels().backward(
                   a, of_keys,
                   keys_of_unit(a, whole + task / key_parts,
                                part_of(a.keys, task % key_parts, key_parts, kKeysInABlock)));
             });
}

}  // namespace postops::cpu
