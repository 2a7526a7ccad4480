// What the GPUs of one process share: all their NCCL communicators, the watchdog that aborts every
// one of them when any fails, and the places where their threads wait for each other.

#ifndef RUNTIME_BACKENDS_CUDA_NCCL_PROCESS_H_
#define RUNTIME_BACKENDS_CUDA_NCCL_PROCESS_H_

#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/backends/cuda/launch_gate.h"
#include "runtime/backends/cuda/nccl_link.h"
#include "runtime/backends/cuda/rendezvous.h"

namespace lockstep::runtime::cuda {

class NcclProcess {
 public:
  // It has that many `ranks`, which `hosts` links too.
  NcclProcess(const Nccl& nccl, int ranks, CommunicatorGroup& hosts,
              const CudaGroupOptions& options);
  ~NcclProcess();

  [[nodiscard]] const Nccl& nccl() const { return nccl_; }
  [[nodiscard]] const std::shared_ptr<LaunchGate>& gate() const { return gate_; }

  // It is not connected yet, and lasts until Reset.
  absl::StatusOr<NcclLink*> NewLink(const Gpu& gpu, int rank);

  // Of all the process's ranks, or of those in that rank's group.
  Rendezvous& rendezvous() { return everyone_; }
  Rendezvous& rendezvous(const MeshPlace& place, plan::MeshAxis axis) {
    return groups_.at({axis, place.Peer(axis, 0)});
  }

  // Ends every wait of every rank, on the GPUs and on the host. The first cause is kept.
  void Fail(const absl::Status& cause);
  [[nodiscard]] absl::Status failure() const;
  // What the watchdog found says more than that somebody aborted.
  [[nodiscard]] absl::Status Explain(const absl::Status& status) const;

  // After Fail, when no thread uses a link and the GPUs are idle.
  void Reset();

 private:
  void Watch(const std::stop_token& stop);

  const Nccl& nccl_;
  CommunicatorGroup& hosts_;
  const NcclLink::Seconds timeout_;
  const std::shared_ptr<LaunchGate> gate_ = std::make_shared<LaunchGate>();
  Rendezvous everyone_;
  std::map<std::pair<plan::MeshAxis, int>, Rendezvous> groups_;  // with the group's first rank

  std::mutex watching_;       // held while the watchdog uses the links
  mutable std::mutex mutex_;  // guards the next two
  std::vector<std::shared_ptr<NcclLink>> links_;
  absl::Status failure_;
  std::jthread watchdog_;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_NCCL_PROCESS_H_
