#include "runtime/io/line_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;

// A writer that was just killed keeps its lock until the kernel has torn it down.
constexpr int kLockTries = 40;
constexpr std::chrono::milliseconds kLockPause(50);

// Some cluster file systems have no locks. Refusing those would help nobody.
bool TryLock(const Descriptor& file) {
  return flock(file.number(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

}  // namespace

absl::StatusOr<LineFile> LineFile::Create(const fs::path& path) { return OpenLocked(path, O_EXCL); }

absl::StatusOr<LineFile> LineFile::Open(const fs::path& path) { return OpenLocked(path, 0); }

absl::StatusOr<LineFile> LineFile::OpenLocked(const fs::path& path, int flags) {
  for (int tries = 0; tries < kLockTries; ++tries) {
    Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | flags, 0666));
    if (!file.is_open()) return FileError("write", path);
    const bool locked = TryLock(file);
    struct stat facts{};
    if (fstat(file.number(), &facts) != 0) return FileError("write", path);
    if (!S_ISREG(facts.st_mode)) {
      return Invalid("cannot write ", path.string(), ": it is not a regular file");
    }
    // The last writer may have removed the file before it let go.
    if (locked && facts.st_nlink > 0) return LineFile(path, std::move(file), facts.st_size);
    if ((flags & O_EXCL) != 0) break;
    std::this_thread::sleep_for(kLockPause);
  }
  return absl::UnavailableError(absl::StrCat("another process is writing ", path.string()));
}

absl::Status LineFile::Append(std::string line) {
  line += '\n';
  absl::Status status = file_.Write(AsBytes(line), path_);
  if (status.ok()) {
    size_ += std::ssize(line);
  } else {
    LOCKSTEP_RETURN_IF_ERROR(Truncate(size_));  // A full disk may have taken a part.
  }
  return status;
}

absl::Status LineFile::Truncate(int64_t bytes) {
  if (ftruncate(file_.number(), bytes) != 0) return FileError("write", path_);
  size_ = bytes;
  return absl::OkStatus();
}

absl::Status LineFile::Sync() const {
  return fdatasync(file_.number()) == 0 ? absl::OkStatus() : FileError("write", path_);
}

}  // namespace lockstep::runtime
