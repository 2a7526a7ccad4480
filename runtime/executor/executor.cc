#include "runtime/executor/executor.h"

#include <algorithm>
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/effects.h"
#include "runtime/plan/share.h"

namespace lockstep::runtime {

absl::Status Executor::WrongSize(std::string_view what) {
  return absl::InternalError(absl::StrCat("the plan's buffer for ", what, " has the wrong size"));
}

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(
    const plan::Program& program, Device& device, BinAllocator& allocator,
    Communicator& communicator, MeshPlace place, const std::map<uint32_t, Allocation>& aliases,
    InputStage& stage) {
  std::unique_ptr<Executor> executor(
      new Executor(program, device, allocator, communicator, place, stage));
  LOCKSTEP_ASSIGN_OR_RETURN(executor->first_kernel_, device.LoadKernels(program));
  for (const plan::State* state : *program.states()) {
    Allocation& buffer = executor->buffers_[state->buffer()];
    const bool aliased = aliases.contains(state->buffer());
    executor->holders_[state->buffer()] = aliased ? Holder::kOther : Holder::kExecutor;
    if (aliased) {
      buffer = aliases.at(state->buffer());
    } else if (IsInStage(*state, place)) {
      LOCKSTEP_ASSIGN_OR_RETURN(buffer, allocator.Allocate(ShareOf(*state, place).bytes()));
    }
  }
  LOCKSTEP_ASSIGN_OR_RETURN(executor->device_faults_,
                            allocator.Allocate(std::ssize(executor->faults_.bytes())));
  return executor;
}

Executor::Executor(const plan::Program& program, Device& device, BinAllocator& allocator,
                   Communicator& communicator, MeshPlace place, InputStage& stage)
    : program_(program),
      device_(device),
      allocator_(allocator),
      communicator_(communicator),
      place_(place),
      commands_(CommandsOfRank(program, place)),
      lanes_(LanesOf(program)),
      overlaps_(device.asynchronous() || communicator.overlaps()),
      instructions_(program.commands()->size()),
      sizes_(program, place),
      buffers_(program.buffers()->size()),
      holders_(buffers_.size()),
      stage_(stage),
      faults_(program, commands_) {
  int64_t fault_words = 0;
  for (uint32_t at = commands_.first; at < commands_.end; ++at)
    instructions_[at] = Decode(*program.commands()->Get(at), fault_words);
  for (const plan::Command* command : *program.commands()) {
    if (const plan::Commit* commit = command->action_as_Commit()) guarded_ &= commit->guarded();
  }
  FindJumps();
  FindWaits();
}

Executor::~Executor() {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (holders_[i] != Holder::kOther) allocator_.Free(buffers_[i]);
  }
  allocator_.Free(device_faults_);
}

Executor::Instruction Executor::Decode(const plan::Command& command, int64_t& fault_words) const {
  switch (command.action_type()) {
    case plan::Action::Allocate: {
      const uint32_t buffer = command.action_as_Allocate()->buffer();
      return Allocate{buffer, program_.buffers()->Get(buffer)->bytes()};
    }
    case plan::Action::Free:
      return Free{command.action_as_Free()->buffer()};
    case plan::Action::Launch: {
      const plan::Launch& launch = *command.action_as_Launch();
      const int64_t first_word = fault_words;
      fault_words += FaultTable::kWordsACheck * std::ssize(SpanOf(launch.checks()));
      return Launch{launch.kernel(),        SpanOf(launch.buffers()),
                    SpanOf(launch.sizes()), launch.work_items(),
                    launch.cost(),          first_word};
    }
    case plan::Action::MatMul:
    case plan::Action::Convolution:
    case plan::Action::Attention:
    case plan::Action::Routine:
      return std::make_unique<LibraryCommand>(command);
    case plan::Action::Copy:
      return command.action_as_Copy();
    case plan::Action::AllReduce:
      return command.action_as_AllReduce();
    case plan::Action::AllGather:
      return command.action_as_AllGather();
    case plan::Action::ReduceScatter:
      return command.action_as_ReduceScatter();
    case plan::Action::Halo:
      return command.action_as_Halo();
    case plan::Action::AllToAll:
      return command.action_as_AllToAll();
    case plan::Action::Send:
      return command.action_as_Send();
    case plan::Action::Receive:
      return command.action_as_Receive();
    case plan::Action::Turn:
      return command.action_as_Turn();
    case plan::Action::ReadSize:
      return command.action_as_ReadSize();
    case plan::Action::Require:
      return command.action_as_Require();
    case plan::Action::Guard:
      return command.action_as_Guard();
    case plan::Action::Assign:
      return command.action_as_Assign();
    case plan::Action::Repeat:
      return command.action_as_Repeat();
    case plan::Action::Scan:
      return command.action_as_Scan();
    case plan::Action::While:
      return command.action_as_While();
    case plan::Action::Branch:
      return command.action_as_Branch();
    case plan::Action::Otherwise:
      return command.action_as_Otherwise();
    case plan::Action::End:
      return command.action_as_End();
    case plan::Action::Commit:
    case plan::Action::NONE:  // refused when the plan was loaded
      break;
  }
  return command.action_as_Commit();
}

