// Computes attention's scores for a block of queries and a block of keys.
//
// A block has a row for each key, with the queries along the lanes. So a softmax needs no sum
// across lanes, and the keys and values enter the matrix kernel as they lie.
#pragma once

#include "kernels/cpu/attention/attention_pass.h"
#include "kernels/cpu/math.h"
#include "kernels/cpu/product/matrix_kernel.h"
#include "kernels/cpu/product/scratch.h"

namespace postops::cpu {
namespace {
namespace attention {

constexpr int kStep = kLanes<float>;
constexpr int64_t kQueries = kQueriesInABlock, kKeys = kKeysInABlock;
// Below this, a score's distance from its query's largest gives a weight of exactly 0.
constexpr float kNegligible = -88;

POSTOPS_INLINE Floats weight_for(Floats distance) {
  const Exponential e(at_least(distance, Floats(kNegligible)));
  return e.mantissa() * e.scale();
}

POSTOPS_INLINE Range block_at(int64_t first, int64_t size, int64_t end) {
  return {first, smaller(first + size, end)};
}

// Rows of this width lie so far apart in a buffer.
POSTOPS_INLINE int64_t pitch_for(int64_t width) { return rounded_up(width, kStep); }

// Hands out parts of the thread's scratch memory.
class Buffers {
 public:
  // A product writes whole slivers.
  float* take(int64_t rows, int64_t pitch) {
    return std::exchange(
        next_, next_ + rounded_up(rows, kSliverRows) * pitch + kLineBytes / sizeof(float));
  }

 private:
  float* next_ = own_scratch();
};

template <bool kReads>
void convert_rows(const Heads& tensor, int64_t batch, int64_t head, Range rows, int64_t width,
                  float* buffer) {
  if (kReads && width < pitch_for(width))
    std::memset(buffer, 0, rows.size() * pitch_for(width) * sizeof(float));
  convert_lines<kReads>(tensor.dtype, tensor.data, tensor.index_of(batch, head, rows.begin),
                        tensor.row_stride, buffer, pitch_for(width), rows.size(), width);
}

// From a row for each query, to the queries along the lanes. Spare lanes get zeros.
void lay_along_lanes(float* to, const float* rows, int64_t queries, int64_t width) {
  if (queries % kStep != 0) std::memset(to, 0, width * kQueries * sizeof(float));
  turn</*kToBuffer=*/true>(to, kQueries, rows, pitch_for(width), queries, width);
}

// Calls function(place) for each vector of a buffer that has this many columns in use.
template <class Function>
POSTOPS_INLINE void for_each_place(int64_t rows, int64_t columns, int64_t pitch,
                                   Function function) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t c = 0; c < columns; c += kStep) function(row * pitch + c);
  }
}

POSTOPS_INLINE Floats load(const float* from) { return read_vector<float>(from); }
POSTOPS_INLINE void store(float* to, Floats x) { write(to, x.native); }
template <class Mask>
POSTOPS_INLINE bool all_lanes(Mask mask) {
  return bits_of(mask) == (uint64_t(1) << kStep) - 1;
}

class Scores {
 public:
  Scores(const Attention& attention, Buffers& buffers, bool wants_slopes)
      : query_rows(buffers.take(kQueries, pitch_for(attention.key_width))),
        key_rows(buffers.take(kKeys, pitch_for(attention.key_width))),
        values(buffers.take(kKeys, kQueries)),
        slopes(wants_slopes && attention.step_count > 0 ? buffers.take(kKeys, kQueries) : nullptr),
        a_(attention),
        query_lanes_(buffers.take(attention.key_width, kQueries)),
        mask_rows_(buffers.take(kQueries, kKeys)),
        mask_lanes_(buffers.take(kKeys, kQueries)) {}

  [[gnu::noinline]] void start(int64_t batch, int64_t head, Range queries) {
    batch_ = batch, head_ = head, queries_ = queries;
    const int64_t pitch = pitch_for(a_.key_width);
    convert_rows<true>(a_.query, batch, head, queries, a_.key_width, query_rows);
    for_each_place(queries.size(), pitch, pitch,
                   [&](int64_t i) { store(query_rows + i, load(query_rows + i) * a_.scale); });
    lay_along_lanes(query_lanes_, query_rows, queries.size(), a_.key_width);
  }

