#include "runtime/train/checkpointer.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/rescue.h"
#include "runtime/checkpoint/store.h"
#include "runtime/distributed/job/facts.h"
#include "runtime/io/files.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// When nobody can say whether the others have finished writing, they get this long, and this many
// times as long as the first process took.
constexpr Seconds kLeastWait{10};
constexpr double kSlowestWriter = 10;

absl::Status CopyDurably(const fs::path& from, const fs::path& to) {
  constexpr size_t kChunkBytes = size_t{4} << 20;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto source, MappedFile::Open(from));
  LOCKSTEP_ASSIGN_OR_RETURN(auto copy, AtomicFile::Create(to));
  for (std::span<const std::byte> rest = source.bytes(); !rest.empty();) {
    const std::span<const std::byte> chunk = rest.first(std::min(kChunkBytes, rest.size()));
    LOCKSTEP_RETURN_IF_ERROR(copy.Append(chunk));
    source.Evict(chunk);
    rest = rest.subspan(chunk.size());
  }
  return copy.Commit();
}

// A checkpoint takes the place of the whole folder.
absl::Status CheckReplaceable(const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(fs::symlink_status(path, ignored))) return absl::OkStatus();
  const bool other = KindOfFolder(path) != FolderKind::kOnlyParts;
  if (!other && !fs::equivalent(path, ".", ignored)) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat(
      other ? "something else is there, which would be lost" : "it is the working folder",
      "; a checkpoint needs a folder of its own, such as ",
      ((fs::is_directory(path, ignored) ? path : path.parent_path()) / "checkpoint").string()));
}

}  // namespace

// One checkpoint's search for a place. Place 0 is where it belongs, and the rescue folders follow.
class Checkpointer::Attempt {
 public:
  Attempt(const Checkpointer& owner, const SaveRequest& request)
      : owner_(owner), request_(request), parts_(CountParts(owner.session_, owner.id_)) {}

  absl::Status WriteParts() {
    return TryPlaces([&]() -> absl::Status {
      LOCKSTEP_ASSIGN_OR_RETURN(const fs::path draft, MakeDraft());
      absl::Status status =
          WriteOwnParts(owner_.session_, draft, {owner_.run_, request_.step, request_.data},
                        owner_.id_, request_.amendments);
      // The next place may be on the same disk.
      if (std::error_code ignored; !status.ok() && !owner_.needs_all_processes())
        fs::remove_all(draft, ignored);
      return status;
    });
  }

