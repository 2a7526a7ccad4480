#include "runtime/session/session.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/executor/executor.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"
#include "runtime/session/job_outputs.h"
#include "runtime/session/rank_threads.h"

namespace lockstep::runtime {
namespace {

constexpr size_t kLoadChunkBytes = size_t{4} << 20;

absl::Status CheckPart(const plan::State& state, int64_t offset, int64_t bytes) {
  if (offset >= 0 && offset <= BytesOf(state) - bytes) return absl::OkStatus();
  return Invalid(bytes, " bytes at offset ", offset, " do not lie inside the state");
}

}  // namespace

struct Session::Rank {
  // What this rank holds of an output.
  [[nodiscard]] absl::StatusOr<Tensor> ReadPart(const plan::Output& output) const {
    Tensor part{output.dtype(), {}, {}};
    const Sizes& sizes = executor->sizes();
    for (const plan::Extent* extent : *output.shape()) part.shape.push_back(sizes[extent->size()]);
    if (output.local_extent() >= 0) part.shape[output.batch_axis()] = sizes[output.local_extent()];
    const Allocation& buffer = executor->buffer(output.buffer());
    const int64_t bytes = DenseBytes(ByteWidth(part.dtype), part.shape).value_or(INT64_MAX);
    if (bytes > buffer.bytes) {
      return absl::InternalError(absl::StrCat("output ", Quoted(TextOf(output.name())),
                                              " does not fit its shape ", FormatShape(part.shape)));
    }
    part.bytes.resize(bytes);
    LOCKSTEP_RETURN_IF_ERROR(device->Download(buffer.data, part.bytes));
    return part;
  }

  std::unique_ptr<Device> device;
  std::unique_ptr<BinAllocator> allocator;
  std::unique_ptr<Executor> executor;
};

absl::StatusOr<std::unique_ptr<Session>> Session::Create(const Plan& plan, SessionOptions options) {
  return CatchExceptions([&]() -> absl::StatusOr<std::unique_ptr<Session>> {
    std::unique_ptr<Session> session(new Session(plan.program(), options.layout));
    LOCKSTEP_RETURN_IF_ERROR(session->OpenRanks(options));
    // Each rank touches its own memory first, so the pages lie near its cores.
    LOCKSTEP_RETURN_IF_ERROR(session->threads_->Run([&](int index) {
      const Rank& rank = session->ranks_[index];
      for (const plan::State* state : *plan.program().states()) {
        const Allocation& buffer = rank.executor->buffer(state->buffer());
        LOCKSTEP_RETURN_IF_ERROR(rank.device->Zero(buffer.data, buffer.bytes));
      }
      return absl::OkStatus();
    }));
    for (const plan::State* state : *plan.program().states()) {
      LOCKSTEP_RETURN_IF_ERROR(session->SetInitialValue(plan, *state, options.seed));
    }
    return session;
  });
}

Session::Session(const plan::Program& program, Layout layout)
    : program_(program),
      layout_(std::move(layout)),
      ranks_(layout_.ranks()),
      threads_(std::make_unique<RankThreads>(layout_.ranks(), layout_.ranks_have_own_cores())),
      batch_(std::make_unique<BoundBatch>(program)) {}

Session::~Session() = default;

absl::Status Session::OpenRanks(const SessionOptions& options) {
  std::vector<Device*> devices;
  for (int index = 0; index < layout_.ranks(); ++index) {
    LOCKSTEP_ASSIGN_OR_RETURN(ranks_[index].device, layout_.OpenDevice(index));
    devices.push_back(ranks_[index].device.get());
  }
  LOCKSTEP_ASSIGN_OR_RETURN(group_, layout_.Connect(devices, options.job, options.timeout));
  for (int index = 0; index < layout_.ranks(); ++index) {
    Rank& rank = ranks_[index];
    rank.allocator = std::make_unique<BinAllocator>(rank.device->regions(), options.memory_limit);
    LOCKSTEP_ASSIGN_OR_RETURN(
        rank.executor, Executor::Create(program_, *rank.device, *rank.allocator,
                                        group_->communicator(index), layout_.PlaceOf(index)));
  }
  return absl::OkStatus();
}

absl::Status Session::SetInitialValue(const Plan& plan, const plan::State& state, int64_t seed) {
  if (state.kind() == plan::StateKind::Seed) {
    return WriteState(state, 0, std::as_bytes(std::span(&seed, 1)));
  }
  const std::span<const std::byte> value = plan.InitialValue(state);
  for (size_t offset = 0; offset < value.size(); offset += kLoadChunkBytes) {
    const auto chunk = value.subspan(offset, std::min(kLoadChunkBytes, value.size() - offset));
    LOCKSTEP_RETURN_IF_ERROR(WriteState(state, static_cast<int64_t>(offset), chunk));
    plan.mapping().Evict(chunk);
  }
  return absl::OkStatus();
}

absl::Status Session::Step(const TensorMap& batch, const std::optional<BatchPart>& part) {
  if (!states_intact_) {
    return absl::FailedPreconditionError("an earlier step failed in the middle of its update");
  }
  has_outputs_ = false;
  LOCKSTEP_RETURN_IF_ERROR(CatchExceptions([&] { return batch_->Bind(batch, part); }));
  LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<RowRange> ranges,
                            part ? layout_.SplitOwn(part->own) : layout_.Split(rows()));
  absl::Status status =
      threads_->Run([&](int rank) { return ranks_[rank].executor->Step(*batch_, ranges[rank]); });
  has_outputs_ = status.ok();
  if (!status.ok()) {
    group_->Reset();
    states_intact_ =
        std::ranges::none_of(ranks_, [](const Rank& rank) { return rank.executor->committed(); });
  }
  return status;
}

int64_t Session::rows() const { return batch_->rows(); }

absl::StatusOr<Tensor> Session::ReadOutput(const plan::Output& output) {
  if (!has_outputs_) return absl::FailedPreconditionError("no step has just finished");
  if (output.local_extent() < 0) return ranks_[0].ReadPart(output);
  std::vector<Tensor> parts;
  for (const Rank& rank : ranks_) {
    LOCKSTEP_ASSIGN_OR_RETURN(parts.emplace_back(), rank.ReadPart(output));
  }
  return JoinParts(output, std::move(parts));
}

absl::Status Session::ReadState(const plan::State& state, int64_t offset,
                                std::span<std::byte> bytes) {
  LOCKSTEP_RETURN_IF_ERROR(CheckPart(state, offset, std::ssize(bytes)));
  const Rank& rank = ranks_[0];
  return rank.device->Download(rank.executor->buffer(state.buffer()).data + offset, bytes);
}

absl::Status Session::WriteState(const plan::State& state, int64_t offset,
                                 std::span<const std::byte> bytes) {
  LOCKSTEP_RETURN_IF_ERROR(CheckPart(state, offset, std::ssize(bytes)));
  return threads_->Run([&](int index) {
    const Rank& rank = ranks_[index];
    return rank.device->Upload({bytes.data(), std::ssize(bytes)},
                               rank.executor->buffer(state.buffer()).data + offset);
  });
}

const MemoryStats& Session::memory(int rank) const { return ranks_[rank].allocator->stats(); }

}  // namespace lockstep::runtime
