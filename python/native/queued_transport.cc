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
template <typename Byte>
nb::list ViewsOf(const std::vector<std::span<Byte>>& buffers) {
  nb::list views;
  for (const std::span<Byte> bytes : buffers) {
    const char* data = bytes.empty() ? "" : reinterpret_cast<const char*>(bytes.data());
    PyObject* view =
        PyMemoryView_FromMemory(const_cast<char*>(data), std::ssize(bytes), PyBUF_WRITE);
    if (view == nullptr) throw nb::python_error();
    views.append(nb::steal(view));
  }
  return views;
}

nb::object TakeTransfers(QueuedTransport& transport, int peer) {
  const auto transfers = [&] {
    const nb::gil_scoped_release released;
    return transport.TakeTransfers(peer);
  }();
  if (!transfers) return nb::none();
  return nb::make_tuple(ViewsOf(transfers->sends), ViewsOf(transfers->receives));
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
      .def("take_transfers", TakeTransfers)
      .def("finish_transfers", &QueuedTransport::FinishTransfers)
      .def("fail_on_size", [](QueuedTransport& transport,
                              int peer) { transport.FailTransfers(peer, runtime::SizesDiffer()); })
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
