// A text file that grows by whole lines, so that others can follow it. It has one writer: whoever
// has it open holds a lock, which ends with the process however that dies.

#ifndef RUNTIME_IO_LINE_FILE_H_
#define RUNTIME_IO_LINE_FILE_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/io/files.h"

namespace lockstep::runtime {

class LineFile {
 public:
  // Both fail with kUnavailable if the file has a writer. Create also fails if it exists, and Open
  // then keeps what it holds.
  static absl::StatusOr<LineFile> Create(const std::filesystem::path& path);
  static absl::StatusOr<LineFile> Open(const std::filesystem::path& path);

  // Adds the line and a newline, or nothing.
  absl::Status Append(std::string line);

  // The mapping must be gone before Truncate.
  [[nodiscard]] absl::StatusOr<MappedFile> Map() const { return MappedFile::Map(file_, path_); }
  absl::Status Truncate(int64_t bytes);

  // Waits until the lines are on the disk.
  [[nodiscard]] absl::Status Sync() const;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }

 private:
  LineFile(std::filesystem::path path, Descriptor file, int64_t size)
      : path_(std::move(path)), file_(std::move(file)), size_(size) {}

  static absl::StatusOr<LineFile> OpenLocked(const std::filesystem::path& path, int flags);

  std::filesystem::path path_;
  Descriptor file_;
  int64_t size_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_IO_LINE_FILE_H_
