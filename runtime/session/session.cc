#include "runtime/session/session.h"

#include <algorithm>
#include <numeric>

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
  [[nodiscard]] Executor& executor(Role role) const {
    return *executors[static_cast<size_t>(role)];
  }

  // What this rank holds of an output.
  [[nodiscard]] absl::StatusOr<Tensor> ReadPart(Role role, const plan::Output& output) const {
    Tensor part{output.dtype(), {}, {}};
    const Sizes& sizes = executor(role).sizes();
    for (const plan::Extent* extent : *output.shape()) part.shape.push_back(sizes[extent->size()]);
    if (output.local_extent() >= 0) part.shape[output.batch_axis()] = sizes[output.local_extent()];
    const Allocation& buffer = executor(role).buffer(output.buffer());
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
  std::vector<std::unique_ptr<Executor>> executors;  // by role
};

absl::StatusOr<std::unique_ptr<Session>> Session::Create(const Plan& plan, SessionOptions options) {
  return CatchExceptions([&]() -> absl::StatusOr<std::unique_ptr<Session>> {
    std::unique_ptr<Session> session(new Session(plan, options));
    LOCKSTEP_RETURN_IF_ERROR(session->OpenRanks(options));
    LOCKSTEP_RETURN_IF_ERROR(session->SetInitialValues(plan, Role::kMain, options.seed));
    if (options.evaluation != nullptr)
      LOCKSTEP_RETURN_IF_ERROR(
          session->SetInitialValues(*options.evaluation, Role::kEvaluation, options.seed));
    for (const Rank& rank : session->ranks_) LOCKSTEP_RETURN_IF_ERROR(rank.device->Synchronize());
    return session;
  });
}

Session::Session(const Plan& plan, const SessionOptions& options)
    : layout_(options.layout),
      ranks_(layout_.ranks()),
      threads_(std::make_unique<RankThreads>(layout_.ranks(), layout_.ranks_have_own_cores())) {
  for (const Plan* each : {&plan, options.evaluation}) {
    if (each == nullptr) continue;
    const plan::Program& program = each->program();
    plans_.push_back(
        {&program, std::make_unique<BoundBatch>(program), std::make_unique<BoundBatch>(program)});
  }
  if (options.memory_limit) guard_.emplace(*options.memory_limit);
}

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
    for (const Loaded& loaded : plans_) {
      const Executor* lender = rank.executors.empty() ? nullptr : rank.executors.front().get();
      auto executor = Executor::Create(*loaded.program, *rank.device, *rank.allocator,
                                       group_->communicator(index), layout_.PlaceOf(index), lender);
      if (absl::IsResourceExhausted(executor.status())) {
        return WithContext(
            "the weights and the optimiser's state do not fit on " + layout_.DeviceName(index),
            executor.status());
      }
      if (!executor.ok())
        return lender == nullptr ? executor.status()
                                 : WithContext("the evaluation plan", executor.status());
      rank.executors.push_back(*std::move(executor));
    }
    if (options.profile) rank.executors.front()->StartProfile();
  }
  return absl::OkStatus();
}

