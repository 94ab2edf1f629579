// Stands where the CPU kernels do, and has the emulated process run each call on copies of the
// memory that it may touch.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <span>
#include <stdexcept>
#include <vector>

#include "message.h"

namespace postops::cpu {
namespace {

struct {
  std::mutex mutex;
  char *ours, *theirs;  // the shared memory
  int requests, answers;
} channel;

class Call : public Message {
 public:
  Call(Entry called, Range range, const Pass* pass = nullptr) : Message{} {
    entry = called, first = range, has_chain = pass;
    if (!pass) return;
    chain = *pass;
    lend(chain.masks, chain.mask_planes * chain.plane_bytes);
    for (View& view : std::span(chain.views, chain.view_count)) {
      if (!view.summed) lend(view.data, extent_of(view.layout) * element_bytes(view.dtype));
    }
  }

  // `pointer` is a member of the message.
  template <class T>
  void lend(T*& pointer, int64_t bytes, int64_t from_byte = 0) {
    char* start = (char*)pointer + from_byte;
    if (pointer) loans_.push_back({start, start + bytes, (char**)&pointer});
  }

  // A chunk has only the accumulators that its elements add to.
  void lend_sums(double* const* totals) {
    for (int i = 0; has_chain && i < chain.view_count; ++i) {
      const View& view = chain.views[i];
      if (!view.summed) continue;
      int64_t low = INT64_MAX, high = 0;
      for (int64_t element = first.begin; element < first.end; ++element) {
        int64_t offset = 0, rest = element;
        for (int d = 0; d < view.layout.rank; rest /= view.layout.size[d++]) {
          offset += rest % view.layout.size[d] * view.layout.stride[d];
        }
        low = std::min(low, offset), high = std::max(high, offset);
      }
      lend(sums[i] = totals[i], (high + 1 - low) * sizeof(double), low * sizeof(double));
    }
  }

  void lend_norm(const NormPass& given, Slot* given_slots = nullptr) {
    norm = given;
    const bool has_rows = norm.sets == Sets::kRows;
    lend(norm.input, tensor_bytes());
    for (const void** array :
         {&norm.coefficients.center, &norm.coefficients.scale, &norm.coefficients.shift}) {
      lend(*array, coefficient_bytes());
    }
    const int64_t rows = has_rows ? norm.numel / norm.width : 0;
    lend(norm.mean, rows * sizeof(double)), lend(norm.inverse_deviation, rows * sizeof(double));
    const int64_t sets = (first.end - 1) / norm.set_length - first.begin / norm.set_length + 1;
    lend(slots = given_slots, (has_rows ? 1 : sets) * norm.width * sizeof(Slot));
  }
  int64_t tensor_bytes() const { return norm.numel * element_bytes(norm.dtype); }
  int64_t coefficient_bytes() const {
    const int64_t sets = norm.sets == Sets::kRows ? 1 : norm.distinct_sets;
    return sets * norm.width * element_bytes(computed_dtype(norm.dtype));
  }

  void lend_matrix(Matrix& m, int64_t rows, int64_t columns) {
    const int64_t last = (product.batch - 1) * m.batch_stride + (rows - 1) * m.row_stride +
                         (columns - 1) * m.column_stride;
    lend(m.data, (last + 1) * sizeof(float));
  }

  void lend_convolution(const Depthwise& given) {
    convolution = given;
    lend(convolution.weight, padded_channel_bytes() * given.taps());
    lend(convolution.bias, padded_channel_bytes());
  }
  int64_t padded_channel_bytes() const {
    return convolution.groups() * kChannelGroup * sizeof(float);
  }
  int64_t image_bytes(int64_t Axis::* side) const {
    const Depthwise& c = convolution;
    return c.images * c.channels * c.height.*side * c.width.*side * element_bytes(c.dtype);
  }

  void run() {
    const std::lock_guard lock(channel.mutex);
    const std::vector<Copy> copies = copy_loans();
    std::memcpy(channel.ours, static_cast<Message*>(this), sizeof(Message));
    char signal = 0;
    if (write(channel.requests, &signal, 1) != 1 || read(channel.answers, &signal, 1) != 1) {
      throw std::runtime_error("the emulated process has ended");
    }
    // Only what changed, since other threads own the rest.
    for (const Copy& copy : copies) {
      const char* after = channel.ours + copy.place;
      if (std::memcmp(after, copy.before.data(), copy.before.size()) == 0) continue;
      for (size_t i = 0; i < copy.before.size(); ++i) {
        if (after[i] != copy.before[i]) copy.origin[i] = after[i];
      }
    }
  }

 private:
  struct Loan {
    char *begin, *end, **pointer;
  };
  struct Copy {
    char* origin;
    size_t place;
    std::vector<char> before;
  };

  // Loans that overlap share a copy, which keeps its alignment.
  std::vector<Copy> copy_loans() {
    constexpr size_t kPage = 4096;
    std::ranges::sort(loans_, {}, &Loan::begin);
    std::vector<Copy> copies;
    size_t used = sizeof(Message);
    for (auto loan = loans_.begin(); loan != loans_.end();) {
      char *const origin = loan->begin, *end = loan->end;
      const size_t place = (used / kPage + 1) * kPage + uintptr_t(origin) % kPage;
      for (; loan != loans_.end() && loan->begin <= end; ++loan) {
        end = std::max(end, loan->end);
        *loan->pointer = channel.theirs + place + (*loan->pointer - origin);
      }
      used = place + (end - origin);
      if (used > kSharedBytes) throw std::length_error("too much memory to lend");
      copies.push_back({origin, place, {origin, end}});
      std::ranges::copy(copies.back().before, channel.ours + place);
    }
    return copies;
  }

