#include "trace.h"

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <sstream>

namespace simulation {
namespace {

// A line of JSON for each event.
std::ostringstream lines;
std::optional<at::CallbackHandle> handle;

// A tensor is the number of its distinct elements and the size of one. Other values are null.
void describe(const c10::IValue& value) {
  if (value.isTensorList()) {
    lines << '[';
    const char* separator = "";
    for (const at::Tensor& tensor : value.toTensorVector()) {
      lines << std::exchange(separator, ",");
      describe(tensor);
    }
    lines << ']';
  } else if (value.isTensor() && value.toTensor().defined() &&
             !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
    const at::Tensor& tensor = value.toTensor();
    int64_t elements = 1;
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      if (tensor.stride(d) != 0 || tensor.size(d) == 0) elements *= tensor.size(d);
    }
    lines << R"({"elements":)" << elements << R"(,"itemsize":)" << tensor.itemsize() << '}';
  } else {
    lines << "null";
  }
}

void note(const char* event, const char* name, c10::ArrayRef<const c10::IValue> values) {
  lines << R"([")" << event << R"(",")" << name << R"(",[)";
  const char* separator = "";
  for (const c10::IValue& value : values) {
    lines << std::exchange(separator, ",");
    describe(value);
  }
  lines << "]]\n";
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) {
  note("start", function.name(), function.inputs());
  return nullptr;
}

void on_end(const at::RecordFunction& function, at::ObserverContext*) {
  note("end", function.name(),
       c10::ArrayRef<const c10::IValue>(function.outputs().data(), function.outputs().size()));
}

}  // namespace

bool is_tracing() { return handle.has_value(); }

void trace_launches(const char* name, size_t launches, size_t bytes) {
  if (handle) lines << R"(["ours",")" << name << R"(",[)" << launches << ',' << bytes << "]]\n";
}

extern "C" C10_EXPORT void start_trace() {
  lines.str("");
  handle = at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                          .needsInputs(true)
                                          .needsOutputs(true)
                                          .scopes({at::RecordScope::FUNCTION}));
}

extern "C" C10_EXPORT const char* end_trace() {
  at::removeCallback(*std::exchange(handle, std::nullopt));
  static std::string text;
  return (text = lines.str()).c_str();
}

}  // namespace simulation