  // The keys from this one on are hidden from all the queries.
  int64_t end_of_keys() const { return a_.is_causal ? smaller(a_.keys, queries_.end) : a_.keys; }
  int64_t lanes() const { return rounded_up(queries_.size(), kStep); }

  // Returns false, with nothing computed, if the mask hides all of these keys.
  bool compute(Range keys) {
    keys_ = keys;
    const MaskedBlock masked = a_.mask.data ? read_mask() : MaskedBlock::nowhere;
    if (masked == MaskedBlock::wholly) return false;
    convert_rows<true>(a_.key, batch_, head_ / a_.group_size(), keys, a_.key_width, key_rows);
    multiply_block({key_rows, pitch_for(a_.key_width), 1, 0}, keys.size(), a_.key_width,
                   query_lanes_, kQueries, lanes(), values, /*adds=*/false);
    for (int k = 0; k < a_.step_count; ++k) apply(a_.steps[k], k == 0);
    if (masked == MaskedBlock::partly) add_mask();
    if (a_.is_causal && keys.end - 1 > queries_.begin) hide_later_keys();
    return true;
  }

  // For the queries from `lane` on, a bit for each of the 32 keys from `row` on: whether dropout
  // keeps it.
  POSTOPS_INLINE Words kept_bits(int64_t lane, int64_t row) const {
    uint32_t words[kStep] = {};
    int64_t bit = ((batch_ * a_.heads + head_) * a_.queries + queries_.begin + lane) * a_.keys +
                  keys_.begin + row;
    for (int64_t i = 0; i < smaller(kStep, queries_.size() - lane); ++i, bit += a_.keys) {
      words[i] = read<uint64_t>(a_.kept + bit / 8) >> bit % 8;
    }
    return read<Words>(words);
  }

  // Calls function(place, factor) down one vector of queries. The factor is dropout's, or else 1.
  template <class Function>
  POSTOPS_INLINE void for_each_key(int64_t lane, Function function) const {
    const int64_t count = keys_.size();
    if (!a_.kept) {
      for (int64_t row = 0; row < count; ++row)
        function(row * kQueries + lane, [](Floats x) { return x; });
      return;
    }
    const Words scale = Words(Floats(a_.kept_scale).native);
    for (int64_t first = 0; first < count; first += 32) {
      Words bits = kept_bits(lane, first);
      for (int64_t row = first, end = smaller(first + 32, count); row < end; ++row, bits >>= 1) {
        const Floats factor = Floats::of(Floats::Native(-(bits & 1) & scale));
        function(row * kQueries + lane, [&](Floats x) { return x * factor; });
      }
    }
  }

  float* const query_rows;  // times the scale
  float* const key_rows;
  float* const values;
  float* const slopes;  // the chain's derivative, or null

 private:
  enum class MaskedBlock { nowhere, partly, wholly };

  [[gnu::noinline]] MaskedBlock read_mask() {
    const Heads& mask = a_.mask;
    const int64_t rows = mask.row_stride == 0 ? 1 : queries_.size(), count = keys_.size();
    const int64_t first = mask.index_of(batch_, head_, queries_.begin) + keys_.begin;
    mask_numbers_ = mask_rows_, mask_pitch_ = kKeys;
    if (mask.dtype == DType::f32) {
      mask_numbers_ = static_cast<const float*>(mask.data) + first, mask_pitch_ = mask.row_stride;
    } else if (mask.dtype != DType::u8) {
      convert_lines<true>(mask.dtype, mask.data, first, mask.row_stride, mask_rows_, kKeys, rows,
                          count);
    }
    for (int64_t row = 0; row < rows && mask.dtype == DType::u8; ++row) {
      float* __restrict numbers = mask_rows_ + row * kKeys;
      const uint8_t* __restrict allowed =
          static_cast<const uint8_t*>(mask.data) + first + row * mask.row_stride;
      for (int64_t j = 0; j < count; ++j) numbers[j] = allowed[j] ? 0 : -INFINITY;
    }
    uint32_t unlike_zero = 0, unlike_hidden = 0;
    for (int64_t row = 0; row < rows && !(unlike_zero && unlike_hidden); ++row) {
      for (int64_t j = 0; j < count; ++j) {
        const uint32_t bits = read<uint32_t>(mask_numbers_ + row * mask_pitch_ + j);
        unlike_zero |= bits << 1, unlike_hidden |= bits ^ 0xff800000u;
      }
    }
    return !unlike_hidden ? MaskedBlock::wholly
           : unlike_zero  ? MaskedBlock::partly
                          : MaskedBlock::nowhere;
  }

