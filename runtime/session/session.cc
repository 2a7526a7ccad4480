#include "runtime/session/session.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/effects.h"
#include "runtime/plan/stages.h"
#include "runtime/session/job_outputs.h"
#include "runtime/session/rank_threads.h"

namespace lockstep::runtime {
namespace {

constexpr size_t kLoadChunkBytes = size_t{4} << 20;

absl::Status CheckPart(const plan::State& state, int64_t offset, int64_t bytes) {
  if (offset >= 0 && offset <= BytesOf(state) - bytes) return absl::OkStatus();
  return Invalid(bytes, " bytes at offset ", offset, " do not lie inside the state");
}

constexpr std::string_view kCompileAlike = "; compile it with --like TRAINING.plan";

// Along an axis that the program lacks, every rank does the same work.
absl::Status CheckStages(const plan::Program& program, const MeshShape& mesh) {
  const int stages = CompiledMesh(program).pipeline;
  if (!HasAxis(program, plan::MeshAxis::Pipeline) || stages == mesh.pipeline)
    return absl::OkStatus();
  return Invalid("it has ", CountOf(stages, "stage"), ", but the devices are arranged in ",
                 mesh.pipeline);
}

std::string DescribeStage(const plan::State& state) {
  return state.stage() < 0 ? "in every stage" : absl::StrCat("in stage ", state.stage());
}

absl::Status CheckAlias(const plan::State& wanted, const plan::State& owned,
                        const MeshShape& mesh) {
  const std::string name = Quoted(TextOf(wanted.names()->Get(0)));
  if (owned.dtype() != wanted.dtype() ||
      !std::ranges::equal(SpanOf(owned.shape()), SpanOf(wanted.shape())))
    return Invalid("its weight ", name, " has another shape or type than in the training plan");
  if (mesh.tensor > 1 &&
      (owned.rows() != wanted.rows() || (owned.rows() > 0 && owned.inner() != wanted.inner()))) {
    return Invalid("its ", name, " is divided along the tensor axis in another way than in the ",
                   "training plan", kCompileAlike);
  }
  if (mesh.pipeline > 1 && wanted.stage() != owned.stage()) {
    return Invalid("it has ", name, " ", DescribeStage(wanted), ", but the training plan has it ",
                   DescribeStage(owned), kCompileAlike);
  }
  if (owned.sharded() == wanted.sharded()) return absl::OkStatus();
  return Invalid(
      "the two plans must shard their weights alike; compile both with --zero 3, or neither");
}

}  // namespace

absl::StatusOr<StateAliases> AliasesByName(const plan::Program& later, const plan::Program& owner) {
  const std::set<uint32_t> written = WrittenBuffers(owner);
  absl::flat_hash_map<std::string_view, const plan::State*> owned;
  for (const plan::State* state : *owner.states()) {
    const bool variable =
        state->kind() == plan::StateKind::Constant && written.contains(state->buffer());
    if (!IsWeight(*state) && !variable) continue;
    for (const flatbuffers::String* name : *state->names()) owned[TextOf(name)] = state;
  }
  StateAliases aliases;
  for (const plan::State* state : *later.states()) {
    if (!IsWeight(*state) && state->kind() != plan::StateKind::Constant) continue;
    for (const flatbuffers::String* name : *state->names()) {
      const auto found = owned.find(TextOf(name));
      if (found == owned.end()) continue;
      if (aliases.emplace(state, found->second).first->second != found->second)
        return Invalid("it ties ", QuotedList(TextsOf(state->names())),
                       ", which the training plan keeps apart");
    }
    if (IsWeight(*state) && !aliases.contains(state)) {
      return Invalid("its weight ", Quoted(TextOf(state->names()->Get(0))),
                     " is not in the training plan");
    }
  }
  return aliases;
}

struct Session::Rank {
  [[nodiscard]] Executor& executor(PlanId id) const { return *executors[id]; }

