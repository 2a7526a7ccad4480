#include "runtime/backends/cuda/nccl_process.h"

#include <condition_variable>

namespace lockstep::runtime::cuda {
namespace {

constexpr std::chrono::milliseconds kWatchInterval(100);

// Ending one communicator may wait for the process's others to end.
void EndAtOnce(const std::vector<std::shared_ptr<NcclLink>>& links, void (NcclLink::*end)()) {
  std::vector<std::jthread> threads;
  threads.reserve(links.size());
  for (const std::shared_ptr<NcclLink>& link : links) threads.emplace_back(end, link.get());
}

}  // namespace

NcclProcess::NcclProcess(const Nccl& nccl, int ranks, CommunicatorGroup& hosts,
                         const CudaGroupOptions& options)
    : nccl_(nccl), hosts_(hosts), timeout_(options.timeout), everyone_(ranks) {
  using plan::MeshAxis;
  std::map<std::pair<MeshAxis, int>, int> sizes;
  for (int rank = options.first_rank; rank < options.first_rank + ranks; ++rank) {
    for (const MeshAxis axis : kCollectiveAxes) {
      ++sizes[{axis, MeshPlace{rank, options.mesh}.Peer(axis, 0)}];
    }
  }
  for (const auto& [group, size] : sizes) groups_.try_emplace(group, size);
  watchdog_ = std::jthread([this](const std::stop_token& stop) { Watch(stop); });
}

NcclProcess::~NcclProcess() {
  watchdog_ = {};
  for (const std::shared_ptr<NcclLink>& link : links_) link->BeginClosing();
  EndAtOnce(links_, &NcclLink::Close);
}

absl::StatusOr<NcclLink*> NcclProcess::NewLink(const Gpu& gpu, int rank) {
  const std::scoped_lock lock(mutex_);
  LOCKSTEP_RETURN_IF_ERROR(failure_);
  return links_.emplace_back(std::make_shared<NcclLink>(nccl_, gpu, rank, timeout_)).get();
}

void NcclProcess::Fail(const absl::Status& cause) {
  const std::scoped_lock lock(mutex_);
  if (!failure_.ok()) return;
  failure_ = cause;
  hosts_.communicator(0).Abort();
  EndAtOnce(links_, &NcclLink::Abort);
  everyone_.Abort();
  for (auto& [group, rendezvous] : groups_) rendezvous.Abort();
}

absl::Status NcclProcess::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

absl::Status NcclProcess::Explain(const absl::Status& status) const {
  const absl::Status cause = absl::IsAborted(status) ? failure() : absl::OkStatus();
  return cause.ok() ? status : cause;
}

void NcclProcess::Reset() {
  const std::scoped_lock lock(watching_, mutex_);
  links_.clear();
  hosts_.Reset();
  everyone_.Reset();
  for (auto& [group, rendezvous] : groups_) rendezvous.Reset();
  failure_ = absl::OkStatus();
}

void NcclProcess::Watch(const std::stop_token& stop) {
  std::unique_lock watching(watching_);
  std::condition_variable_any woken;
  while (!woken.wait_for(watching, stop, kWatchInterval, [&] { return stop.stop_requested(); })) {
    const auto links = [&] {
      const std::scoped_lock lock(mutex_);
      return links_;
    }();
    for (const std::shared_ptr<NcclLink>& link : links) {
      if (const absl::Status status = link->Watch(); !status.ok()) Fail(status);
    }
  }
}

}  // namespace lockstep::runtime::cuda
