// Files of named tensors: reading .safetensors and .npz, and writing .safetensors.
//
// A file's headers are not trusted. Once Open succeeds, every view lies inside memory that the
// TensorFile keeps alive, even when it moves, and holds exactly the bytes that its shape calls for.

#ifndef RUNTIME_IO_SAFETENSORS_H_
#define RUNTIME_IO_SAFETENSORS_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/io/files.h"
#include "runtime/io/tensor.h"

namespace lockstep::runtime {

using NameFilter = absl::FunctionRef<bool(const std::string& name)>;

class TensorFile {
 public:
  // Tells the format from the contents. Tensors are mapped where they are stored in our layout,
  // and otherwise decoded into memory.
  static absl::StatusOr<TensorFile> Open(const std::filesystem::path& path);
  // Reads only the tensors that are `used`. Any other may be of any type. It appears as an empty
  // tensor, so that messages can still name it.
  static absl::StatusOr<TensorFile> Open(const std::filesystem::path& path, NameFilter used);

  [[nodiscard]] const TensorMap& tensors() const { return contents_.tensors; }
  [[nodiscard]] const MappedFile& mapping() const { return file_; }

 private:
  TensorFile(MappedFile file, TensorSet contents)
      : file_(std::move(file)), contents_(std::move(contents)) {}

  MappedFile file_;
  TensorSet contents_;
};

// Writes a file whose tensors need not be in memory at once. It appears whole or not at all.
class SafetensorsWriter {
 public:
  struct Entry {
    std::string name;
    plan::DType dtype;
    std::vector<int64_t> shape;
    size_t tag = 0;  // for the caller
  };

  static absl::StatusOr<SafetensorsWriter> Create(const std::filesystem::path& path,
                                                  std::vector<Entry> entries);

  // Puts entries in the order of the file: widest first, so that all are aligned.
  static void Sort(std::vector<Entry>& entries);

  // All that comes before the tensors' bytes, for entries in that order.
  static absl::StatusOr<std::string> Header(std::span<const Entry> entries);

  // In that order, in which Append expects their bytes.
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  absl::Status Append(std::span<const std::byte> bytes);
  absl::Status AppendZeros(int64_t count);
  absl::Status Commit();

 private:
  SafetensorsWriter(AtomicFile file, std::vector<Entry> entries, int64_t bytes)
      : file_(std::move(file)), entries_(std::move(entries)), bytes_left_(bytes) {}

  AtomicFile file_;
  std::vector<Entry> entries_;
  int64_t bytes_left_;
};

absl::Status WriteSafetensors(const std::filesystem::path& path, const TensorMap& tensors);

}  // namespace lockstep::runtime

#endif  // RUNTIME_IO_SAFETENSORS_H_
