#include "python/losses.h"

#include <torch/csrc/Exceptions.h>

#include "ops/loss/loss_call.h"
#include "python/arguments.h"

namespace postops {
namespace {

namespace py = pybind11;

// It gives `run` the call that `members` describe, and returns None where one of them is unusual.
template <class Run>
py::object with_call(const py::dict& members, Run run) {
  HANDLE_TH_ERRORS
  const auto codes = members["codes"].cast<std::vector<int64_t>>();
  const auto numbers = members["numbers"].cast<std::vector<double>>();
  const auto ignore_index = exact_integer(members["ignore_index"].ptr());
  const auto smoothing = exact_number(members["label_smoothing"].ptr());
  if (!ignore_index || !smoothing) return py::none();
  std::vector<at::Tensor> operands;
  for (const py::handle operand : members["operands"]) {
    if (!read_tensor(operand.ptr(), operands.emplace_back())) return py::none();
  }
  LossCall call{{codes, numbers},
                operands,
                members["logits_dtype"].cast<at::ScalarType>(),
                {{},
                 {},
                 members["reduction"].cast<int64_t>(),
                 *ignore_index,
                 smoothing->real,
                 members["statistics"].cast<int64_t>()},
                {}};
  if (!read_tensor(members["target"].ptr(), call.criterion.target) ||
      !read_optional_tensor(members["weight"].ptr(), call.criterion.class_weight) ||
      !read_optional_tensor(members["rows"].ptr(), call.rows)) {
    return py::none();
  }
  std::vector<at::Tensor> results;
  {
    const py::gil_scoped_release no_gil;
    const at::Tensor loss = run(call);
    if (loss.defined())
      results = call.criterion.statistics ? call.criterion.split(loss) : std::vector{loss};
  }
  return results.empty() ? py::none() : py::cast(results);
  END_HANDLE_TH_ERRORS_PYBIND
}

py::object of_logits(const py::dict& members, py::handle given, int64_t class_dim, bool is_new,
                     bool is_private, bool eager_keeps_them) {
  at::Tensor logits;
  if (!read_tensor(given.ptr(), logits)) return py::none();
  return with_call(members, [&](const LossCall& call) {
    return call.of_logits(logits, class_dim, {is_new, is_private, eager_keeps_them});
  });
}

py::object of_product(const py::dict& members, py::handle given_input, py::handle given_weight,
                      py::handle given_bias, bool own_products, bool wants_no_logits) {
  at::Tensor input, weight, bias;
  if (!read_tensor(given_input.ptr(), input) || !read_tensor(given_weight.ptr(), weight) ||
      !read_optional_tensor(given_bias.ptr(), bias)) {
    return py::none();
  }
  return with_call(members, [&](const LossCall& call) {
    return call.of_product(input, weight, bias, own_products, wants_no_logits);
  });
}

}  // namespace

void add_loss_entries(py::module_& module) {
  module.def("loss_of_logits", of_logits);
  module.def("loss_of_product", of_product);
  module.def("loss_pays", loss_pays);
  // The backend asks for a set of these. The results come in this order.
  module.attr("row_statistics") =
      py::dict(py::arg("log_prob") = 1 << kLogProb, py::arg("logsumexp") = 1 << kLogSumExp,
               py::arg("entropy") = 1 << kEntropy, py::arg("mean_log_prob") = 1 << kMeanLogProb,
               py::arg("label_logit") = 1 << kLabelLogit, py::arg("argmax") = kArgmaxBits);
}

}  // namespace postops
