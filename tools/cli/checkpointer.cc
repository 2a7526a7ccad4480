#include "tools/cli/checkpointer.h"

#include <unistd.h>

#include <chrono>
#include <iostream>
#include <random>
#include <thread>
#include "absl/strings/str_format.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/rescue.h"
#include "runtime/checkpoint/states.h"
#include "runtime/job/facts.h"
#include "tools/cli/errors.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using runtime::Checkpoint;
using runtime::Seconds;
using runtime::WithContext;

// When nobody can say whether the others have finished writing, they get this long, and this many
// times as long as the first process took.
constexpr Seconds kLeastWait{10};
constexpr double kSlowestWriter = 10;

absl::Status CopyDurably(const fs::path& from, const fs::path& to) {
  constexpr size_t kChunkBytes = size_t{4} << 20;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto source, runtime::MappedFile::Open(from));
  LOCKSTEP_ASSIGN_OR_RETURN(auto copy, runtime::AtomicFile::Create(to));
  for (std::span<const std::byte> rest = source.bytes(); !rest.empty();) {
    const std::span<const std::byte> chunk = rest.first(std::min(kChunkBytes, rest.size()));
    LOCKSTEP_RETURN_IF_ERROR(copy.Append(chunk));
    source.Evict(chunk);
    rest = rest.subspan(chunk.size());
  }
  return copy.Commit();
}

absl::Status CannotSave(int64_t step, const absl::Status& cause) {
  return WithContext(absl::StrCat("cannot save the checkpoint of step ", step), cause);
}

}  // namespace

absl::StatusOr<Checkpointer> Checkpointer::Create(runtime::Job& job, runtime::Session& session,
                                                  const fs::path& out, ResultsFolder* folder) {
  std::random_device random;
  LOCKSTEP_ASSIGN_OR_RETURN(auto names, job.Share(absl::StrFormat("%08x%08x", random(), random())));
  return Checkpointer(job, session, out, folder, std::move(names[0]));
}

Checkpointer::Checkpointer(runtime::Job& job, runtime::Session& session, const fs::path& out,
                           ResultsFolder* folder, std::string run)
    : job_(job),
      session_(session),
      folder_(folder),
      run_(std::move(run)),
      places_(runtime::RescueFolders(run_)),
      had_store_(runtime::FileStamp::Of(out / ResultsFolder::kCheckpoints).has_value()) {
  places_.insert(places_.begin(), out);
}

bool Checkpointer::needs_all_processes() const {
  return job_.processes() > 1 && runtime::NeedsAllProcesses(session_.program());
}

std::optional<fs::path> Checkpointer::rescued_in() const {
  if (saved_in_ == 0) return std::nullopt;
  return places_[saved_in_];
}

runtime::CheckpointStore Checkpointer::StoreAt(size_t place) const {
  return runtime::CheckpointStore(places_[place] / ResultsFolder::kCheckpoints);
}

absl::Status Checkpointer::Resume(Feed& feed, bool new_data) {
  const runtime::CheckpointStore store = StoreAt(0);
  std::vector<int64_t> steps;
  if (folder_ != nullptr) {
    LOCKSTEP_ASSIGN_OR_RETURN(steps, store.Steps());
  }
  for (size_t next = 0; saved_ == 0; ++next) {
    const int64_t own = next < steps.size() ? steps[next] : 0;
    LOCKSTEP_ASSIGN_OR_RETURN(const auto chosen, job_.ShareWords({&own, 1}));
    const int64_t step = chosen[0][0];
    if (step == 0) break;
    const std::string path = store.PathOf(step);
    const absl::StatusOr<Checkpoint> checkpoint = runtime::OpenVerified(job_, path);
    if (absl::IsDataLoss(checkpoint.status())) {
      damaged_.emplace_back(step, checkpoint.status());
      continue;
    }
    LOCKSTEP_RETURN_IF_ERROR(checkpoint.status());
    const std::string context = "cannot resume from " + path;
    if (checkpoint->manifest().step != step)
      return runtime::Invalid(context, ": it holds step ", checkpoint->manifest().step);
    const auto warnings = runtime::Restore(session_, *checkpoint);
    if (!warnings.ok()) return WithContext(context, warnings.status());
    LOCKSTEP_RETURN_IF_ERROR(
        WithContext(context, feed.Resume(checkpoint->manifest().data, new_data)));
    for (size_t i = 0; folder_ != nullptr && i < warnings->size(); ++i)
      PrintWarning(absl::StrCat(path, ": ", (*warnings)[i]));
    resumed_ = checkpoint->manifest();
    saved_ = step;
  }
  if (saved_ > 0 || damaged_.empty()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("every checkpoint is damaged: ", damaged_[0].second.message(),
                   "\nnote: to start afresh, choose another --out"));
}

absl::Status Checkpointer::Rewind(int64_t last_step) {
  if (folder_ == nullptr) return absl::OkStatus();
  LOCKSTEP_RETURN_IF_ERROR(folder_->CheckResumable(resumed_ ? &*resumed_ : nullptr, last_step));
  runtime::RemoveTemporaries(StoreAt(0).folder());
  for (const auto& [step, damage] : damaged_) {
    LOCKSTEP_ASSIGN_OR_RETURN(const fs::path aside, StoreAt(0).SetAside(step));
    PrintWarning(absl::StrCat(damage.message(), "; it is now in ", aside.string(),
                              ", and the run goes on from step ", saved_));
  }
  LOCKSTEP_RETURN_IF_ERROR(folder_->RewindTo(saved_));
  if (!resumed_) {
    std::cerr << "There is no checkpoint, so the run starts afresh\n";
  } else {
    std::cerr << absl::StrCat("Resuming after step ", saved_,
                              resumed_->data.mendable ? ", with the later data as it is now" : "",
                              "\n");
  }
  return absl::OkStatus();
}

