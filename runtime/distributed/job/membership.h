// What a process knows of the others from their letters: which have left the job, why, and how far
// they had come, and which still answer. One thread calls at a time.

#ifndef RUNTIME_DISTRIBUTED_JOB_MEMBERSHIP_H_
#define RUNTIME_DISTRIBUTED_JOB_MEMBERSHIP_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/distributed/job/transport.h"

namespace lockstep::runtime {

// The channel that holds all the processes.
inline constexpr int kJobChannel = 0;

inline absl::Status AnotherProcessFailed() { return absl::AbortedError("another process failed"); }

class Membership {
 public:
  using Clock = std::chrono::steady_clock;

  // A lone process has no transport.
  explicit Membership(Transport* transport);

  // Counts an exchange that this process has finished with those.
  void CountExchange(int channel, std::span<const int> processes);

  // Tells the others why this process leaves, and how many exchanges it finished with each.
  void Leave(const absl::Status& cause);
  // Tells process 0 that this one only waits for the failure to be reported.
  void SayReady();
  void SayReported();
  // Every process answers this when it next reads its letters, which it does whenever it waits.
  void CallRoll();

  void ReadLetters();

  [[nodiscard]] bool HasLeft(int process) const { return members_[process].cause.has_value(); }
  // Whether one of those has left without finishing the channel's next exchange.
  [[nodiscard]] bool HasLeftBeforeNext(int channel, std::span<const int> processes) const;
  // The others that have neither left nor written since `time`, in order.
  [[nodiscard]] std::vector<int> SilentSince(Clock::time_point time) const;
  [[nodiscard]] bool others_ready() const { return ready_ == std::ssize(members_) - 1; }
  [[nodiscard]] bool reported() const { return reported_; }

  // The earliest real failure that this process has heard of.
  [[nodiscard]] absl::Status Cause() const;

 private:
  enum class Subject : int64_t;  // NOLINT(performance-enum-size): a letter has no padding.
  struct Head;

  struct Member {
    // By channel, how many exchanges with it this process has finished, and how many it had
    // finished when it left.
    std::map<int, int64_t> finished_here;
    std::map<int, int64_t> finished_there;
    std::optional<absl::Status> cause;  // once it has left
    Clock::time_point heard;
  };

  void Post(int to, const Head& head, std::string_view text = "");
  void PostToOthers(const Head& head, std::string_view text = "");

  Transport* const transport_;
  const int process_;
  std::vector<Member> members_;
  int ready_ = 0;
  bool reported_ = false;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_MEMBERSHIP_H_
