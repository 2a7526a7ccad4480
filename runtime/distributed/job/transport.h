// How bytes get from one process of a job to another. Nothing here waits for another process
// for more than a moment.
//
// There are two channels. Transfers carry the tensors: the n-th Send from one process to another
// meets the n-th Receive there. Letters are short and come unannounced, in the order posted.

#ifndef RUNTIME_DISTRIBUTED_JOB_TRANSPORT_H_
#define RUNTIME_DISTRIBUTED_JOB_TRANSPORT_H_

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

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

class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual int process() const = 0;
  [[nodiscard]] virtual int processes() const = 0;

  // Each starts a transfer. Until that has finished, any later call may touch the bytes.
  virtual absl::Status Send(int to, std::span<const std::byte> bytes) = 0;
  virtual absl::Status Receive(int from, std::span<std::byte> bytes) = 0;

  // Moves the transfers along, and lists in order the processes with which some are unfinished.
  // Fails with SizesDiffer if a Receive met a Send of another length.
  virtual absl::StatusOr<std::vector<int>> Progress() = 0;

  // Letters tell of failures, so one that cannot be delivered is dropped without another.
  virtual void Post(int to, std::string letter) = 0;
  virtual std::optional<Letter> Collect() = 0;
  virtual bool AllPosted() = 0;

  // Whether a process is known to be gone, so that no more letters will come from it. MPI does not
  // tell, but its launchers then end the whole job.
  virtual bool HasEnded(int peer) { return false; }

  // Ends a job that succeeded. All processes call it, and it alone may wait for them.
  virtual absl::Status Close() = 0;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_TRANSPORT_H_
