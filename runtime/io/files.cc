#include "runtime/io/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>

#include "runtime/base/hash.h"
#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;

constexpr size_t kWriteBufferBytes = size_t{1} << 18;
constexpr size_t kHashChunkBytes = size_t{4} << 20;
constexpr std::string_view kTemporaryPrefix = ".lockstep-";
constexpr std::string_view kTemporarySuffix = ".partial";

fs::path FolderOf(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : fs::path(".");
}

// Opens a hidden file that did not exist, or leaves the cause in errno. Unlike mkstemp, it gives
// the file the permissions that the user's umask asks for.
Descriptor OpenTemporary(const fs::path& folder, fs::path& chosen) {
  for (int attempt = 0;; ++attempt) {
    chosen = folder / TemporaryName(absl::StrCat(getpid(), "-", attempt));
    const int number = open(chosen.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (number >= 0 || errno != EEXIST) return Descriptor(number);
  }
}

FileStamp StampOf(const struct stat& facts) {
  return {facts.st_dev, facts.st_ino, facts.st_size, {facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec}};
}

}  // namespace

std::optional<FileStamp> FileStamp::Of(const fs::path& path) {
  struct stat facts{};
  if (stat(path.c_str(), &facts) != 0) return std::nullopt;
  return StampOf(facts);
}

absl::Status FileChanged(const fs::path& path) {
  return absl::DataLossError(
      absl::StrCat(path.string(),
                   " changed or became unreadable while it was in use; put it back and try again"));
}

absl::Status FileError(std::string_view verb, const fs::path& path) {
  const int number = errno;
  return absl::ErrnoToStatus(number, absl::StrCat("cannot ", verb, " ", path.string()));
}

Descriptor::~Descriptor() {
  if (is_open()) close(number_);
}

absl::Status Descriptor::Write(std::span<const std::byte> bytes, const fs::path& path) const {
  while (!bytes.empty()) {
    const ssize_t written = write(number_, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes = bytes.subspan(written);
    } else if (errno != EINTR) {
      return FileError("write", path);
    }
  }
  return absl::OkStatus();
}

void MappedFile::Unmap::operator()(std::byte* data) const { munmap(data, size); }

absl::StatusOr<MappedFile> MappedFile::Open(const fs::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer before we could refuse it.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.is_open()) return FileError("read", path);
  LOCKSTEP_ASSIGN_OR_RETURN(MappedFile mapping, Map(file, path));
  mapping.guard_ = MappingGuard(mapping.bytes());
  return mapping;
}

absl::StatusOr<MappedFile> MappedFile::Map(const Descriptor& file, const fs::path& path) {
  struct stat facts{};
  if (fstat(file.number(), &facts) != 0) return FileError("read", path);
  if (!S_ISREG(facts.st_mode)) {
    return Invalid("cannot read ", path.string(), ": it is ",
                   S_ISDIR(facts.st_mode) ? "a folder" : "not a regular file");
  }
  if (facts.st_size == 0) return MappedFile(nullptr, path, StampOf(facts));
  void* data = mmap(nullptr, facts.st_size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (data == MAP_FAILED) return FileError("map", path);
  return MappedFile(static_cast<std::byte*>(data), path, StampOf(facts));
}

absl::Status MappedFile::CheckUnchanged() const {
  const std::optional<FileStamp> now = FileStamp::Of(path_);
  const bool rewritten = now && now->SameFile(stamp_) && *now != stamp_;
  return rewritten || faulted() ? FileChanged(path_) : absl::OkStatus();
}

void MappedFile::Evict(std::span<const std::byte> part) const {
  const std::span<const std::byte> all = bytes();
  const std::less<> before;
  if (part.empty() || before(part.data(), all.data()) ||
      before(all.data() + all.size(), part.data() + part.size())) {
    return;
  }
  const size_t offset = part.data() - all.data();
  const size_t into_page = offset % sysconf(_SC_PAGESIZE);
  madvise(data_.get() + (offset - into_page), part.size() + into_page, MADV_DONTNEED);
}

uint64_t MappedFile::HashAndEvict(std::span<const std::byte> part) const {
  Checksum checksum;
  while (!part.empty()) {
    const std::span<const std::byte> chunk = part.first(std::min(part.size(), kHashChunkBytes));
    checksum.Add(chunk);
    Evict(chunk);
    part = part.subspan(chunk.size());
  }
  return checksum.value();
}

absl::StatusOr<AtomicFile> AtomicFile::Create(const fs::path& path) {
  std::error_code ignored;
  if (const fs::file_status old = fs::status(path, ignored);
      fs::exists(old) && !fs::is_regular_file(old)) {
    // Renaming would replace a device or a pipe, not write to it.
    return Invalid("cannot write ", path.string(), ": it is ",
                   fs::is_directory(old) ? "a folder" : "not a regular file");
  }
  AtomicFile file(path);
  file.pending_.reserve(kWriteBufferBytes);  // so that memory runs out before there is a file
  file.file_ = OpenTemporary(FolderOf(path), file.temporary_);
  if (!file.file_.is_open()) return FileError("write", path);
  return file;
}

AtomicFile::~AtomicFile() {
  if (file_.is_open()) unlink(temporary_.c_str());
}

absl::Status AtomicFile::Append(std::span<const std::byte> bytes) {
  if (pending_.size() + bytes.size() > kWriteBufferBytes) LOCKSTEP_RETURN_IF_ERROR(Flush());
  if (bytes.size() > kWriteBufferBytes) return file_.Write(bytes, path_);
  pending_ += AsText(bytes);
  return absl::OkStatus();
}

absl::Status AtomicFile::Flush() {
  LOCKSTEP_RETURN_IF_ERROR(file_.Write(AsBytes(pending_), path_));
  pending_.clear();
  return absl::OkStatus();
}

absl::Status AtomicFile::Commit() {
  LOCKSTEP_RETURN_IF_ERROR(Flush());
  if (fsync(file_.number()) != 0) return FileError("write", path_);
  LOCKSTEP_RETURN_IF_ERROR(RenameDurably(temporary_, path_));
  file_ = Descriptor();
  return absl::OkStatus();
}

absl::Status WriteFileAtomically(const fs::path& path, std::string_view contents) {
  LOCKSTEP_ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(path));
  LOCKSTEP_RETURN_IF_ERROR(file.Append(AsBytes(contents)));
  return file.Commit();
}

absl::StatusOr<Descriptor> CreateScratchFile(const fs::path& folder) {
  fs::path name;
  Descriptor file = OpenTemporary(folder, name);
  if (!file.is_open()) return FileError("write in", folder);
  unlink(name.c_str());
  return file;
}

absl::StatusOr<std::vector<fs::path>> ListFolder(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read " + folder.string());
  std::ranges::sort(paths);
  return paths;
}

void SyncFolder(const fs::path& folder) {
  const Descriptor handle(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (handle.is_open()) fsync(handle.number());
}

absl::Status RenameDurably(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) return FileError("write", to);
  SyncFolder(FolderOf(to));
  return absl::OkStatus();
}

std::string TemporaryName(std::string_view tag) {
  return absl::StrCat(kTemporaryPrefix, tag, kTemporarySuffix);
}

void RemoveTemporaries(const fs::path& folder) {
  for (const fs::path& path : ListFolder(folder).value_or(std::vector<fs::path>())) {
    const std::string name = path.filename().string();
    std::error_code ignored;
    if (name.starts_with(kTemporaryPrefix) && name.ends_with(kTemporarySuffix)) {
      fs::remove_all(path, ignored);
    }
  }
}

}  // namespace lockstep::runtime