absl::Status Session::SetInitialValues(const Plan& plan, Role role, int64_t seed) {
  std::vector<const plan::State*> states(plan.program().states()->begin(),
                                         plan.program().states()->end());
  if (role != Role::kMain)
    std::erase_if(states, [](const plan::State* state) { return IsWeight(*state); });
  // Each rank touches its own memory first, so the pages lie near its cores.
  LOCKSTEP_RETURN_IF_ERROR(threads_->Run([&](int index) {
    for (const plan::State* state : states) {
      const Allocation& buffer = ranks_[index].executor(role).buffer(state->buffer());
      LOCKSTEP_RETURN_IF_ERROR(ranks_[index].device->Zero(buffer.data, buffer.bytes));
    }
    return absl::OkStatus();
  }));
  for (const plan::State* state : states) {
    const std::span<const std::byte> value = state->kind() == plan::StateKind::Seed
                                                 ? std::as_bytes(std::span<const int64_t>(&seed, 1))
                                                 : plan.InitialValue(*state);
    for (size_t offset = 0; offset < value.size(); offset += kLoadChunkBytes) {
      const auto chunk = value.subspan(offset, std::min(kLoadChunkBytes, value.size() - offset));
      LOCKSTEP_RETURN_IF_ERROR(Write(role, *state, static_cast<int64_t>(offset), chunk));
      plan.mapping().Evict(chunk);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<RowRange>> Session::Divide(int64_t rows,
                                                      const std::optional<BatchPart>& part) const {
  if (part) return layout_.SplitOwn(part->own);
  return layout_.Split(rows);
}

absl::Status Session::CheckFits(const StepOptions& options) {
  const BoundBatch& batch = *plans_[static_cast<size_t>(options.role)].batch;
  std::vector<MemoryGuard::Rank> ranks;
  for (int index = 0; index < layout_.ranks(); ++index) {
    const Rank& rank = ranks_[index];
    const bool main = options.role == Role::kMain;
    const int64_t staging = rank.executor(Role::kMain).staging_bytes();
    ranks.push_back({rank.device.get(), rank.allocator->stats().in_use - (main ? staging : 0),
                     main ? std::optional(staging) : std::nullopt});
  }
  return guard_->Check(program(options.role), batch, options.part, layout_, ranks);
}

absl::Status Session::Step(const TensorMap& batch, const StepOptions& options) {
  if (!states_intact_)
    return absl::FailedPreconditionError("an earlier step failed in the middle of its update");
  has_outputs_ = false;
  if (guard_ || options.role != last_) {
    for (const Rank& rank : ranks_) rank.executor(last_).Release();
  }
  last_ = options.role;
  const Loaded& loaded = plans_.at(static_cast<size_t>(last_));
  LOCKSTEP_RETURN_IF_ERROR(
      CatchExceptions([&] { return loaded.batch->Bind(batch, options.part); }));
  LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<RowRange> ranges, Divide(rows(), options.part));
  if (guard_) LOCKSTEP_RETURN_IF_ERROR(CheckFits(options));
  // Whatever is wrong with the next batch is for its own step to say.
  const bool ahead = options.next != nullptr && !options.part &&
                     loaded.next->Bind(*options.next).ok() && !loaded.next->converted();
  const std::vector<RowRange> next_ranges = ahead ? layout_.Split(loaded.next->rows()) : ranges;

  absl::Status status = threads_->Run([&](int rank) {
    const RankBatch next{*loaded.next, next_ranges[rank]};
    return ranks_[rank].executor(last_).Step({*loaded.batch, ranges[rank]},
                                             ahead ? &next : nullptr);
  });
  has_outputs_ = status.ok();
  if (!status.ok()) {
    group_->Reset();
    states_intact_ = last_ != Role::kMain || std::ranges::none_of(ranks_, [&](const Rank& rank) {
                       return rank.executor(last_).committed();
                     });
  }
  return status;
}

int64_t Session::rows() const { return plans_[static_cast<size_t>(last_)].batch->rows(); }

absl::StatusOr<int64_t> Session::CountSteps() {
  int64_t steps = 0;
  for (const plan::State* state : *program().states()) {
    if (state->kind() != plan::StateKind::Step) continue;
    LOCKSTEP_RETURN_IF_ERROR(ReadState(*state, 0, std::as_writable_bytes(std::span(&steps, 1))));
    return steps;
  }
  return absl::NotFoundError("the plan does not count its steps");
}

absl::StatusOr<Tensor> Session::ReadOutput(const plan::Output& output) {
  if (!has_outputs_) return absl::FailedPreconditionError("no step has just finished");
  if (output.local_extent() < 0) return ranks_[0].ReadPart(last_, output);
  std::vector<Tensor> parts;
  for (const Rank& rank : ranks_) {
    LOCKSTEP_ASSIGN_OR_RETURN(parts.emplace_back(), rank.ReadPart(last_, output));
  }
  return JoinParts(output, std::move(parts));
}

Shard Session::HeldBy(int process, const plan::State& state) const {
  const std::vector<int>& counts = layout_.ranks_by_process();
  const int ranks = layout_.PlaceOf(0).ranks;
  const int start = std::reduce(counts.begin(), counts.begin() + process);
  const Shard first = ShardOf(state, {start, ranks});
  const Shard last = ShardOf(state, {start + counts[process] - 1, ranks});
  return {first.offset, last.offset + last.bytes - first.offset};
}

absl::Status Session::ReadState(const plan::State& state, int64_t offset,
                                std::span<std::byte> bytes) {
  LOCKSTEP_RETURN_IF_ERROR(CheckPart(state, offset, std::ssize(bytes)));
  for (int index = 0; index < layout_.ranks(); ++index) {
    const Shard shard = ShardOf(state, layout_.PlaceOf(index));
    const Shard part = Overlap(shard, {offset, std::ssize(bytes)});
    if (part.bytes == 0 || part.offset != offset) continue;
    const Rank& rank = ranks_[index];
    LOCKSTEP_RETURN_IF_ERROR(rank.device->Download(
        rank.executor(Role::kMain).buffer(state.buffer()).data + (offset - shard.offset),
        bytes.first(part.bytes)));
    offset += part.bytes;
    bytes = bytes.subspan(part.bytes);
  }
  if (bytes.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError("other processes hold parts of " +
                                       QuotedList(TextsOf(state.names())));
}

absl::Status Session::WriteState(const plan::State& state, int64_t offset,
                                 std::span<const std::byte> bytes) {
  return Write(Role::kMain, state, offset, bytes);
}

absl::Status Session::Write(Role role, const plan::State& state, int64_t offset,
                            std::span<const std::byte> bytes) {
  LOCKSTEP_RETURN_IF_ERROR(CheckPart(state, offset, std::ssize(bytes)));
  return threads_->Run([&](int index) {
    const Shard shard = ShardOf(state, layout_.PlaceOf(index));
    const Shard part = Overlap(shard, {offset, std::ssize(bytes)});
    if (part.bytes == 0) return absl::OkStatus();
    const Rank& rank = ranks_[index];
    return rank.device->Upload(
        {bytes.data() + (part.offset - offset), part.bytes},
        rank.executor(role).buffer(state.buffer()).data + (part.offset - shard.offset));
  });
}

const Profile& Session::profile(int rank) const {
  return ranks_[rank].executor(Role::kMain).profile();
}

const MemoryStats& Session::memory(int rank) const { return ranks_[rank].allocator->stats(); }

}  // namespace lockstep::runtime
