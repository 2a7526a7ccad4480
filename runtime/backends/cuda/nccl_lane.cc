#include "runtime/backends/cuda/nccl_lane.h"

#include <shared_mutex>

namespace lockstep::runtime::cuda {
namespace {

// The two ends' ranks in the lane's communicator.
constexpr int kSender = 0;
constexpr int kReceiver = 1;

template <typename T>
std::span<std::byte> BytesOf(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

}  // namespace

NcclLane::~NcclLane() {
  if (!unfinished_.empty()) process_.Fail(AnotherRankFailed());
  thread_ = {};
  const ContextGuard entered = device_.gpu().Enter();
  if (stream_ != nullptr) device_.gpu().driver().cuStreamSynchronize(stream_.get());
}

absl::Status NcclLane::Connect(const MeshPlace& place, std::byte* scratch) {
  const Gpu& gpu = device_.gpu();
  const bool sends = place.Along(plan::MeshAxis::Pipeline).rank == lane_.from;
  LOCKSTEP_ENTER(gpu);
  LOCKSTEP_ASSIGN_OR_RETURN(stream_, gpu.NewStream(kCommunicationPriority));
  LOCKSTEP_ASSIGN_OR_RETURN(link_, process_.NewLink(gpu, place.rank));
  ncclUniqueId id{};
  if (sends) LOCKSTEP_CUDA(process_.nccl(), ncclGetUniqueId, &id);
  LOCKSTEP_RETURN_IF_ERROR(sends ? Tell(lane_, BytesOf(id)) : host_.Receive(lane_, BytesOf(id)));
  LOCKSTEP_RETURN_IF_ERROR(link_->Connect(id, {sends ? kSender : kReceiver, 2}));

  // NCCL connects two peers at their first message, and launches neither end until both have come.
  LOCKSTEP_RETURN_IF_ERROR(
      (sends ? LaunchSend({scratch, 1}) : LaunchReceive({scratch, 1})).status());
  LOCKSTEP_CUDA(gpu.driver(), cuStreamSynchronize, stream_.get());
  if (sends) {
    thread_ = std::jthread([this](const std::stop_token& stop) { Serve(stop); });
  } else {
    LOCKSTEP_ASSIGN_OR_RETURN(room_free_, gpu.NewEvent());
  }
  return process_.failure();
}

absl::Status NcclLane::Send(std::span<const std::byte> bytes) {
  Message message{bytes};
  if (spare_events_.empty()) {
    LOCKSTEP_ASSIGN_OR_RETURN(message.written, device_.gpu().NewEvent());
  } else {
    message.written = std::move(spare_events_.back());
    spare_events_.pop_back();
  }
  LOCKSTEP_RETURN_IF_ERROR(device_.Record(message.written.get()));
  const std::scoped_lock lock(mutex_);
  unfinished_.push_back(std::move(message));
  changed_.notify_all();
  return failure_;
}

absl::Status NcclLane::FinishSend() {
  std::unique_lock lock(mutex_);
  if (unfinished_.empty()) return absl::InternalError("there is no send to finish");
  changed_.wait(lock, [&] { return launched_ > 0 || !failure_.ok(); });
  LOCKSTEP_RETURN_IF_ERROR(failure_);
  Message message = std::move(unfinished_.front());
  unfinished_.pop_front();
  --launched_;
  lock.unlock();
  spare_events_.push_back(std::move(message.written));
  return device_.WaitFor(message.sent);
}

void NcclLane::Serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return launched_ < unfinished_.size(); })) {
    Message& message = unfinished_[launched_];
    lock.unlock();
    const absl::StatusOr<CUevent> sent = CatchExceptions([&] { return HandOver(message); });
    if (!sent.ok()) process_.Fail(sent.status());
    lock.lock();
    failure_ = sent.status();
    changed_.notify_all();
    if (!sent.ok()) return;
    message.sent = *sent;
    ++launched_;
  }
}

absl::StatusOr<CUevent> NcclLane::HandOver(const Message& message) {
  size_t size = message.bytes.size();
  LOCKSTEP_RETURN_IF_ERROR(Tell(lane_, BytesOf(size)));
  LOCKSTEP_RETURN_IF_ERROR(host_.Receive(replies(), {}));
  LOCKSTEP_ENTER(device_.gpu());
  LOCKSTEP_CUDA(device_.gpu().driver(), cuStreamWaitEvent, stream_.get(), message.written.get(), 0);
  LOCKSTEP_ASSIGN_OR_RETURN(CUevent sent, LaunchSend(message.bytes));
  LOCKSTEP_RETURN_IF_ERROR(Tell(lane_, {}));
  return sent;
}

absl::Status NcclLane::Receive(std::span<std::byte> bytes) {
  LOCKSTEP_ENTER(device_.gpu());
  LOCKSTEP_RETURN_IF_ERROR(device_.Record(room_free_.get()));
  LOCKSTEP_CUDA(device_.gpu().driver(), cuStreamWaitEvent, stream_.get(), room_free_.get(), 0);
  size_t size = 0;
  LOCKSTEP_RETURN_IF_ERROR(host_.Receive(lane_, BytesOf(size)));
  if (size != bytes.size()) {
    return absl::InternalError("two stages disagree about the size of a tensor that one sends");
  }
  std::shared_lock launching(*process_.gate());
  LOCKSTEP_ASSIGN_OR_RETURN(CUevent received, LaunchReceive(bytes));
  LOCKSTEP_RETURN_IF_ERROR(Tell(replies(), {}));
  LOCKSTEP_RETURN_IF_ERROR(host_.Receive(lane_, {}));
  launching.unlock();
  return device_.WaitFor(received);
}

absl::StatusOr<CUevent> NcclLane::LaunchSend(std::span<const std::byte> bytes) {
  const NcclLink::Call call =
      std::bind_front(process_.nccl().ncclSend, bytes.data(), bytes.size(), ncclUint8, kReceiver);
  if (!bytes.empty()) LOCKSTEP_RETURN_IF_ERROR(link_->Launch({&call, 1}, stream_.get()));
  return link_->Mark(stream_.get());
}

absl::StatusOr<CUevent> NcclLane::LaunchReceive(std::span<std::byte> bytes) {
  const NcclLink::Call call =
      std::bind_front(process_.nccl().ncclRecv, bytes.data(), bytes.size(), ncclUint8, kSender);
  if (!bytes.empty()) LOCKSTEP_RETURN_IF_ERROR(link_->Launch({&call, 1}, stream_.get()));
  return link_->Mark(stream_.get());
}

absl::Status NcclLane::Tell(Lane lane, std::span<const std::byte> words) {
  LOCKSTEP_RETURN_IF_ERROR(host_.Send(lane, words));
  return host_.FinishSend(lane);
}

}  // namespace lockstep::runtime::cuda