  [[nodiscard]] std::vector<int64_t> ShapeOfPart(PlanId id, const plan::Output& output) const {
    std::vector<int64_t> shape;
    const Sizes& sizes = executor(id).sizes();
    for (const plan::Extent* extent : *output.shape()) shape.push_back(sizes[extent->size()]);
    if (output.local_extent() >= 0) shape[output.batch_axis()] = sizes[output.local_extent()];
    return shape;
  }

  // What this rank holds of an output.
  [[nodiscard]] absl::StatusOr<Tensor> ReadPart(PlanId id, const plan::Output& output) const {
    Tensor part{output.dtype(), ShapeOfPart(id, output), {}};
    const Allocation& buffer = executor(id).buffer(output.buffer());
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
  std::unique_ptr<InputStage> stage;
  std::vector<std::unique_ptr<Executor>> executors;  // by plan
};

absl::StatusOr<std::unique_ptr<Session>> Session::Create(const Plan& plan, SessionOptions options) {
  return CatchExceptions([&]() -> absl::StatusOr<std::unique_ptr<Session>> {
    LOCKSTEP_RETURN_IF_ERROR(CheckStages(plan.program(), options.assignment.mesh()));
    std::unique_ptr<Session> session(new Session(options));
    LOCKSTEP_RETURN_IF_ERROR(session->OpenRanks(options));
    LOCKSTEP_RETURN_IF_ERROR(session->Load(plan, {}, options.seed, options.lent));
    for (const Rank& rank : session->ranks_) {
      if (options.profile) rank.executor(kMainPlan).StartProfile();
    }
    return session;
  });
}

Session::Session(const SessionOptions& options)
    : assignment_(options.assignment),
      ranks_(assignment_.ranks()),
      threads_(
          std::make_unique<RankThreads>(assignment_.ranks(), assignment_.ranks_have_own_cores())) {
  if (options.memory_limit) guard_.emplace(*options.memory_limit);
}

Session::~Session() = default;

absl::Status Session::OpenRanks(const SessionOptions& options) {
  std::vector<Device*> devices;
  for (int index = 0; index < assignment_.ranks(); ++index) {
    LOCKSTEP_ASSIGN_OR_RETURN(ranks_[index].device, assignment_.OpenDevice(index));
    devices.push_back(ranks_[index].device.get());
  }
  LOCKSTEP_ASSIGN_OR_RETURN(group_, assignment_.Connect(devices, options.job, options.timeout));
  for (int index = 0; index < assignment_.ranks(); ++index) {
    Rank& rank = ranks_[index];
    rank.allocator = std::make_unique<BinAllocator>(rank.device->regions(), options.memory_limit);
    rank.stage = std::make_unique<InputStage>(*rank.device, *rank.allocator);
  }
  return absl::OkStatus();
}

absl::StatusOr<PlanId> Session::Add(const Plan& plan, const StateAliases& aliases, int64_t seed,
                                    const LentMemory& lent) {
  if (plan.program().target()->backend() != assignment_.backend())
    return Invalid("it was compiled for another target");
  const MeshShape& mesh = assignment_.mesh();
  if (const absl::Status stages = CheckStages(plan.program(), mesh); !stages.ok())
    return Invalid(stages.message(), kCompileAlike);
  // In the plan's order, so that every process names the same state.
  for (const plan::State* state : *plan.program().states()) {
    if (const auto owned = aliases.find(state); owned != aliases.end())
      LOCKSTEP_RETURN_IF_ERROR(CheckAlias(*state, *owned->second, mesh));
  }
  const PlanId id = plans_.size();
  absl::Status status = CatchExceptions([&] { return Load(plan, aliases, seed, lent); });
  if (status.ok()) return id;
  for (Rank& rank : ranks_) rank.executors.resize(id);
  plans_.resize(id);
  for (const plan::State* state : *plan.program().states()) borrowers_.erase(state);
  return status;
}

absl::Status Session::Load(const Plan& plan, const StateAliases& aliases, int64_t seed,
                           const LentMemory& lent) {
  const plan::Program& program = plan.program();
  for (int index = 0; index < assignment_.ranks(); ++index) {
    Rank& rank = ranks_[index];
    std::map<uint32_t, Allocation> owned;
    for (const auto& [wanted, state] : aliases) owned[wanted->buffer()] = BufferOf(index, *state);
    for (const auto& [state, memory] : lent) {
      if (index == 0) owned[state->buffer()] = {.data = memory, .bytes = BytesOf(*state)};
    }
    auto executor =
        Executor::Create(program, *rank.device, *rank.allocator, group_->communicator(index),
                         assignment_.PlaceOf(index), owned, *rank.stage);
    if (absl::IsResourceExhausted(executor.status()))
      return WithContext(
          "the weights and the optimiser's state do not fit on " + assignment_.DeviceName(index),
          executor.status());
    LOCKSTEP_RETURN_IF_ERROR(executor.status());
    rank.executors.push_back(*std::move(executor));
  }
  for (const plan::State* state : *program.states()) {
    owners_[state] = plans_.size();
    initial_values_[state] = plan.InitialValue(*state);
  }
  for (const auto& [wanted, owned] : aliases) {
    if (!borrowers_.contains(owned)) continue;
    const plan::State* first = borrowers_.at(owned);
    borrowers_[wanted] = first;
  }
  for (const auto& [state, memory] : lent) borrowers_[state] = state;
  plans_.push_back({&program, std::make_unique<BoundBatch>(program, assignment_.mesh()),
                    std::make_unique<BoundBatch>(program, assignment_.mesh())});
  LOCKSTEP_RETURN_IF_ERROR(SetInitialValues(plan, aliases, seed));
  for (const Rank& rank : ranks_) LOCKSTEP_RETURN_IF_ERROR(rank.device->Synchronize());
  for (const auto& [state, memory] : lent) lent_bytes_ += BytesOf(*state);
  return absl::OkStatus();
}

absl::Status Session::MoveState(const plan::State& state, std::byte* memory) {
  const auto found = borrowers_.find(&state);
  if (found == borrowers_.end())
    return Invalid(QuotedList(TextsOf(state.names())), " is not on lent memory");
  for (const auto& [other, first] : borrowers_) {
    if (first == found->second)
      ranks_[0].executor(owners_.at(other)).MoveAlias(other->buffer(), memory);
  }
  return absl::OkStatus();
}

const Allocation& Session::BufferOf(int rank, const plan::State& state) const {
  return ranks_[rank].executor(owners_.at(&state)).buffer(state.buffer());
}

HeldShare Session::HeldBy(int rank, const plan::State& state) const {
  return {ranks_[rank].device.get(), BufferOf(rank, state).data,
          ShareOf(state, assignment_.PlaceOf(rank))};
}

// The first rank with each share.
std::vector<HeldShare> Session::HoldersOf(const plan::State& state) const {
  std::vector<HeldShare> holders;
  for (int rank = 0; rank < assignment_.ranks(); ++rank) {
    const HeldShare held = HeldBy(rank, state);
    if (!held.share.empty() && std::ranges::count(holders, held.share, &HeldShare::share) == 0)
      holders.push_back(held);
  }
  return holders;
}

absl::Status Session::ZeroState(int rank, const plan::State& state) {
  const Allocation& buffer = BufferOf(rank, state);
  if (buffer.bytes == 0) return absl::OkStatus();
  return ranks_[rank].device->Zero(buffer.data, buffer.bytes);
}

absl::Status Session::SetInitialValues(const Plan& plan, const StateAliases& aliases,
                                       int64_t seed) {
  std::vector<const plan::State*> states(plan.program().states()->begin(),
                                         plan.program().states()->end());
  std::erase_if(states, [&](const plan::State* state) { return aliases.contains(state); });
  // Each rank touches its own memory first, so the pages lie near its cores.
  LOCKSTEP_RETURN_IF_ERROR(threads_->Run([&](int index) {
    for (const plan::State* state : states) {
      if (index == 0 && borrowers_.contains(state)) continue;
      LOCKSTEP_RETURN_IF_ERROR(ZeroState(index, *state));
    }
    return absl::OkStatus();
  }));
  for (const plan::State* state : states) {
    if (borrowers_.contains(state)) continue;
    const std::span<const std::byte> value = state->kind() == plan::StateKind::Seed
                                                 ? std::as_bytes(std::span<const int64_t>(&seed, 1))
                                                 : plan.InitialValue(*state);
    for (size_t offset = 0; offset < value.size(); offset += kLoadChunkBytes) {
      const auto chunk = value.subspan(offset, std::min(kLoadChunkBytes, value.size() - offset));
      LOCKSTEP_RETURN_IF_ERROR(WriteState(*state, static_cast<int64_t>(offset), chunk));
      plan.mapping().Evict(chunk);
    }
    set_by_hand_.erase(state);
  }
  return plan.CheckInitialValues();
}

absl::Status Session::ResetState(const plan::State& state) {
  LOCKSTEP_RETURN_IF_ERROR(threads_->Run([&](int index) { return ZeroState(index, state); }));
  LOCKSTEP_RETURN_IF_ERROR(WriteState(state, 0, initial_values_.at(&state)));
  set_by_hand_.erase(&state);
  return absl::OkStatus();
}

// Also says which `part` of all the rows the tensors hold, if not all.
absl::StatusOr<std::vector<RowRange>> Session::BindAndDivide(const TensorMap& batch,
                                                             const StepOptions& options,
                                                             std::optional<BatchPart>& part) {
  const Loaded& loaded = plans_.at(options.plan);
  part = options.part;
  if (options.within) {
    if (!part) {
      LOCKSTEP_ASSIGN_OR_RETURN(part.emplace().own.count, CountRows(*loaded.program, batch));
    }
    part->own.first += options.within->first_row;
    part->total = options.within->total_rows;
  }
  LOCKSTEP_RETURN_IF_ERROR(CatchExceptions([&] { return loaded.batch->Bind(batch, part); }));
  if (!part) return assignment_.Split(rows());
  if (options.part) return assignment_.SplitOwn(part->own);
  std::vector<RowRange> ranges = assignment_.Split(part->own.count);
  for (RowRange& range : ranges) range.first += part->own.first;
  return ranges;
}

// Each rank's rows of it. They do not depend on what the other processes or batches will bring.
// Whatever is wrong with the batch is for its own step to say.
std::optional<std::vector<RowRange>> Session::BindNext(const StepOptions& options) {
  BoundBatch& next = *plans_[options.plan].next;
  if (options.next == nullptr || !next.Bind(*options.next).ok() || next.converted())
    return std::nullopt;
  if (!options.part) return assignment_.Split(next.rows());
  absl::StatusOr<std::vector<RowRange>> own = assignment_.SplitOwn({0, next.rows()});
  return own.ok() ? std::optional(*std::move(own)) : std::nullopt;
}

absl::Status Session::CheckFits(PlanId id, const std::optional<BatchPart>& part) {
  const BoundBatch& batch = *plans_[id].batch;
  std::vector<MemoryGuard::Rank> ranks;
  for (int index = 0; index < assignment_.ranks(); ++index) {
    const Rank& rank = ranks_[index];
    const int64_t held = rank.allocator->stats().in_use + (index == 0 ? lent_bytes_ : 0);
    ranks.push_back({rank.device.get(), held - rank.stage->bytes(), rank.stage->bytes()});
  }
  return guard_->Check(program(id), batch, part, assignment_, ranks);
}

absl::Status Session::CheckStatesIntact() const {
  if (states_intact_) return absl::OkStatus();
  return absl::FailedPreconditionError("an earlier step failed in the middle of its update");
}

absl::Status Session::Step(const TensorMap& batch, const StepOptions& options) {
  LOCKSTEP_RETURN_IF_ERROR(CheckStatesIntact());
  has_outputs_ = false;
  broken_guard_.reset();
  if (guard_ || options.plan != last_) {
    for (const Rank& rank : ranks_) rank.executor(last_).Release();
  }
  last_ = options.plan;
  const Loaded& loaded = plans_.at(last_);
  std::optional<BatchPart> part;
  LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<RowRange> ranges,
                            BindAndDivide(batch, options, part));
  if (guard_) LOCKSTEP_RETURN_IF_ERROR(CheckFits(last_, part));
  const std::optional<std::vector<RowRange>> ahead = BindNext(options);

