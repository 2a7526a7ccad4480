#include "python/native/errors.h"

namespace lockstep::python {

namespace nb = nanobind;

nb::object Decoded(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const char* name = absl::IsResourceExhausted(status) ? "OutOfMemoryError"
                     : absl::IsDataLoss(status)        ? "DataLossError"
                                                       : "Error";
  const nb::object type = nb::module_::import_("lockstep._errors").attr(name);
  PyErr_SetObject(type.ptr(), Decoded(std::string(status.message())).ptr());
  throw nb::python_error();
}

}  // namespace lockstep::python
