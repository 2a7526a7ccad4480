// One rank's link to the others.
//
// A collective is among the rank's group along one axis of the mesh, which is never Pipeline. The
// ranks of a group make the same calls for it in the same order, each in turn with the work on its
// device. A rank that cannot go on calls Abort instead; the others' calls then fail with kAborted
// rather than wait for it. Pointers are to the device's memory.
//
// plan.fbs says what each collective computes, and how things are divided evenly.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_COMMUNICATOR_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_COMMUNICATOR_H_

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "runtime/plan/mesh.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

inline constexpr std::array kCollectiveAxes = {plan::MeshAxis::Data, plan::MeshAxis::Tensor,
                                               plan::MeshAxis::Context};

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
  // If not 0, the pieces are an even division of rows that have this many bytes, and they fill
  // `to`. The rows of a state's shards are its elements.
  int64_t unit = 0;
};

// `from` is [outer, the ranks' pieces one after another] bytes, and `to` becomes [outer, piece].
struct ScatteredBuffer {
  ReducedBuffer from;
  int64_t outer;
  int64_t piece;
  std::byte* to;
  int64_t unit = 0;  // as in GatheredBuffer
};

// `from` is [outer, this rank's share of `rows`, unit] bytes. `to` becomes [outer, count, unit]:
// the rows from start + stride * the rank's place, with zeros for those that do not exist.
struct HaloBuffer {
  const std::byte* from;
  std::byte* to;
  int64_t outer;
  int64_t rows;
  int64_t unit;
  int64_t start;
  int64_t stride;
  int64_t count;
};

// `from` is [rows, this rank's share of `columns`, unit] bytes, and `to` becomes [this rank's share
// of `rows`, columns, unit].
struct AllToAllBuffer {
  const std::byte* from;
  std::byte* to;
  int64_t rows;
  int64_t columns;
  int64_t unit;
};

// A one-way queue between two stages of a pipeline, in each group along that axis. Its messages
// arrive in order, and never wait behind those of another lane.
struct Lane {
  int from;
  int to;
  bool early = false;
  bool replies = false;  // it carries a back end's own answers to the lane that runs the other way

  auto operator<=>(const Lane&) const = default;
};

inline absl::Status AnotherRankFailed() { return absl::AbortedError("another rank failed"); }

class Communicator {
 public:
  virtual ~Communicator() = default;

  // Every rank of the job calls this at the start of each step, with the same list: the lanes that
  // any stage sends on, each once. It may wait for the others, to make connections that are
  // missing.
  virtual absl::Status Prepare(std::span<const Lane> lanes) { return absl::OkStatus(); }

  // Combines each buffer over the ranks, in place and in a fixed order. All get the same bits.
  virtual absl::Status AllReduce(plan::MeshAxis axis, std::span<const ReducedBuffer> buffers) = 0;

  virtual absl::Status AllGather(plan::MeshAxis axis, const GatheredBuffer& buffer) = 0;

  // Gives each rank its piece of what AllReduce would.
  virtual absl::Status ReduceScatter(plan::MeshAxis axis, const ScatteredBuffer& buffer) = 0;

  virtual absl::Status Halo(plan::MeshAxis axis, const HaloBuffer& buffer) = 0;

  virtual absl::Status AllToAll(plan::MeshAxis axis, const AllToAllBuffer& buffer) = 0;

  // Whether those five may run beside the device's later work. If so, the caller must Await each
  // one before it touches, sends or frees its buffers, and before the step ends. Collectives that
  // share a buffer keep their order by themselves.
  [[nodiscard]] virtual bool overlaps() const { return false; }

  // Has the device's later work wait for the collective that `later` others have followed, and for
  // all before it. Every call of the five counts, whatever its axis, its size or its group's size.
  virtual absl::Status Await(int64_t later) { return absl::OkStatus(); }

  // Starts to send what the device's earlier work leaves in `bytes`, and never waits for the
  // receiver. The bytes must stay as they are until FinishSend. `lane.from` is this rank's stage.
  virtual absl::Status Send(Lane lane, std::span<const std::byte> bytes) = 0;

  // Has the device's later work wait for the lane's oldest unfinished Send, whose bytes that work
  // may then reuse. This may wait for the receiver. Every Send is finished before the step ends.
  virtual absl::Status FinishSend(Lane lane) = 0;

  // Fills `bytes` with the lane's next message, which has that size, between the device's earlier
  // and later work. `lane.to` is this rank's stage.
  virtual absl::Status Receive(Lane lane, std::span<std::byte> bytes) = 0;

  // Waits for every rank of the job, and returns to all the error of the first that brought one.
  // Ranks of other processes get kAborted instead, once its process has left the job.
  virtual absl::Status Agree(const absl::Status& own) = 0;

  // A rank calls this after any failure, that of a call here included, and before it frees
  // anything. Unfinished calls may touch its buffers until this returns on CPUs, and until Reset on
  // GPUs.
  virtual void Abort() = 0;
};

// The communicators of one process's ranks.
class CommunicatorGroup {
 public:
  virtual ~CommunicatorGroup() = default;

  // `rank` counts from the process's first.
  virtual Communicator& communicator(int rank) = 0;

  // Makes the group usable again after an abort, unless it has several processes: their job has
  // then failed for good. No rank may be in a call.
  virtual void Reset() = 0;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_COMMUNICATOR_H_
