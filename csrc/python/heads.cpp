#include "python/heads.h"

#include <limits>

#include "ops/norm/norm_head.h"
#include "ops/product/product_head.h"

namespace postops {
namespace {

struct NormReader {
  enum Place {
    kInput,
    kKind,
    kSize,
    kEps,
    kWeight,
    kBias,
    kMean,
    kVariance,
    kMomentum,
    kMeasures,
    kIsWrittenOut,
    kCount
  };

  NormArguments read;

  bool read_all(Arguments given) {
    auto& [input, norm, running, measures, is_written_out] = read;
    const auto kind = exact_integer(given[kKind]);
    const auto momentum = exact_number(given[kMomentum]), eps = exact_number(given[kEps]);
    if (!read_tensor(given[kInput], input) || !read_optional_tensor(given[kWeight], norm.weight) ||
        !read_optional_tensor(given[kBias], norm.bias) ||
        !read_optional_tensor(given[kMean], running.mean) ||
        !read_optional_tensor(given[kVariance], running.variance) || !kind || *kind < 0 ||
        *kind > int64_t(NormKind::rms) || !momentum || !PyBool_Check(given[kMeasures])) {
      return false;
    }
    norm.kind = NormKind(*kind), running.momentum = momentum->real;
    measures = given[kMeasures] == Py_True, is_written_out = given[kIsWrittenOut] == Py_True;
    if (!eps && (norm.kind != NormKind::rms || given[kEps] != Py_None)) return false;
    norm.eps = eps                                  ? eps->real
               : input.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                    : std::numeric_limits<float>::epsilon();
    norm.size =
        norm.has_rows() ? normalised_dims(given[kSize]) : exact_integer(given[kSize]).value_or(0);
    return true;
  }

  // None stands for the last dimension. It gives 0 for a shape that is not the input's.
  int64_t normalised_dims(PyObject* given) const {
    if (given == Py_None) return 1;
    const at::IntArrayRef sizes = read.input.sizes();
    at::DimVector shape;
    const bool fits = read_integers(given, shape) && shape.size() <= sizes.size() &&
                      sizes.slice(sizes.size() - shape.size()).equals(shape);
    return fits ? shape.size() : 0;
  }
};

// A convolution's option: one number for all spatial dimensions, or one for each.
bool read_option(PyObject* given, size_t rank, at::DimVector& numbers) {
  if (const auto number = exact_integer(given)) numbers = {*number};
  if (numbers.empty() && !read_integers(given, numbers)) return false;
  if (numbers.size() == 1) numbers.resize(rank, int64_t(numbers[0]));
  return numbers.size() == rank;
}

struct ProductReader {
  enum Place { kForm, kInput, kWeight, kBias, kStride, kPadding, kDilation, kGroups, kCount };

  ProductArguments read;

  bool read_all(Arguments given) {
    const int64_t form = exact_integer(given[kForm]).value_or(-1);
    if (form < kLinear || form > kAddmm || !read_tensor(given[kInput], read.input) ||
        !read_tensor(given[kWeight], read.weight) ||
        !read_optional_tensor(given[kBias], read.bias)) {
      return false;
    }
    read.form = ProductForm(form);
    if (form == kLinear || form == kAddmm) return form == kLinear || read.bias.defined();
    read.groups = exact_integer(given[kGroups]).value_or(0);
    if (form == kConv2d && PyUnicode_CheckExact(given[kPadding])) {
      read.padding_name = pybind11::cast<std::string>(given[kPadding]);
    }
    return read.groups > 0 && read_option(given[kStride], form, read.stride) &&
           (read.padding_name || read_option(given[kPadding], form, read.padding)) &&
           read_option(given[kDilation], form, read.dilation);
  }
};

template <class Reader>
constexpr HeadKind kind_of() {
  const auto read = [](Arguments given) {
    Reader reader;
    return reader.read_all(given) ? make_head(std::move(reader.read)) : nullptr;
  };
  const auto run = [](Arguments given, const ChainBuilder& chain) {
    Reader reader;
    if (!reader.read_all(given)) return at::Tensor();
    const pybind11::gil_scoped_release no_gil;
    return run_public(std::move(reader.read), chain);
  };
  return {Reader::kCount, read, run};
}

}  // namespace

const HeadKind kNormHead = kind_of<NormReader>(), kProductHead = kind_of<ProductReader>();

}  // namespace postops
