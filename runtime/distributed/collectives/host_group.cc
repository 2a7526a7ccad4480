#include "runtime/distributed/collectives/host_group.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "runtime/base/status.h"
#include "runtime/distributed/collectives/meeting.h"
#include "runtime/distributed/collectives/process_group.h"
#include "runtime/distributed/collectives/thread_group.h"
#include "runtime/distributed/collectives/thread_lane.h"

namespace lockstep::runtime {
namespace {

using plan::MeshAxis;
using Memory = std::vector<std::span<const std::byte>>;

// A number for the job's channels and pipes that every process arrives at by itself. `index` tells
// apart the groups along one axis, or along the pipeline the lanes between two processes.
int ChannelNumber(MeshAxis axis, int index) {
  return kJobChannel + 1 + index * (static_cast<int>(MeshAxis::MAX) + 1) + static_cast<int>(axis);
}

bool Overlap(const Memory& some, const Memory& others) {
  constexpr std::less<> kBefore;
  return std::ranges::any_of(some, [&](std::span<const std::byte> a) {
    return std::ranges::any_of(others, [&](std::span<const std::byte> b) {
      return kBefore(a.data(), b.data() + b.size()) && kBefore(b.data(), a.data() + a.size());
    });
  });
}

// Waits for every process to be ready to change its states.
absl::Status Commit(Job& job) {
  // If another process gave up in this wait, the first might still pass it and start an update that
  // it could not finish. The first one's states are those that get saved.
  if (job.process() != 0) job.set_interruptible(false);
  LOCKSTEP_RETURN_IF_ERROR(job.ShareWords({}).status());
  job.set_interruptible(false);
  return absl::OkStatus();
}

class HostGroup final : public CommunicatorGroup {
 public:
  explicit HostGroup(const HostGroupOptions& options)
      : spin_(options.spin),
        job_(options.job != nullptr && options.job->processes() > 1 ? options.job : nullptr),
        process_(job_ != nullptr ? job_->process() : 0),
        firsts_(FirstRanks(job_ != nullptr ? options.ranks_by_process
                                           : std::vector{options.mesh.ranks()})),
        agreement_(RanksOf(process_), spin_),
        verdicts_(RanksOf(process_)) {
    for (int rank = firsts_[process_]; rank < firsts_[process_ + 1]; ++rank) {
      members_.emplace_back(*this, MeshPlace{rank, options.mesh});
    }
  }

  // Ranks that end without waiting for their collectives must not leave a thread waiting for ever.
  ~HostGroup() override {
    if (std::ranges::any_of(members_, &Member::has_unawaited)) Abort();
  }

  absl::Status Connect() {
    std::map<int, Channel*> channels;  // all processes take them in this order
    for (Member& member : members_) {
      for (const MeshAxis axis : kCollectiveAxes)
        member.Join(axis, GroupOf(member.place(), axis, channels));
    }
    for (const auto& [number, channel] : channels) LOCKSTEP_RETURN_IF_ERROR(channel->Connect());
    return absl::OkStatus();
  }

  Communicator& communicator(int rank) override { return members_[rank]; }

  void Reset() override {
    if (job_ != nullptr) return;
    agreement_.Reset();
    for (auto& [number, group] : thread_groups_) group.Reset();
    const std::scoped_lock lock(mutex_);
    lanes_.clear();
    aborted_ = false;
  }

 private:
  // A rank's group along one axis is one or the other.
  struct AxisGroup {
    ThreadGroup* threads = nullptr;
    ProcessGroup* processes = nullptr;
  };

  class Member final : public Communicator {
   public:
    Member(HostGroup& owner, MeshPlace place) : owner_(owner), place_(place) {}

    [[nodiscard]] const MeshPlace& place() const { return place_; }
    [[nodiscard]] bool has_unawaited() const { return !unawaited_.empty(); }
    void Join(MeshAxis axis, AxisGroup group) { groups_[axis] = group; }