  void AwaitParts(Seconds patience) const {
    const Clock::time_point began = Clock::now();
    for (int part = 0; part < parts_; ++part) {
      while (!FindPart(part) && Clock::now() - began < patience)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  // `written` tells whether every process has written its parts.
  absl::StatusOr<SavedCheckpoint> Publish(absl::Status written) {
    SavedCheckpoint saved;
    if (first()) {
      if (written.ok()) written = TryPlaces([&] { return Assemble(); });
      RemoveDrafts();
    }
    LOCKSTEP_RETURN_IF_ERROR(written);
    if (!first()) return saved;
    saved.path = PathAt(place_);
    saved.failure = failure_;
    if (place_ > 0) saved.rescue_folder = RescueFolderAt(place_);
    return saved;
  }

 private:
  [[nodiscard]] bool first() const { return owner_.job_.process() == 0; }
  [[nodiscard]] size_t places() const { return 1 + owner_.rescue_folders_.size(); }
  [[nodiscard]] const fs::path& RescueFolderAt(size_t place) const {
    return owner_.rescue_folders_[place - 1];
  }
  [[nodiscard]] fs::path PathAt(size_t place) const {
    return place == 0 ? request_.path : RescueFolderAt(place) / request_.rescue_name;
  }
  [[nodiscard]] fs::path DraftAt(size_t place) const {
    return PathAt(place).parent_path() /
           TemporaryName(absl::StrCat(owner_.run_, "-", request_.step));
  }

  // Stays at the place where `action` worked.
  absl::Status TryPlaces(absl::FunctionRef<absl::Status()> action) {
    for (; place_ < places(); ++place_) {
      const absl::Status status = CatchExceptions(action);
      if (status.ok()) return absl::OkStatus();
      failure_.Update(status);
    }
    return failure_;
  }

  [[nodiscard]] absl::StatusOr<fs::path> MakeDraft() const {
    if (place_ > 0) {
      LOCKSTEP_RETURN_IF_ERROR(MakeRescueFolder(RescueFolderAt(place_)));
    } else if (first() && request_.check_path) {
      LOCKSTEP_RETURN_IF_ERROR(request_.check_path());
    }
    fs::path draft = DraftAt(place_);
    std::error_code error;
    fs::create_directories(draft, error);
    if (error)
      return Invalid("cannot write in ", draft.parent_path().string(), ": ", error.message());
    return draft;
  }

  [[nodiscard]] std::optional<fs::path> FindPart(int part) const {
    for (size_t place = 0; place < places(); ++place) {
      fs::path path = DraftAt(place) / PartName(part);
      if (std::error_code ignored; fs::exists(path, ignored)) return path;
    }
    return std::nullopt;
  }

  [[nodiscard]] absl::Status Assemble() const {
    LOCKSTEP_ASSIGN_OR_RETURN(const fs::path draft, MakeDraft());
    for (int part = 0; part < parts_; ++part) {
      const fs::path path = draft / PartName(part);
      if (std::error_code ignored; fs::exists(path, ignored)) continue;
      const std::optional<fs::path> elsewhere = FindPart(part);
      if (!elsewhere) {
        return absl::DataLossError(absl::StrCat(
            "the part of device ", part, " did not reach ", draft.parent_path().string(),
            "; it must be on a file system that all the processes share"));
      }
      LOCKSTEP_RETURN_IF_ERROR(CopyDurably(*elsewhere, path));
    }
    if (place_ == 0 && request_.before_publishing)
      LOCKSTEP_RETURN_IF_ERROR(request_.before_publishing());
    SyncFolder(draft.parent_path() / "..");
    return PublishDraft(draft, PathAt(place_));
  }

  void RemoveDrafts() const {
    std::error_code ignored;
    for (size_t place = 0; place < places(); ++place) {
      // To list a folder takes memory, and a want of that may be why the draft is empty.
      if (!fs::remove(DraftAt(place), ignored)) fs::remove_all(DraftAt(place), ignored);
      if (place == 0) continue;
      // These go only if they are empty.
      rmdir(DraftAt(place).parent_path().c_str());
      rmdir(RescueFolderAt(place).c_str());
    }
  }

  const Checkpointer& owner_;
  const SaveRequest& request_;
  const int parts_;
  size_t place_ = 0;
  absl::Status failure_;  // of the first place, if that is behind
};

absl::StatusOr<Checkpointer> Checkpointer::Create(Job& job, Session& session, PlanId id) {
  std::random_device random;
  LOCKSTEP_ASSIGN_OR_RETURN(auto names, job.Share(absl::StrFormat("%08x%08x", random(), random())));
  return Checkpointer(job, session, id, std::move(names[0]));
}

Checkpointer::Checkpointer(Job& job, Session& session, PlanId id, std::string run)
    : job_(job),
      session_(session),
      id_(id),
      run_(std::move(run)),
      rescue_folders_(RescueFolders(run_)) {}

bool Checkpointer::needs_all_processes() const {
  return job_.processes() > 1 && NeedsAllProcesses(session_.program(id_));
}

absl::StatusOr<SavedCheckpoint> Checkpointer::Save(const SaveRequest& request) {
  if (job_.process() != 0 && !needs_all_processes()) return SavedCheckpoint();
  Attempt attempt(*this, request);
  const absl::Status written = attempt.WriteParts();
  if (!needs_all_processes()) return attempt.Publish(written);

  const Job::Patience patience(job_);
  absl::StatusOr<SavedCheckpoint> saved = attempt.Publish(Agree(job_, written));
  LOCKSTEP_RETURN_IF_ERROR(Agree(job_, saved.status()));
  return saved;
}

absl::StatusOr<SavedCheckpoint> Checkpointer::SaveAfterLeaving(
    const SaveRequest& request, absl::FunctionRef<bool()> await_others) {
  Attempt attempt(*this, request);
  const Clock::time_point began = Clock::now();
  const absl::Status written = attempt.WriteParts();
  const Seconds took = Clock::now() - began;
  if (job_.process() == 0 && needs_all_processes() && !await_others())
    attempt.AwaitParts(kLeastWait + kSlowestWriter * took);
  return attempt.Publish(written);
}

absl::Status SaveCheckpoint(Session& session, PlanId id, Job& job, const fs::path& path,
                            const Amendments& amendments) {
  LOCKSTEP_RETURN_IF_ERROR(session.CheckStatesIntact());
  const std::string context = "cannot save " + path.string();
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::absolute(path), error);
  if (error) target = path;  // The write will fail, and say why.
  if (!target.has_filename()) target = target.parent_path();
  LOCKSTEP_RETURN_IF_ERROR(WithContext(
      context, Agree(job, job.process() == 0 ? CheckReplaceable(target) : absl::OkStatus())));

  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t step, session.CountSteps(id));
  LOCKSTEP_ASSIGN_OR_RETURN(Checkpointer checkpointer, Checkpointer::Create(job, session, id));
  const Job::Patience patience(job);
  const absl::StatusOr<SavedCheckpoint> saved = checkpointer.Save({.step = step,
                                                                   .data = {.sources = {{}}},
                                                                   .path = target,
                                                                   .rescue_name = "checkpoint",
                                                                   .amendments = amendments});
  absl::Status status = saved.status();
  if (saved.ok() && saved->rescue_folder) {
    status = {saved->failure.code(),
              absl::StrCat(saved->failure.message(), "\nnote: the checkpoint is in ",
                           saved->path.string(), " instead")};
  }
  return WithContext(context, Agree(job, status));
}

}  // namespace lockstep::runtime
