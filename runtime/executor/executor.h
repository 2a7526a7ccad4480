// Runs a program's commands on one rank: in a pipeline, those of its stage.
//
// The commands are decoded once, and a step at sizes already seen takes nothing from the system.
// States are allocated for the executor's life. Inputs and outputs stay allocated after a step,
// whether it failed or not, until the next one begins; so every step starts from the same memory,
// and PredictMemory can replay it.
//
// On an asynchronous device the whole step is queued, and waited for once, at its end. Only a size
// that the data decides, a predicate, a Guard, an Assign, and the Commit of a program that is not
// guarded wait earlier.

#ifndef RUNTIME_EXECUTOR_EXECUTOR_H_
#define RUNTIME_EXECUTOR_EXECUTOR_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/backends/common/device.h"
#include "runtime/distributed/collectives/communicator.h"
#include "runtime/executor/batch.h"
#include "runtime/executor/faults.h"
#include "runtime/executor/input_stage.h"
#include "runtime/executor/library_command.h"
#include "runtime/executor/pipeline.h"
#include "runtime/executor/profile.h"
#include "runtime/executor/sizes.h"
#include "runtime/memory/bin_allocator.h"

namespace lockstep::runtime {

// A branch on a value that went another way than the program was traced for.
struct BrokenGuard {
  uint32_t number;
  int64_t value;
  const plan::Source* source;
};

class Executor {
 public:
  // Loads the kernels and allocates the states, for the caller to fill. All arguments must outlive
  // the executor, and so must the memory that `aliases` gives some of its buffers.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(
      const plan::Program& program, Device& device, BinAllocator& allocator,
      Communicator& communicator, MeshPlace place, const std::map<uint32_t, Allocation>& aliases,
      InputStage& stage);

  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  // Every rank calls this for the same batch. If it fails, it makes the others fail too.
  // The tensors of `next` must stay as they are until the step after this one has returned.
  // Once `interrupt` is set, a step that has not reached its Commit fails.
  absl::Status Step(const RankBatch& now, const RankBatch* next,
                    const std::atomic<bool>* interrupt);

  // From now on, times each command. An asynchronous device then waits after each.
  void StartProfile() { profile_.emplace(); }
  [[nodiscard]] const Profile& profile() const { return *profile_; }

  // Frees the last step's inputs and outputs.
  void Release();

  // Whether the last step got past its Commit. If it then failed, the states may be half updated.
  [[nodiscard]] bool committed() const { return committed_; }

  // If there is one, the last step ended at it without an error, and changed nothing.
  [[nodiscard]] const std::optional<BrokenGuard>& broken_guard() const { return broken_guard_; }

  [[nodiscard]] const Allocation& buffer(uint32_t index) const { return buffers_[index]; }
  // For a buffer that `aliases` gave its memory.
  void MoveAlias(uint32_t index, std::byte* data) { buffers_[index].data = data; }
  [[nodiscard]] const Sizes& sizes() const { return sizes_; }

 private:
  struct Allocate {
    uint32_t buffer;
    uint32_t bytes;
  };
  struct Free {
    uint32_t buffer;
  };
  struct Launch {
    uint32_t kernel;
    std::span<const uint32_t> buffers;
    std::span<const uint32_t> sizes;
    uint32_t work_items;
    uint32_t cost;
    int64_t first_fault_word;
  };
  // The rarer commands are read from the plan as they run.
  using Instruction =
      std::variant<Allocate, Free, Launch, std::unique_ptr<LibraryCommand>, const plan::Copy*,
                   const plan::AllReduce*, const plan::AllGather*, const plan::ReduceScatter*,
                   const plan::ReadSize*, const plan::Require*, const plan::Commit*,
                   const plan::Assign*, const plan::Repeat*, const plan::Scan*, const plan::While*,
                   const plan::Branch*, const plan::Otherwise*, const plan::End*,
                   const plan::Guard*, const plan::Halo*, const plan::AllToAll*, const plan::Send*,
                   const plan::Receive*, const plan::Turn*>;

  static absl::Status WrongSize(std::string_view what);

  Executor(const plan::Program& program, Device& device, BinAllocator& allocator,
           Communicator& communicator, MeshPlace place, InputStage& stage);

  Instruction Decode(const plan::Command& command, int64_t& fault_words) const;
  absl::Status Start(const RankBatch& now);
  absl::Status RunCommands(const std::atomic<bool>* interrupt);
  absl::Status RunCommand(uint32_t index);
  absl::Status RunTimed(uint32_t index);
  absl::Status Finish(const RankBatch* next);
  absl::Status FirstFault();
  absl::StatusOr<int64_t> ReadInteger(uint32_t buffer);

