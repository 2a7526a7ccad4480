// Which devices take part, and which rows of a batch each one gets.
//
// A job's ranks are numbered process by process, and within a process in the order of its devices.
// An assignment knows the whole mesh and every replica's share, but the ranks in its methods are
// this process's, from 0. A process may hold several replicas, or parts of them.

#ifndef RUNTIME_SESSION_DEVICE_ASSIGNMENT_H_
#define RUNTIME_SESSION_DEVICE_ASSIGNMENT_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/backends/common/device.h"
#include "runtime/distributed/collectives/communicator.h"
#include "runtime/distributed/job/job.h"
#include "runtime/executor/sizes.h"

namespace lockstep::runtime {

// The fewest consecutive processes that hold whole replicas between them. Where each process brings
// rows of its own, a pool puts them together, since all the ranks of a replica need the same.
struct Pool {
  int first = 0;
  int processes = 1;
};

class DeviceAssignment {
 public:
  // `devices` is such as "cpu:0,cpu:1", and must suit the plan's `backend`; if it is empty, those
  // of one `replica` are chosen. `split` is such as "1,3", with a share for each replica, or empty
  // for equal shares. No device is opened yet.
  static absl::StatusOr<DeviceAssignment> Parse(std::string_view devices, std::string_view split,
                                                plan::Backend backend = plan::Backend::Cpu,
                                                const MeshShape& replica = {});

  // The same for every process of a job, each with its own devices and all with the same split.
  // Without `devices` a process has one, or on CPUs its equal part of a replica if that is more.
  static absl::StatusOr<DeviceAssignment> Join(Job& job, std::string_view devices,
                                               std::string_view split,
                                               plan::Backend backend = plan::Backend::Cpu,
                                               const MeshShape& replica = {});

  [[nodiscard]] plan::Backend backend() const { return backend_; }
  [[nodiscard]] int ranks() const { return static_cast<int>(devices_.size()); }
  [[nodiscard]] const std::vector<int>& ranks_by_process() const { return ranks_by_process_; }
  [[nodiscard]] const MeshShape& mesh() const { return mesh_; }
  [[nodiscard]] MeshPlace PlaceOf(int rank) const { return {first_rank_ + rank, mesh_}; }
  // Whether the rank is the first of its replica.
  [[nodiscard]] bool Leads(int rank) const {
    return (first_rank_ + rank) % mesh_.replica_ranks() == 0;
  }
  // By process. Empty if every process holds whole replicas, and so is a pool by itself.
  [[nodiscard]] const std::vector<Pool>& pools() const { return pools_; }
  [[nodiscard]] std::string DeviceName(int rank) const;
  // The N of the rank's cpu:N or cuda:N.
  [[nodiscard]] int DeviceNumber(int rank) const { return devices_[rank]; }

  // CPU ranks share their machine's cores equally, within its quotas and OMP_NUM_THREADS.
  [[nodiscard]] int ThreadsARank() const { return threads_a_rank_; }
  [[nodiscard]] bool ranks_have_own_cores() const { return cores_a_rank_ > 0; }

  [[nodiscard]] absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int rank) const;

  // Enough to predict the rank's memory. It needs no GPU.
  [[nodiscard]] absl::StatusOr<std::unique_ptr<DeviceModel>> OpenModel(int rank) const;

  // Links the ranks' devices, which must outlive the group, to each other and to the rest of `job`,
  // if there is one. `timeout` bounds a collective among GPUs; the job has its own.
  [[nodiscard]] absl::StatusOr<std::unique_ptr<CommunicatorGroup>> Connect(
      std::span<Device* const> devices, Job* job, Seconds timeout) const;

  // The rows of each of this process's ranks, in a batch that is divided among the job's replicas,
  // consecutively and in their order. Each replica gets its share rounded down, and the rows left
  // over go to the largest remainders, the lower replica first among equals.
  [[nodiscard]] std::vector<RowRange> Split(int64_t rows) const;

  // Divides rows among the replicas of this process's pool alone, in the same way.
  [[nodiscard]] absl::StatusOr<std::vector<RowRange>> SplitOwn(RowRange rows) const;

 private:
  DeviceAssignment() = default;

  void FindPools(int process);
  // `rows` has those of each replica, from `first_replica` on.
  [[nodiscard]] std::vector<RowRange> ByRank(std::span<const RowRange> rows,
                                             int first_replica) const;

  plan::Backend backend_ = plan::Backend::Cpu;
  std::vector<int> devices_;
  std::vector<int> ranks_by_process_;
  int first_rank_ = 0;  // of this process, in the job
  MeshShape mesh_;
  std::vector<int32_t> shares_;  // of the job's replicas
  std::vector<Pool> pools_;
  int first_in_pool_ = 0;  // the replicas of this process's pool
  int end_of_pool_ = 0;
  int cores_a_rank_ = 0;
  int threads_a_rank_ = 1;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_DEVICE_ASSIGNMENT_H_
