// The order in which a stage of a pipeline takes its micro-batches and finishes its sends. The
// executor follows it, and so does everything that predicts a step.

#ifndef RUNTIME_EXECUTOR_PIPELINE_H_
#define RUNTIME_EXECUTOR_PIPELINE_H_

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/base/status.h"
#include "runtime/distributed/collectives/communicator.h"
#include "runtime/memory/bin_allocator.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// A Repeat whose body has a Turn, a Send or a Receive.
struct PipelineLoop {
  uint32_t end = 0;  // its End
  std::optional<uint32_t> turn;
  std::vector<uint32_t> carried;  // the buffers that a trip allocates, and holds at the Turn
};

// Nothing unless the command with this number is such a Repeat.
std::optional<PipelineLoop> PipelineLoopAt(const plan::Program& program, uint32_t first);

// Those that any stage sends on, each once.
std::vector<Lane> LanesOf(const plan::Program& program);

// The halves of a Repeat's trips, before and after its Turn, in the order in which they run.
class TripOrder {
 public:
  struct Half {
    int64_t trip;
    bool second;
  };

  TripOrder(int64_t trips, int64_t ahead) : trips_(trips), ahead_(ahead) {}

  std::optional<Half> Next() {
    if (ended_ == trips_) return std::nullopt;
    if (started_ < trips_ && started_ - ended_ <= ahead_) return Half{started_++, false};
    return Half{ended_++, true};
  }

 private:
  int64_t trips_;
  int64_t ahead_;
  int64_t started_ = 0;
  int64_t ended_ = 0;
};

// The copies that a rank has begun to send, and must keep until it finishes each send.
//
// To finish one may mean waiting for its receiver. That cannot deadlock once the trip that sent it
// has ended, and is unlikely to wait at all a trip later, which is when it is due.
class PendingSends {
 public:
  // Frees the copy, once the lane's oldest send has been finished.
  using Finish = absl::FunctionRef<absl::Status(Lane lane, Allocation& copy)>;

  static constexpr int64_t kOutsideLoop = INT64_MAX;

  // The reference is valid until the send is finished.
  Allocation& Add(Lane lane, int64_t trip);

  // At the end of a trip: those of the trips before it, and whatever is ahead of them in a lane.
  absl::Status FinishBefore(int64_t trip, Finish finish);
  absl::Status FinishAll(Finish finish);

 private:
  struct Send {
    int64_t trip;
    Allocation copy;
  };

  std::map<Lane, std::deque<Send>> lanes_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_EXECUTOR_PIPELINE_H_
