// Reading files through a mapping, and writing them so that they appear whole or not at all.
//
// Every error message here names the file.

#ifndef RUNTIME_IO_FILES_H_
#define RUNTIME_IO_FILES_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/io/mapping_guard.h"

namespace lockstep::runtime {

inline std::span<const std::byte> AsBytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

inline std::string_view AsText(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// "cannot <verb> <path>: <what errno says>"
absl::Status FileError(std::string_view verb, const std::filesystem::path& path);

// Which file a path leads to, and when that was last written.
struct FileStamp {
  // Nothing if there is no such file.
  static std::optional<FileStamp> Of(const std::filesystem::path& path);

  [[nodiscard]] bool SameFile(const FileStamp& other) const {
    return device == other.device && inode == other.inode;
  }
  bool operator==(const FileStamp&) const = default;

  uint64_t device = 0;
  uint64_t inode = 0;
  int64_t bytes = 0;
  std::pair<int64_t, int64_t> written;  // seconds and nanoseconds
};

// The error for a file that another program wrote to while it was being read.
absl::Status FileChanged(const std::filesystem::path& path);

// Owns a file descriptor, or nothing if it is negative.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] bool is_open() const { return number_ >= 0; }

  // Writes all the bytes. `path` is for the message.
  [[nodiscard]] absl::Status Write(std::span<const std::byte> bytes,
                                   const std::filesystem::path& path) const;

 private:
  int number_;
};

// A whole file, mapped read-only. Its bytes keep their address when this object moves.
//
// The bytes follow the file if another program writes to it. Those of a file from Open are under a
// MappingGuard.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);
  static absl::StatusOr<MappedFile> Map(const Descriptor& file, const std::filesystem::path& path);

  [[nodiscard]] std::span<const std::byte> bytes() const {
    return {data_.get(), data_.get_deleter().size};
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  // From when it was mapped.
  [[nodiscard]] const FileStamp& stamp() const { return stamp_; }
  // Whether zeros have been read in place of bytes that the file had lost.
  [[nodiscard]] bool faulted() const { return guard_.faulted(); }

  // Fails if the bytes that have been read so far may not be those that were mapped. Removing the
  // file, or renaming another over it, does no harm.
  [[nodiscard]] absl::Status CheckUnchanged() const;

  // Takes the pages of `part` out of resident memory. They stay readable, and come back when
  // touched. Does nothing if `part` is not in this file.
  void Evict(std::span<const std::byte> part) const;

  // HashOf a part, of which little is resident at a time.
  [[nodiscard]] uint64_t HashAndEvict(std::span<const std::byte> part) const;

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* data) const;
  };

  MappedFile(std::byte* data, std::filesystem::path path, const FileStamp& stamp)
      : data_(data, Unmap{static_cast<size_t>(stamp.bytes)}),
        path_(std::move(path)),
        stamp_(stamp) {}

  std::unique_ptr<std::byte, Unmap> data_;
  std::filesystem::path path_;
  FileStamp stamp_;
  MappingGuard guard_;
};

// A file that takes its name, replacing any other, only when Commit succeeds. Until then it is a
// hidden file in the same folder, which the destructor removes.
class AtomicFile {
 public:
  static absl::StatusOr<AtomicFile> Create(const std::filesystem::path& path);

  AtomicFile(AtomicFile&&) noexcept = default;
  AtomicFile& operator=(AtomicFile&&) = delete;
  ~AtomicFile();

  absl::Status Append(std::span<const std::byte> bytes);
  absl::Status Commit();

 private:
  explicit AtomicFile(std::filesystem::path path) : path_(std::move(path)) {}

  absl::Status Flush();

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  Descriptor file_;  // open for as long as the temporary exists
  std::string pending_;
};

absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents);

// A file in `folder` that has no name, and so vanishes when closed.
absl::StatusOr<Descriptor> CreateScratchFile(const std::filesystem::path& folder);

// The paths in a folder, in order of name.
absl::StatusOr<std::vector<std::filesystem::path>> ListFolder(const std::filesystem::path& folder);

// Makes the names in a folder survive a loss of power, if its file system can.
void SyncFolder(const std::filesystem::path& folder);

// Renames a file or a folder, and syncs the folder that it is then in.
absl::Status RenameDurably(const std::filesystem::path& from, const std::filesystem::path& to);

// A hidden name for a file or folder that is not finished.
std::string TemporaryName(std::string_view tag);

// Removes all with such names, as a process that was killed leaves them.
void RemoveTemporaries(const std::filesystem::path& folder);

}  // namespace lockstep::runtime

#endif  // RUNTIME_IO_FILES_H_