absl::Status Executor::Step(const RankBatch& now, const RankBatch* next,
                            const std::atomic<bool>* interrupt) {
  committed_ = false;
  broken_guard_.reset();
  rows_ = now.rows;
  absl::Status status = CatchExceptions([&] {
    LOCKSTEP_RETURN_IF_ERROR(communicator_.Prepare(lanes_));
    LOCKSTEP_RETURN_IF_ERROR(Start(now));
    LOCKSTEP_RETURN_IF_ERROR(RunCommands(interrupt));
    return Finish(next);
  });
  if (status.ok()) return status;
  communicator_.Abort();
  while (!loops_.empty()) LeaveLoop();
  for (; !paused_.empty(); paused_.pop_front()) {
    for (Allocation& buffer : paused_.front().carried) allocator_.Free(buffer);
  }
  DropSends();
  return status;
}

void Executor::Release() {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i].block >= 0 && holders_[i] == Holder::kStep) allocator_.Free(buffers_[i]);
  }
}

absl::Status Executor::Start(const RankBatch& now) {
  Release();
  LOCKSTEP_RETURN_IF_ERROR(sizes_.Bind(now.batch.symbols(), now.rows));
  if (device_.asynchronous()) LOCKSTEP_RETURN_IF_ERROR(stage_.Reserve(program_, sizes_));
  for (const plan::Input* input : *program_.inputs()) {
    LOCKSTEP_RETURN_IF_ERROR(
        Run(Allocate{input->buffer(), program_.buffers()->Get(input->buffer())->bytes()}));
  }
  LOCKSTEP_RETURN_IF_ERROR(stage_.Fill(now, buffers_));
  if (now.check_copy) LOCKSTEP_RETURN_IF_ERROR(now.check_copy());
  return device_.Zero(device_faults_.data, device_faults_.bytes);
}

absl::Status Executor::RunCommand(uint32_t index) {
  return std::visit([this](const auto& instruction) { return Run(instruction); },
                    instructions_[index]);
}

absl::Status Executor::RunTimed(uint32_t index) {
  const Instruction& instruction = instructions_[index];
  if (std::holds_alternative<Allocate>(instruction) || std::holds_alternative<Free>(instruction))
    return RunCommand(index);
  Profile::Event event{index, Profile::Clock::now(), {.calls = 1}};
  LOCKSTEP_RETURN_IF_ERROR(RunCommand(index));
  if (overlaps_) LOCKSTEP_RETURN_IF_ERROR(communicator_.Await(0));
  LOCKSTEP_RETURN_IF_ERROR(device_.Synchronize());
  event.cost.seconds = std::chrono::duration<double>(Profile::Clock::now() - event.start).count();
  if (const auto* call = std::get_if<std::unique_ptr<LibraryCommand>>(&instruction)) {
    event.cost.operations = (*call)->operations();
  } else {
    for (const uint32_t buffer : BuffersOf(*program_.commands()->Get(index)))
      event.cost.bytes += static_cast<double>(buffers_[buffer].bytes);
  }
  profile_->Add(event);
  return absl::OkStatus();
}

absl::Status Executor::RunCommands(const std::atomic<bool>* interrupt) {
  if (profile_) profile_->BeginStep(instructions_.size());
  for (next_ = commands_.first; next_ < commands_.end;) {
    if (interrupt != nullptr && !committed_ && *interrupt)
      return absl::CancelledError("stopped by Ctrl-C");
    const uint32_t i = next_++;
    if (waits_[i]) LOCKSTEP_RETURN_IF_ERROR(communicator_.Await(*waits_[i]));
    absl::Status status = profile_ ? RunTimed(i) : RunCommand(i);
    if (status.ok()) continue;
    const plan::Command& command = *program_.commands()->Get(i);
    if (command.action_type() == plan::Action::Commit) return status;
    // A kernel carries on past a bad value, which may be what led to this.
    if (absl::Status fault = FirstFault(); absl::IsOutOfRange(fault)) return fault;
    if (command.action_type() == plan::Action::Require) return status;
    return {status.code(), AtSource(command.source(), status.message())};
  }
  return absl::OkStatus();
}

absl::Status Executor::Finish(const RankBatch* next) {
  if (overlaps_) LOCKSTEP_RETURN_IF_ERROR(communicator_.Await(0));
  if (!device_.asynchronous() && !guarded_) return absl::OkStatus();
  if (device_.asynchronous() && next != nullptr) LOCKSTEP_RETURN_IF_ERROR(stage_.SendAhead(*next));
  LOCKSTEP_RETURN_IF_ERROR(device_.Synchronize());
  absl::Status verdict = communicator_.Agree(guarded_ ? FirstFault() : absl::OkStatus());
  // This rank's device has done its part, so its states are whole: as before the step, or after it.
  committed_ = verdict.ok();
  return verdict;
}

