// One rank's link to the others.
//
// All ranks make the same calls in the same order, each in turn with the work on its device. A rank
// that cannot go on calls Abort instead; the others' calls then fail with kAborted rather than
// wait for it. Pointers are to the device's memory.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_COMMUNICATOR_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_COMMUNICATOR_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

struct ReducedBuffer {
  std::byte* data;
  int64_t bytes;
  plan::DType dtype;
  plan::Reduction reduction;
};

// `from` is [outer, piece] bytes, and `to` becomes [outer, the ranks' pieces one after another].
struct GatheredBuffer {
  const std::byte* from;
  int64_t outer;
  int64_t piece;
  std::span<std::byte> to;
  int64_t unit = 0;  // if not 0, the pieces are a state's shards, whose elements are this wide
};

// `from` is [outer, the ranks' pieces one after another] bytes, and `to` becomes [outer, piece].
struct ScatteredBuffer {
  ReducedBuffer from;
  int64_t outer;
  int64_t piece;
  std::byte* to;
  bool even = false;  // the pieces are a state's shards
};

class Communicator {
 public:
  virtual ~Communicator() = default;

  // Combines each buffer over the ranks, in place and in a fixed order. All get the same bits.
  virtual absl::Status AllReduce(std::span<const ReducedBuffer> buffers) = 0;

  virtual absl::Status AllGather(const GatheredBuffer& buffer) = 0;

  // Gives each rank its piece of what AllReduce would.
  virtual absl::Status ReduceScatter(const ScatteredBuffer& buffer) = 0;

  // The three above may run beside the device's later work. This has that work wait for the one
  // that `later` others have followed, and for all before it.
  virtual absl::Status Await(int64_t later) { return absl::OkStatus(); }

  // Waits for every rank, and returns to all the error of the first that brought one. Ranks
  // of other processes get kAborted instead, once its process has left the job.
  virtual absl::Status Agree(const absl::Status& own) = 0;

  virtual void Abort() = 0;
};

// The communicators of one process's ranks.
class CommunicatorGroup {
 public:
  virtual ~CommunicatorGroup() = default;

  virtual Communicator& communicator(int rank) = 0;

  // Makes the group usable again after an abort. No rank may be in a collective.
  virtual void Reset() = 0;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_COMMUNICATOR_H_
