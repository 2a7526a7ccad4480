// The runtime's statuses as Python's exceptions.

#ifndef PYTHON_NATIVE_ERRORS_H_
#define PYTHON_NATIVE_ERRORS_H_

#include <string>

#include "absl/status/statusor.h"
#include "nanobind/nanobind.h"
#include "runtime/base/status.h"

namespace lockstep::python {

// Names and paths may hold any bytes.
nanobind::object Decoded(const std::string& text);

// Raises the class of lockstep._errors that stands for the status.
void Check(const absl::Status& status);

template <typename T>
T Check(absl::StatusOr<T> value) {
  Check(value.status());
  return *std::move(value);
}

// Does `work`, which gives a Status or a StatusOr, while other Python threads run.
template <typename Work>
auto WithoutGil(const Work& work) {
  return Check([&] {
    const nanobind::gil_scoped_release released;
    return runtime::CatchExceptions(work);
  }());
}

}  // namespace lockstep::python

#endif  // PYTHON_NATIVE_ERRORS_H_