absl::Status Executor::FirstFault() {
  if (faults_.bytes().empty()) return absl::OkStatus();
  LOCKSTEP_RETURN_IF_ERROR(device_.Download(device_faults_.data, faults_.bytes()));
  return faults_.FirstFault(sizes_);
}

absl::Status Executor::Run(const Allocate& allocate) {
  LOCKSTEP_ASSIGN_OR_RETURN(buffers_[allocate.buffer], allocator_.Allocate(sizes_[allocate.bytes]));
  return absl::OkStatus();
}

absl::Status Executor::Run(const Free& free) {
  allocator_.Free(buffers_[free.buffer]);
  return absl::OkStatus();
}

absl::Status Executor::Run(const Launch& launch) {
  const int64_t work_items = sizes_[launch.work_items];
  if (work_items <= 0) return absl::OkStatus();
  launch_buffers_.clear();
  for (const uint32_t buffer : launch.buffers) launch_buffers_.push_back(buffers_[buffer].data);
  launch_sizes_.clear();
  for (const uint32_t size : launch.sizes) launch_sizes_.push_back(sizes_[size]);
  int64_t* faults = reinterpret_cast<int64_t*>(device_faults_.data) + launch.first_fault_word;
  return device_.Launch({first_kernel_ + launch.kernel, launch_buffers_, launch_sizes_, faults,
                         work_items, sizes_[launch.cost]});
}

absl::Status Executor::Run(const std::unique_ptr<LibraryCommand>& command) {
  LOCKSTEP_RETURN_IF_ERROR(command->Resolve(sizes_, device_));
  return command->Run(buffers_, device_, allocator_);
}

absl::Status Executor::Run(const plan::Copy* copy) {
  const Allocation& from = buffers_[copy->from()];
  const Allocation& to = buffers_[copy->to()];
  if (from.bytes != to.bytes) return WrongSize("a copy");
  return device_.Copy(from.data, to.data, to.bytes);
}

absl::StatusOr<int64_t> Executor::ReadInteger(uint32_t buffer) {
  int64_t value = 0;
  if (std::cmp_less(buffers_[buffer].bytes, sizeof(value))) return WrongSize("an integer");
  LOCKSTEP_RETURN_IF_ERROR(
      device_.Download(buffers_[buffer].data, std::as_writable_bytes(std::span(&value, 1))));
  return value;
}

absl::Status Executor::Run(const plan::ReadSize* read) {
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t value, ReadInteger(read->buffer()));
  return sizes_.SetDataSymbol(read->symbol(), value);
}

// Every rank sees the same value, so all leave here and none is left waiting.
absl::Status Executor::Run(const plan::Guard* guard) {
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t value, ReadInteger(guard->buffer()));
  if (value == guard->expected()) return absl::OkStatus();
  broken_guard_ = {guard->number(), value, program_.commands()->Get(next_ - 1)->source()};
  next_ = commands_.end;
  while (!loops_.empty()) LeaveLoop();
  return FinishAllSends();
}

absl::Status Executor::Run(const plan::Require* require) {
  return sizes_.Require(*require->condition());
}

absl::Status Executor::Run(const plan::Commit* commit) {
  LOCKSTEP_RETURN_IF_ERROR(FinishAllSends());
  LOCKSTEP_RETURN_IF_ERROR(communicator_.Agree(guarded_ ? absl::OkStatus() : FirstFault()));
  committed_ = true;
  return absl::OkStatus();
}

absl::Status Executor::Run(const plan::Assign* assign) {
  const Allocation& cost = buffers_[assign->cost()];
  const Allocation& count = buffers_[assign->count()];
  const Allocation& out = buffers_[assign->out()];
  const std::array shape = {sizes_[assign->rows()], sizes_[assign->targets()],
                            sizes_[assign->queries()]};
  const auto holds = [&](const Allocation& buffer, int64_t width, size_t axes) {
    return DenseBytes(width, std::span(shape).first(axes)).value_or(INT64_MAX) <= buffer.bytes;
  };
  if (!holds(cost, sizeof(float), 3) || !holds(count, sizeof(int64_t), 1) ||
      !holds(out, sizeof(int64_t), 2)) {
    return WrongSize("an assignment");
  }
  // If the rows are this rank's part of the batch, messages count them as the batch does.
  const int64_t first_row = shape[0] == rows_.count ? rows_.first : 0;
  return device_.Assign(
      {reinterpret_cast<const float*>(cost.data), reinterpret_cast<const int64_t*>(count.data),
       reinterpret_cast<int64_t*>(out.data), shape[0], shape[1], shape[2], first_row});
}

}  // namespace lockstep::runtime
