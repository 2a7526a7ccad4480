#include "python/native/queued_transport.h"

#include "nanobind/stl/pair.h"
#include "nanobind/stl/string.h"
#include "runtime/distributed/job/job.h"
#include "runtime/distributed/job/queued_transport.h"

namespace lockstep::python {
namespace {

namespace nb = nanobind;
using runtime::QueuedTransport;

// Even the views of what is sent are writable, because PyTorch has no read-only tensors.
nb::object ViewOf(std::span<const std::byte> bytes) {
  const char* data = bytes.empty() ? "" : reinterpret_cast<const char*>(bytes.data());
  PyObject* view = PyMemoryView_FromMemory(const_cast<char*>(data), std::ssize(bytes), PyBUF_WRITE);
  if (view == nullptr) throw nb::python_error();
  return nb::steal(view);
}

nb::object TakeSend(QueuedTransport& transport, int peer) {
  const auto outgoing = [&] {
    const nb::gil_scoped_release released;
    return transport.TakeSend(peer);
  }();
  if (!outgoing) return nb::none();
  return nb::make_tuple(outgoing->channel, ViewOf(outgoing->bytes));
}

nb::object TakeLetter(QueuedTransport& transport, int peer) {
  const auto letter = [&] {
    const nb::gil_scoped_release released;
    return transport.TakeLetter(peer);
  }();
  if (!letter) return nb::none();
  return nb::bytes(letter->data(), letter->size());
}

}  // namespace

void BindQueuedTransport(nb::module_& module) {
  module.attr("MAX_LETTER_BYTES") = runtime::kMaxLetterBytes;
  nb::class_<QueuedTransport>(module, "QueuedTransport")
      .def("take_send", TakeSend)
      .def("finish_send", &QueuedTransport::FinishSend)
      .def("begin_arrival",
           [](QueuedTransport& transport, int peer, int channel, size_t bytes) {
             return ViewOf(transport.BeginArrival(peer, channel, bytes));
           })
      .def("finish_arrival", &QueuedTransport::FinishArrival)
      .def("fail_on_connection",
           [](QueuedTransport& transport, int peer, const std::string& reason) {
             transport.FailTransfers(peer, runtime::LostConnection(peer, reason));
           })
      .def("take_letter", TakeLetter)
      .def("finish_letter", &QueuedTransport::FinishLetter)
      .def("deliver",
           [](QueuedTransport& transport, int peer, const nb::bytes& letter) {
             transport.Deliver({peer, {letter.c_str(), letter.size()}});
           })
      .def("mark_ended", &QueuedTransport::MarkEnded);
  // The job, which owns the transport, is never freed.
  module.def(
      "queued_job",
      [](int process, int processes, double timeout) {
        auto transport = std::make_unique<QueuedTransport>(process, processes);
        QueuedTransport* queues = transport.get();
        return std::pair(new runtime::Job(std::move(transport), runtime::Seconds(timeout)), queues);
      },
      nb::rv_policy::reference);
}

}  // namespace lockstep::python
