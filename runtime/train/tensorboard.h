// Scalars in TensorBoard's event files: TFRecords that each hold an Event in Protocol Buffers.
// A few fields of it are enough, so they are written directly.

#ifndef RUNTIME_TRAIN_TENSORBOARD_H_
#define RUNTIME_TRAIN_TENSORBOARD_H_

#include <filesystem>
#include <span>
#include <string>
#include "absl/status/statusor.h"
#include "runtime/io/files.h"

namespace lockstep::runtime {

struct Scalar {
  std::string tag;
  double value;
};

class EventFile {
 public:
  // Starts a new file in `folder`. Readers drop what earlier files there say from `first_step` on.
  static absl::StatusOr<EventFile> Create(const std::filesystem::path& folder, int64_t first_step);

  [[nodiscard]] absl::Status Add(int64_t step, std::span<const Scalar> scalars) const;

 private:
  EventFile(std::filesystem::path path, Descriptor file)
      : path_(std::move(path)), file_(std::move(file)) {}
  [[nodiscard]] absl::Status Write(int64_t step, std::string_view content) const;

  std::filesystem::path path_;
  Descriptor file_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_TENSORBOARD_H_
