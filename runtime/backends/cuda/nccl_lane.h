// One end of a lane between two GPUs. It has a communicator and a stream of its own, so it holds up
// no other lane and no collective.
//
// A kernel of NCCL's runs until its counterpart does, and loading a kernel or mapping memory may
// wait for it. A send that was launched before its receiver came could thus stop the sender's
// thread, and two stages that send to each other would both stop for ever. So a thread of the
// lane's own holds each message back, and the two hosts take three steps over their own lanes:
//
// 1. The sender offers the message, with its size.
// 2. The receiver launches ncclRecv, and answers.
// 3. The sender launches ncclSend and says so. Only then does the receiver's thread go on.
//
// None of these waits for a GPU.

#ifndef RUNTIME_BACKENDS_CUDA_NCCL_LANE_H_
#define RUNTIME_BACKENDS_CUDA_NCCL_LANE_H_

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/backends/cuda/cuda_device.h"
#include "runtime/backends/cuda/nccl_process.h"

namespace lockstep::runtime::cuda {

class NcclLane {
 public:
  NcclLane(NcclProcess& process, CudaDevice& device, Communicator& host, Lane lane)
      : process_(process), device_(device), host_(host), lane_(lane) {}
  ~NcclLane();

  // Waits for the other end. `scratch` is a byte of the GPU's memory that nothing else is using.
  absl::Status Connect(const MeshPlace& place, std::byte* scratch);

  // For the rank's own thread, as in Communicator.
  absl::Status Send(std::span<const std::byte> bytes);
  absl::Status FinishSend();
  absl::Status Receive(std::span<std::byte> bytes);

 private:
  struct Message {
    std::span<const std::byte> bytes;
    Owned<CUevent> written;
    CUevent sent = nullptr;  // once it has been launched
  };

  // The lane's own thread.
  void Serve(const std::stop_token& stop);
  absl::StatusOr<CUevent> HandOver(const Message& message);

  absl::StatusOr<CUevent> LaunchSend(std::span<const std::byte> bytes);
  absl::StatusOr<CUevent> LaunchReceive(std::span<std::byte> bytes);
  absl::Status Tell(Lane lane, std::span<const std::byte> words);
  [[nodiscard]] Lane replies() const { return {lane_.to, lane_.from, lane_.early, true}; }

  NcclProcess& process_;
  CudaDevice& device_;
  Communicator& host_;
  const Lane lane_;
  NcclLink* link_ = nullptr;
  Owned<CUstream> stream_;
  Owned<CUevent> room_free_;                  // the receiver's
  std::vector<Owned<CUevent>> spare_events_;  // the sender's

  std::mutex mutex_;  // guards the rest, which are the sender's
  std::condition_variable_any changed_;
  std::deque<Message> unfinished_;
  size_t launched_ = 0;  // of those
  absl::Status failure_;
  std::jthread thread_;
};

}  // namespace lockstep::runtime::cuda

#endif  // RUNTIME_BACKENDS_CUDA_NCCL_LANE_H_