  absl::Status status = threads_->Run([&](int rank) {
    const RankBatch next{*loaded.next, ahead ? (*ahead)[rank] : RowRange()};
    return ranks_[rank].executor(last_).Step(
        {*loaded.batch, ranges[rank], options.check_copy, options.announced},
        ahead ? &next : nullptr, options.interrupt);
  });
  if (status.ok()) broken_guard_ = ranks_[0].executor(last_).broken_guard();
  if (broken_guard_) {
    return absl::FailedPreconditionError(
        AtSource(broken_guard_->source,
                 "this batch takes another side of a branch on a tensor's value than the example "
                 "did\nnote: choose with torch.where or a mask, or train with lockstep.compile, "
                 "which follows such branches"));
  }
  has_outputs_ = status.ok();
  if (!status.ok()) {
    group_->Reset();
    states_intact_ =
        !loaded.program->training() || std::ranges::none_of(ranks_, [&](const Rank& rank) {
          return rank.executor(last_).committed();
        });
  }
  return status;
}

int64_t Session::rows() const { return plans_[last_].batch->rows(); }

absl::StatusOr<int64_t> Session::CountSteps(PlanId id) {
  int64_t steps = 0;
  for (const plan::State* state : *program(id).states()) {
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
  for (int index = 0; index < assignment_.ranks(); ++index) {
    if (!assignment_.Leads(index)) continue;
    LOCKSTEP_ASSIGN_OR_RETURN(parts.emplace_back(), ranks_[index].ReadPart(last_, output));
  }
  if (!parts.empty()) return JoinParts(output, std::move(parts));
  Tensor none{output.dtype(), ranks_[0].ShapeOfPart(last_, output), {}};
  none.shape[output.batch_axis()] = 0;
  return none;
}

std::vector<Share> Session::HeldShares(const plan::State& state) const {
  const std::vector<HeldShare> holders = HoldersOf(state);
  std::vector<Share> shares(holders.size());
  std::ranges::transform(holders, shares.begin(), &HeldShare::share);
  return shares;
}

absl::Status Session::ReadShare(const plan::State& state, const Share& part,
                                std::span<std::byte> bytes) {
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t found, ReadFrom(HoldersOf(state), part, bytes));
  if (found == part.bytes()) return absl::OkStatus();
  return absl::FailedPreconditionError("other processes hold parts of " +
                                       QuotedList(TextsOf(state.names())));
}

absl::Status Session::WriteShare(const plan::State& state, const Share& part,
                                 std::span<const std::byte> bytes) {
  set_by_hand_.insert(&state);
  return threads_->Run([&](int index) { return WriteTo(HeldBy(index, state), part, bytes); });
}

absl::Status Session::ReadState(const plan::State& state, int64_t offset,
                                std::span<std::byte> bytes) {
  LOCKSTEP_RETURN_IF_ERROR(CheckPart(state, offset, std::ssize(bytes)));
  return ReadShare(state, Share({offset, std::ssize(bytes)}), bytes);
}

absl::Status Session::WriteState(const plan::State& state, int64_t offset,
                                 std::span<const std::byte> bytes) {
  LOCKSTEP_RETURN_IF_ERROR(CheckPart(state, offset, std::ssize(bytes)));
  return WriteShare(state, Share({offset, std::ssize(bytes)}), bytes);
}

absl::Status Session::FillState(const plan::State& state, ShareSource source) {
  set_by_hand_.insert(&state);
  std::vector<std::byte> bytes;
  for (const Share& share : HeldShares(state)) {
    for (const Share& chunk : share.Chunks()) {
      bytes.resize(chunk.bytes());
      LOCKSTEP_RETURN_IF_ERROR(source(chunk, bytes));
      LOCKSTEP_RETURN_IF_ERROR(WriteShare(state, chunk, bytes));
    }
  }
  return absl::OkStatus();
}

const Profile& Session::profile(int rank) const {
  return ranks_[rank].executor(kMainPlan).profile();
}

const MemoryStats& Session::memory(int rank) const { return ranks_[rank].allocator->stats(); }

}  // namespace lockstep::runtime