std::string Checkpointer::DraftName(int64_t step) const { return absl::StrCat(run_, "-", step); }

absl::StatusOr<fs::path> Checkpointer::MakeDraft(size_t place, int64_t step) const {
  if (place > 0) {
    LOCKSTEP_RETURN_IF_ERROR(runtime::MakeRescueFolder(places_[place]));
  } else if (folder_ != nullptr) {
    LOCKSTEP_RETURN_IF_ERROR(folder_->CheckHeld());
  }
  return StoreAt(place).Draft(DraftName(step));
}

std::optional<fs::path> Checkpointer::FindPart(int64_t step, int part) const {
  for (size_t place = 0; place < places_.size(); ++place) {
    fs::path path = StoreAt(place).DraftPath(DraftName(step)) / runtime::PartName(part);
    if (std::error_code ignored; fs::exists(path, ignored)) return path;
  }
  return std::nullopt;
}

// Leaves `attempt` at the place where `action` worked.
absl::Status Checkpointer::TryPlaces(Attempt& attempt,
                                     absl::FunctionRef<absl::Status(size_t)> action) const {
  for (; attempt.place < places_.size(); ++attempt.place) {
    const absl::Status status = runtime::CatchExceptions([&] { return action(attempt.place); });
    if (status.ok()) return absl::OkStatus();
    attempt.failure.Update(status);
  }
  return attempt.failure;
}

absl::Status Checkpointer::WriteParts(int64_t step, const runtime::DataPosition& data,
                                      Attempt& attempt) {
  return TryPlaces(attempt, [&](size_t place) -> absl::Status {
    LOCKSTEP_ASSIGN_OR_RETURN(const fs::path draft, MakeDraft(place, step));
    absl::Status status = runtime::WriteOwnParts(session_, draft, {run_, step, data});
    // The next place may be on the same disk.
    if (std::error_code ignored; !status.ok() && !needs_all_processes())
      fs::remove_all(draft, ignored);
    return status;
  });
}

void Checkpointer::AwaitParts(int64_t step, Seconds patience) const {
  const Clock::time_point began = Clock::now();
  for (int part = 0; part < runtime::CountParts(session_); ++part) {
    while (!FindPart(step, part) && Clock::now() - began < patience)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

absl::Status Checkpointer::Assemble(size_t place, int64_t step) const {
  LOCKSTEP_ASSIGN_OR_RETURN(const fs::path draft, MakeDraft(place, step));
  const int parts = runtime::CountParts(session_);
  for (int part = 0; part < parts; ++part) {
    const fs::path path = draft / runtime::PartName(part);
    if (std::error_code ignored; fs::exists(path, ignored)) continue;
    const std::optional<fs::path> elsewhere = FindPart(step, part);
    if (!elsewhere) break;  // Publish will say so.
    LOCKSTEP_RETURN_IF_ERROR(CopyDurably(*elsewhere, path));
  }
  // The metrics go first, so that no checkpoint is ever ahead of them.
  if (place == 0) LOCKSTEP_RETURN_IF_ERROR(folder_->Sync());
  return StoreAt(place).Publish(DraftName(step), step, parts);
}

void Checkpointer::RemoveDrafts(int64_t step) const {
  std::error_code ignored;
  for (size_t place = 0; place < places_.size(); ++place) {
    fs::remove_all(StoreAt(place).DraftPath(DraftName(step)), ignored);
    // These go only if they are empty.
    if (place > 0 || !had_store_) rmdir(StoreAt(place).folder().c_str());
    if (place > 0) rmdir(places_[place].c_str());
  }
}

absl::Status Checkpointer::Publish(int64_t step, absl::Status written, Attempt attempt) {
  if (folder_ == nullptr) return written;
  if (written.ok())
    written = TryPlaces(attempt, [&](size_t place) { return Assemble(place, step); });
  RemoveDrafts(step);
  LOCKSTEP_RETURN_IF_ERROR(written);
  saved_ = step;
  saved_in_ = attempt.place;
  if (saved_in_ > 0) {
    PrintWarning(absl::StrCat(CannotSave(step, attempt.failure).message(), "; it is in ",
                              saved_path().string(), " instead"));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Save(int64_t step, const runtime::DataPosition& data) {
  if (step == saved_ || (folder_ == nullptr && !needs_all_processes())) return absl::OkStatus();
  Attempt attempt;
  const absl::Status written = WriteParts(step, data, attempt);
  if (!needs_all_processes()) return CannotSave(step, Publish(step, written, attempt));

  const runtime::Job::Patience patience(job_);
  job_.set_interruptible(false);
  const absl::Status published = Publish(step, runtime::Agree(job_, written), attempt);
  LOCKSTEP_RETURN_IF_ERROR(CannotSave(step, runtime::Agree(job_, published)));
  saved_ = step;
  return absl::OkStatus();
}

absl::Status Checkpointer::SaveAfterLeaving(int64_t step, const runtime::DataPosition& data,
                                            bool recorded, absl::FunctionRef<bool()> await_others) {
  if (step == saved_ && !data.mendable) return absl::OkStatus();
  Attempt attempt;
  if (!recorded) attempt = {1, absl::DataLossError("the metrics lack that step")};
  const Clock::time_point began = Clock::now();
  const absl::Status written = WriteParts(step, data, attempt);
  const Seconds took = Clock::now() - began;
  if (folder_ != nullptr && needs_all_processes() && !await_others())
    AwaitParts(step, kLeastWait + kSlowestWriter * took);
  return CannotSave(step, Publish(step, written, attempt));
}

}  // namespace lockstep::cli