  std::vector<Loan> loans_;
};

constexpr NormKernels kNorm{
    [](const NormPass& norm, int64_t begin, int64_t end, Slot* slots) {
      Call call(Entry::measure, {begin, end});
      call.lend_norm(norm, slots);
      call.run();
    },
    [](const NormPass& norm, const Pass* chain, void* result, int64_t begin, int64_t end) {
      Call call(Entry::norm_forward, {begin, end}, chain);
      call.lend_norm(norm);
      call.lend(call.to = result, call.tensor_bytes());
      call.run();
    },
    [](const NormPass& norm, const Pass* chain, double* const* sums, const void* grad,
       void* input_grad, int64_t begin, int64_t end, Slot* slots) {
      Call call(Entry::norm_backward, {begin, end}, chain);
      call.lend_norm(norm, slots);
      call.lend_sums(sums);
      call.lend(call.from = grad, call.tensor_bytes());
      call.lend(call.to = input_grad, call.tensor_bytes());
      call.run();
    },
    [](const NormPass& norm, const void* factor, const void* grad, void* input_grad, int64_t begin,
       int64_t end) {
      Call call(Entry::finish_backward, {begin, end});
      call.lend_norm(norm);
      call.lend(call.other = factor, call.coefficient_bytes());
      call.lend(call.from = grad, call.tensor_bytes());
      call.lend(call.to = input_grad, call.tensor_bytes());
      call.run();
    }};

constexpr ProductKernels kProducts{
    [](const MatrixProduct& p, Range rows, Range columns, const Pass* chain) {
      Call call(Entry::multiply, rows, chain);
      call.second = columns, call.product = p;
      call.lend_matrix(call.product.left, p.rows, p.depth);
      call.lend_matrix(call.product.right, p.depth, p.columns);
      call.lend(call.product.result, p.batch * p.rows * p.columns * sizeof(float));
      call.lend(call.product.bias, (p.bias_is_by_row ? p.rows : p.columns) * sizeof(float));
      call.run();
    },
    [](const Depthwise& convolution, bool is_backward, const void* from, void* to, Range units,
       const Pass* chain) {
      Call call(Entry::convolve, units, chain);
      call.is_backward = is_backward;
      call.lend_convolution(convolution);
      call.lend(call.from = from, call.image_bytes(is_backward ? &Axis::output : &Axis::input));
      call.lend(call.to = to, call.image_bytes(is_backward ? &Axis::input : &Axis::output));
      call.run();
    },
    [](const Depthwise& convolution, const void* input, const void* grad, Range rows, Range groups,
       float* sums) {
      Call call(Entry::add_weight_grad, rows);
      call.second = groups;
      call.lend_convolution(convolution);
      call.lend(call.from = input, call.image_bytes(&Axis::input));
      call.lend(call.other = grad, call.image_bytes(&Axis::output));
      call.lend(call.to = sums, call.padded_channel_bytes() * convolution.taps());
      call.run();
    }};

template <Entry kEntry>
void run_softmax(const SoftmaxPass& pass, int64_t begin, int64_t end) {
  Call call(kEntry, {begin, end});
  SoftmaxPass& lent = call.softmax = pass;
  const int64_t number_bytes = element_bytes(computed_dtype(pass.dtype));
  const auto bytes = [&](const LogitStrides& strides) {
    const int64_t last_image = (end - 1) / pass.inner * strides.outer;
    return (last_image + (pass.classes - 1) * strides.classes + pass.inner) *
           element_bytes(pass.dtype);
  };
  call.lend(lent.logits, bytes(pass.strides)), call.lend(lent.grad, bytes(pass.grad_strides));
  call.lend(lent.labels, end * sizeof(int64_t));
  call.lend(lent.smoothing, pass.classes * number_bytes);
  call.lend(lent.numbers, ((kMoments - 1) * pass.numbers_stride + end) * number_bytes);
  call.run();
}

constexpr Kernel kProxy{
    "NEON, emulated",
    [](const Pass& pass, int64_t begin, int64_t end) {
      Call(Entry::forward, {begin, end}, &pass).run();
    },
    [](const Pass& pass, int64_t begin, int64_t end, double* const* sums) {
      Call call(Entry::backward, {begin, end}, &pass);
      call.lend_sums(sums);
      call.run();
    },
    kNorm,
    kProducts,
    {run_softmax<Entry::measure_softmax>, run_softmax<Entry::differentiate_softmax>},
    [](uint64_t seed, uint64_t threshold, bool* kept, int64_t begin, int64_t end) {
      Call call(Entry::draw, {begin, end});
      call.seed = seed, call.threshold = threshold;
      call.lend(call.to = kept, end - begin, begin);
      call.run();
    }};

}  // namespace

// The pipes lead to the driver, which has mapped `file` too.
extern "C" bool use_emulated_kernels(int file, int requests, int answers) {
  void* shared = mmap(nullptr, kSharedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  channel.ours = static_cast<char*>(shared);
  channel.requests = requests, channel.answers = answers;
  kernel_in_use() = &kProxy;
  return shared != MAP_FAILED && read(answers, &channel.theirs, sizeof(char*)) == sizeof(char*);
}

}  // namespace postops::cpu