  absl::Status Run(const Allocate& allocate);
  absl::Status Run(const Free& free);
  absl::Status Run(const Launch& launch);
  absl::Status Run(const std::unique_ptr<LibraryCommand>& command);
  absl::Status Run(const plan::Copy* copy);
  absl::Status Run(const plan::ReadSize* read);
  absl::Status Run(const plan::Require* require);
  absl::Status Run(const plan::Guard* guard);
  absl::Status Run(const plan::Commit* commit);
  absl::Status Run(const plan::Assign* assign);

  // In communication.cc.
  void FindWaits();
  absl::Status Run(const plan::AllReduce* reduce);
  absl::Status Run(const plan::AllGather* gather);
  absl::Status Run(const plan::ReduceScatter* scatter);
  absl::Status Run(const plan::Halo* halo);
  absl::Status Run(const plan::AllToAll* exchange);
  absl::Status Run(const plan::Send* send);
  absl::Status Run(const plan::Receive* receive);
  absl::Status FinishSend(Lane lane, Allocation& copy);
  absl::Status FinishSendsBefore(int64_t trip);
  absl::Status FinishAllSends();
  void DropSends();  // after an Abort

  // In control_flow.cc.
  void FindJumps();
  absl::Status Run(const plan::Turn* turn);
  absl::Status ResumeTrip();
  absl::Status Run(const plan::Repeat* repeat) { return StartLoop(); }
  absl::Status Run(const plan::While* loop) { return StartLoop(); }
  absl::Status Run(const plan::Scan* scan);
  absl::Status Run(const plan::Branch* branch);
  absl::Status Run(const plan::Otherwise* otherwise);
  absl::Status Run(const plan::End* end);
  absl::Status StartLoop();
  absl::Status NextTrip();
  absl::StatusOr<bool> EnterTrip(const plan::Command& command);
  absl::Status EnterSlices(const plan::Scan& scan);
  absl::Status LeaveSlices(const plan::Scan& scan);
  [[nodiscard]] std::byte* PartOf(const plan::Scan& scan, const plan::Slice& slice) const;
  [[nodiscard]] bool UsesInPlace(const plan::Slice& slice) const;
  void LeaveLoop();
  absl::StatusOr<bool> ReadPredicate(uint32_t buffer);

  const plan::Program& program_;
  Device& device_;
  BinAllocator& allocator_;
  Communicator& communicator_;

  const MeshPlace place_;
  const CommandRange commands_;  // of its stage
  const std::vector<Lane> lanes_;
  const bool overlaps_;  // whether collectives must be awaited

  std::vector<Instruction> instructions_;  // by command, and decoded only for its own
  Sizes sizes_;
  RowRange rows_;
  std::vector<Allocation> buffers_;
  enum class Holder : uint8_t { kStep, kExecutor, kOther };
  std::vector<Holder> holders_;  // of each buffer
  // For each command, how many collectives have come since the last that shares a buffer with it.
  std::vector<std::optional<int32_t>> waits_;
  InputStage& stage_;
  uint32_t first_kernel_ = 0;
  bool guarded_ = true;  // in every stage
  FaultTable faults_;
  Allocation device_faults_;
  bool committed_ = false;
  std::optional<BrokenGuard> broken_guard_;
  std::optional<Profile> profile_;
  uint32_t next_ = 0;  // the instruction after the one that is running
  // For a command that opens a body, and for an Otherwise, the command that closes it.
  std::vector<uint32_t> jumps_;
  struct OpenLoop {
    uint32_t first;  // its own command
    int64_t trip = 0;
    int64_t length = 0;  // of a Scan
    // The buffers that now stand for parts of stacks, with their own memory.
    std::vector<std::pair<uint32_t, std::byte*>> redirected;
    const PipelineLoop* pipeline = nullptr;
    std::optional<TripOrder> order;  // if it has a Turn
  };
  std::vector<OpenLoop> loops_;  // the innermost last

  std::map<uint32_t, PipelineLoop> pipelines_;  // by their first commands
  // What a trip left at the Turn.
  struct Frame {
    std::vector<Allocation> carried;
    std::vector<int64_t> symbols;
  };
  std::deque<Frame> paused_;  // the earliest trip first
  PendingSends sends_;

  // Kept from command to command for their capacity.
  std::vector<void*> launch_buffers_;
  std::vector<int64_t> launch_sizes_;
  std::vector<ReducedBuffer> reduced_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_EXECUTOR_EXECUTOR_H_
