// Which devices take part, and which rows of a batch each one gets.
//
// A job's ranks are numbered process by process, and within a process in the order of its devices.
// An assignment knows every rank's share, but the ranks in its methods are this process's, from 0.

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

class DeviceAssignment {
 public:
  // `devices` is such as "cpu:0,cpu:1", and must suit the plan's `backend`; if it is empty, one
  // device is chosen. `split` is such as "1,3", or empty for equal shares. No device is opened yet.
  static absl::StatusOr<DeviceAssignment> Parse(std::string_view devices, std::string_view split,
                                                plan::Backend backend = plan::Backend::Cpu);

  // The same for every process of a job, each with its own devices and all with the same split.
  static absl::StatusOr<DeviceAssignment> Join(Job& job, std::string_view devices,
                                               std::string_view split,
                                               plan::Backend backend = plan::Backend::Cpu);

  [[nodiscard]] plan::Backend backend() const { return backend_; }
  [[nodiscard]] int ranks() const { return static_cast<int>(devices_.size()); }
  [[nodiscard]] const std::vector<int>& ranks_by_process() const { return ranks_by_process_; }
  [[nodiscard]] RankPlace PlaceOf(int rank) const {
    return {first_rank_ + rank, static_cast<int>(shares_.size())};
  }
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

  // This process's ranges of a batch that is divided among the whole job, consecutively and in rank
  // order. Each rank gets its share rounded down, and the rows left over go to the largest
  // remainders, the lower rank first among equals.
  [[nodiscard]] std::vector<RowRange> Split(int64_t rows) const;

  // Divides rows among this process's ranks alone, in the same way.
  [[nodiscard]] absl::StatusOr<std::vector<RowRange>> SplitOwn(RowRange rows) const;

 private:
  DeviceAssignment() = default;

  plan::Backend backend_ = plan::Backend::Cpu;
  std::vector<int> devices_;
  std::vector<int> ranks_by_process_;
  int first_rank_ = 0;           // of this process, in the job
  std::vector<int32_t> shares_;  // of the job's ranks
  int cores_a_rank_ = 0;
  int threads_a_rank_ = 1;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_DEVICE_ASSIGNMENT_H_
