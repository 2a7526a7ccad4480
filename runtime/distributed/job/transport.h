// How bytes get from one process of a job to another. Nothing here waits for another process for
// more than a moment, unless it says so, and one thread calls at a time.
//
// Transfers carry the tensors, on numbered channels: the n-th Send from one process to another on a
// channel meets the n-th Receive there. Letters are short and come unannounced, in the order
// posted.

#ifndef RUNTIME_DISTRIBUTED_JOB_TRANSPORT_H_
#define RUNTIME_DISTRIBUTED_JOB_TRANSPORT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace lockstep::runtime {

// Small enough for MPI to send whole before the receiver asks for it.
inline constexpr size_t kMaxLetterBytes = 3072;

struct Letter {
  int from;
  std::string bytes;
};

inline absl::Status SizesDiffer() {
  return absl::InternalError("the ranks disagree about the size of a tensor that they exchange");
}

inline absl::Status LostConnection(int peer, std::string_view reason) {
  return absl::UnavailableError(
      absl::StrCat("lost the connection with process ", peer, " (", reason, ")"));
}

// Something that a transport has started. Until it has finished, it must stay alive, and any later
// call may touch its bytes.
class Request {
 public:
  virtual ~Request() = default;

  // Moves it along, and says whether it has finished. It is not called again after that, or after
  // an error. Fails with SizesDiffer if a Receive met a Send of another length.
  virtual absl::StatusOr<bool> Test() = 0;

  // Sleeps until it has finished or a moment has passed, if it moves along without Test. Other
  // threads may use the transport meanwhile.
  virtual void Pause() {}
};

// A library's own collectives among some processes. They only move bytes, at most kMaxBytes in each
// direction. Sizes are listed by process, and pieces lie one after another.
class LibraryCollectives {
 public:
  static constexpr int64_t kMaxBytes = INT32_MAX;

  virtual ~LibraryCollectives() = default;

  virtual std::unique_ptr<Request> Barrier() = 0;
  virtual std::unique_ptr<Request> AllGather(std::span<const std::byte> own, std::byte* all,
                                             std::span<const int64_t> sizes) = 0;
  virtual std::unique_ptr<Request> AllToAll(const std::byte* from, std::span<const int64_t> sent,
                                            std::byte* to, std::span<const int64_t> received) = 0;

  // The same among fewer of the processes. It waits for all of those to call it, without a limit.
  virtual absl::StatusOr<std::unique_ptr<LibraryCollectives>> Among(
      std::span<const int> processes) = 0;
};

class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual int process() const = 0;
  [[nodiscard]] virtual int processes() const = 0;

  virtual std::unique_ptr<Request> Send(int to, int channel, std::span<const std::byte> bytes) = 0;
  virtual std::unique_ptr<Request> Receive(int from, int channel, std::span<std::byte> bytes) = 0;

  // Those among all the processes, or null if it has none.
  virtual LibraryCollectives* collectives() { return nullptr; }

  // Letters tell of failures, so one that cannot be delivered is dropped without another.
  virtual void Post(int to, std::string letter) = 0;
  virtual std::optional<Letter> Collect() = 0;
  virtual bool AllPosted() = 0;

  // Whether a process is known to be gone, so that no more letters will come from it. MPI does not
  // tell, but its launchers then end the whole job.
  virtual bool HasEnded(int peer) { return false; }

  // Ends a job that succeeded. All processes call it, and it may wait for them.
  virtual absl::Status Close() = 0;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_TRANSPORT_H_