    absl::Status AllReduce(MeshAxis axis, std::span<const ReducedBuffer> buffers) override {
      return Start(axis, ReducedBuffers(buffers.begin(), buffers.end()));
    }
    absl::Status AllGather(MeshAxis axis, const GatheredBuffer& buffer) override {
      return Start(axis, buffer);
    }
    absl::Status ReduceScatter(MeshAxis axis, const ScatteredBuffer& buffer) override {
      return Start(axis, buffer);
    }
    absl::Status Halo(MeshAxis axis, const HaloBuffer& buffer) override {
      return Start(axis, buffer);
    }
    absl::Status AllToAll(MeshAxis axis, const AllToAllBuffer& buffer) override {
      return Start(axis, buffer);
    }

    [[nodiscard]] bool overlaps() const override {
      return std::ranges::any_of(
          groups_, [](const auto& entry) { return entry.second.processes != nullptr; });
    }

    absl::Status Await(int64_t later) override {
      for (; has_unawaited() && unawaited_.front().call < calls_ - later; unawaited_.pop_front()) {
        LOCKSTEP_RETURN_IF_ERROR(unawaited_.front().group->Await(unawaited_.front().number));
      }
      return absl::OkStatus();
    }

    absl::Status Send(Lane lane, std::span<const std::byte> bytes) override {
      return owner_.WithLane(place_, lane, lane.from, [&](auto& end) { return end.Send(bytes); });
    }
    absl::Status FinishSend(Lane lane) override {
      return owner_.WithLane(place_, lane, lane.from, [&](auto& end) { return end.FinishSend(); });
    }
    absl::Status Receive(Lane lane, std::span<std::byte> bytes) override {
      return owner_.WithLane(place_, lane, lane.to, [&](auto& end) { return end.Receive(bytes); });
    }

    // No collective may be under way at the Commit, since one that failed would fail only here.
    absl::Status Agree(const absl::Status& own) override {
      if (absl::Status status = Await(0); !status.ok()) return own.ok() ? status : own;
      return owner_.Agree(place_.rank, own);
    }

    void Abort() override { owner_.Abort(); }

   private:
    struct Unawaited {
      int64_t call;  // among this rank's
      ProcessGroup* group;
      int64_t number;  // among the group's
      Memory memory;
    };

    absl::Status Start(MeshAxis axis, Collective collective) {
      if (!groups_.contains(axis)) return absl::InternalError("a pipeline has no collectives");
      const AxisGroup group = groups_.at(axis);
      const RankPlace place = place_.Along(axis);
      const int64_t call = calls_++;
      Memory memory;
      if (group.processes != nullptr || has_unawaited()) memory = MemoryOf(collective, place);
      for (const Unawaited& earlier : unawaited_) {
        if (earlier.group == group.processes || !Overlap(earlier.memory, memory)) continue;
        LOCKSTEP_RETURN_IF_ERROR(earlier.group->Await(earlier.number));
      }
      if (group.threads != nullptr) return group.threads->Run(place.rank, collective);
      LOCKSTEP_ASSIGN_OR_RETURN(const int64_t number,
                                group.processes->Start(place.rank, std::move(collective)));
      unawaited_.push_back({call, group.processes, number, std::move(memory)});
      return absl::OkStatus();
    }

    HostGroup& owner_;
    const MeshPlace place_;
    std::map<MeshAxis, AxisGroup> groups_;
    int64_t calls_ = 0;
    std::deque<Unawaited> unawaited_;
  };

  static std::vector<int> FirstRanks(const std::vector<int>& ranks_by_process) {
    std::vector<int> firsts = {0};
    for (const int ranks : ranks_by_process) firsts.push_back(firsts.back() + ranks);
    return firsts;
  }
  [[nodiscard]] int RanksOf(int process) const { return firsts_[process + 1] - firsts_[process]; }
  [[nodiscard]] int ProcessOf(int rank) const {
    return static_cast<int>(std::ranges::upper_bound(firsts_, rank) - firsts_.begin()) - 1;
  }