  [[gnu::noinline]] void add_mask() const {
    if (a_.mask.row_stride == 0) {
      return for_each_place(keys_.size(), lanes(), kQueries, [&](int64_t i) {
        store(values + i, load(values + i) + mask_numbers_[uint64_t(i) / kQueries]);
      });
    }
    if (queries_.size() < lanes()) std::memset(mask_lanes_, 0, kKeys * kQueries * sizeof(float));
    turn</*kToBuffer=*/true>(mask_lanes_, kQueries, mask_numbers_, mask_pitch_, queries_.size(),
                             keys_.size());
    for_each_place(keys_.size(), lanes(), kQueries,
                   [&](int64_t i) { store(values + i, load(values + i) + load(mask_lanes_ + i)); });
  }

  void hide_later_keys() const {
    Floats own{};
    unrolled<kStep>([&](int i) { own.native[i] = i; });
    for (int64_t key = larger(keys_.begin, queries_.begin + 1); key < keys_.end; ++key) {
      float* row = values + (key - keys_.begin) * kQueries;
      for (int64_t c = 0; c < lanes(); c += kStep) {
        store(row + c, select(own < key - queries_.begin - c, Floats(-INFINITY), load(row + c)));
      }
    }
  }

  // The slope goes forward through the steps with the value, so no value has to be kept.
  [[gnu::noinline]] void apply(const ScoreStep& step, bool is_first) const {
    At<Floats> x{};
    x.o = x.a = step.operands ? step.operands[head_] : step.first, x.b = step.second;
    visit(step.code, [&](auto formula) {
      using F = decltype(formula);
      if constexpr (F::kRole == Role::none && !F::kTakesMask && F::kHalves)
        apply_formula<F>(x, is_first);
    });
  }

  template <class F>
  [[gnu::noinline, gnu::flatten]] void apply_formula(At<Floats> x, bool is_first) const {
    for_each_place(keys_.size(), lanes(), kQueries, [&](int64_t i) {
      x.v = load(values + i);
      store(values + i, F::value(x));
      if (!slopes) return;
      x.g = is_first ? Floats(1) : load(slopes + i);
      if constexpr (F::kMaskBits > 0) x.bit0 = F::bit0(x);
      if constexpr (F::kMaskBits > 1) x.bit1 = F::bit1(x);
      store(slopes + i, F::grad(x));
    });
  }

  const Attention& a_;
  float *query_lanes_, *mask_rows_, *mask_lanes_;
  const float* mask_numbers_ = nullptr;  // the block's, in the tensor or in `mask_rows_`
  int64_t batch_ = 0, head_ = 0, mask_pitch_ = 0;
  Range queries_{}, keys_{};
};

// The largest of one vector of queries' scores, or NaN if one is.
POSTOPS_INLINE Floats largest_of(const float* scores, int64_t keys) {
  Floats largest[2] = {-INFINITY, -INFINITY};
  auto is_nan = largest[0] != largest[0];
  for (int64_t row = 0; row < keys; row += 2) {
    const Floats first = load(scores + row * kQueries),
                 second = load(scores + smaller(row + 1, keys - 1) * kQueries);
    largest[0] = at_least(first, largest[0]), largest[1] = at_least(second, largest[1]);
    is_nan = is_nan | (first != first) | (second != second);
  }
  return select(is_nan, Floats(NAN), at_least(largest[0], largest[1]));
}

// A query whose keys are all hidden has no largest score to subtract.
POSTOPS_INLINE Floats offset_for(Floats largest) {
  return select(largest <= -INFINITY, Floats(0), largest);
}

}  // namespace attention
}  // namespace
}  // namespace postops::cpu
