// The workers' side of a QueuedTransport, for the threads of lockstep._gloo.

#ifndef PYTHON_NATIVE_QUEUED_TRANSPORT_H_
#define PYTHON_NATIVE_QUEUED_TRANSPORT_H_

#include "nanobind/nanobind.h"

namespace lockstep::python {

void BindQueuedTransport(nanobind::module_& module);

}  // namespace lockstep::python

#endif  // PYTHON_NATIVE_QUEUED_TRANSPORT_H_