  AxisGroup GroupOf(const MeshPlace& place, MeshAxis axis, std::map<int, Channel*>& channels) {
    const int size = place.mesh.Extent(axis);
    const int number = ChannelNumber(axis, place.Peer(axis, 0));
    std::vector<int> processes;
    std::vector<int> ranks;
    for (int other = 0; other < size; ++other) {
      const int process = ProcessOf(place.Peer(axis, other));
      if (processes.empty() || processes.back() != process) {
        processes.push_back(process);
        ranks.push_back(0);
      }
      ++ranks.back();
    }
    if (processes.size() == 1) {
      return {.threads = &thread_groups_.try_emplace(number, size, spin_).first->second};
    }
    Channel& channel = *(channels[number] = &job_->OpenChannel(number, processes));
    return {.processes = &process_groups_.try_emplace(number, channel, ranks).first->second};
  }

  // Calls `use` with the ThreadLane or the Pipe. The rank must be in `stage`.
  template <typename Use>
  absl::Status WithLane(const MeshPlace& place, Lane lane, int stage, const Use& use) {
    const auto [own, stages] = place.Along(MeshAxis::Pipeline);
    if (own != stage || lane.from == lane.to || std::min(lane.from, lane.to) < 0 ||
        std::max(lane.from, lane.to) >= stages) {
      return absl::InternalError("the lane does not join this stage to another");
    }
    const int from = place.Peer(MeshAxis::Pipeline, lane.from);
    const int to = place.Peer(MeshAxis::Pipeline, lane.to);
    const int peer = ProcessOf(place.rank == from ? to : from);
    if (peer != process_) return use(job_->OpenPipe(PipeNumber(from, to, lane), peer));
    std::unique_lock lock(mutex_);
    if (aborted_) return AnotherRankFailed();
    ThreadLane& within = lanes_[{from, lane}];
    lock.unlock();
    return use(within);
  }

  [[nodiscard]] int PipeNumber(int from, int to, Lane lane) const {
    const auto within_process = [&](int rank) { return rank - firsts_[ProcessOf(rank)]; };
    int index = within_process(from) * RanksOf(ProcessOf(to)) + within_process(to);
    for (const bool bit : {from < to, lane.early, lane.replies}) index = 2 * index + (bit ? 1 : 0);
    return ChannelNumber(MeshAxis::Pipeline, index);
  }

  // The first rank speaks for the process. It cannot replace the verdict before all have read it,
  // since it needs them to begin the next meeting.
  absl::Status Agree(int rank, const absl::Status& own) {
    verdicts_[rank - firsts_[process_]] = &own;
    LOCKSTEP_RETURN_IF_ERROR(agreement_.Attend([&] {
      if (rank != firsts_[process_]) return absl::OkStatus();
      verdict_ = CatchExceptions([&] {
        for (const absl::Status* verdict : verdicts_) LOCKSTEP_RETURN_IF_ERROR(*verdict);
        return job_ != nullptr ? Commit(*job_) : absl::OkStatus();
      });
      return absl::OkStatus();
    }));
    return verdict_;
  }

  void Abort() {
    if (job_ != nullptr) job_->GiveUp();
    agreement_.Abort();
    for (auto& [number, group] : thread_groups_) group.Abort();
    for (auto& [number, group] : process_groups_) group.Abort();
    const std::scoped_lock lock(mutex_);
    aborted_ = true;
    for (auto& [key, lane] : lanes_) lane.Abort();
  }

  const bool spin_;
  Job* const job_;  // null in a lone process
  const int process_;
  const std::vector<int> firsts_;  // each process's first rank, and then how many there are

  Meeting agreement_;
  std::vector<const absl::Status*> verdicts_;
  absl::Status verdict_;

  std::map<int, ThreadGroup> thread_groups_;  // by ChannelNumber
  std::map<int, ProcessGroup> process_groups_;
  std::deque<Member> members_;

  std::mutex mutex_;                                  // guards the rest
  std::map<std::pair<int, Lane>, ThreadLane> lanes_;  // with the rank that sends
  bool aborted_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CommunicatorGroup>> ConnectHosts(const HostGroupOptions& options) {
  auto group = std::make_unique<HostGroup>(options);
  LOCKSTEP_RETURN_IF_ERROR(group->Connect());
  return group;
}

}  // namespace lockstep::runtime
