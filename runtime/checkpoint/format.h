// A checkpoint on disk: a folder of parts. docs/checkpoints.md gives the bytes.
//
// Every state is cut into as many runs as there are parts, just as a sharded state is cut among
// ranks, and part k holds run k of each. So a rank can write its part from its own memory, whatever
// the plan shards, and nothing in the files depends on the ZeRO stage or the back end.

#ifndef RUNTIME_CHECKPOINT_FORMAT_H_
#define RUNTIME_CHECKPOINT_FORMAT_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/data/cursor.h"
#include "runtime/io/files.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

struct SavedState {
  std::vector<std::string> names;
  plan::StateKind kind = plan::StateKind::Parameter;
  plan::DType dtype = plan::DType::F32;
  std::vector<int64_t> shape;
};

// Every part starts with the same one.
struct Manifest {
  std::string run;  // tells apart the parts of two runs at one step
  int64_t step = 0;
  DataPosition data;
  std::vector<SavedState> states;
};

std::string PartName(int part);

// What a path holds, going by names and by the files' first bytes.
enum class FolderKind : uint8_t {
  kOnlyParts,  // a folder with parts of a checkpoint and nothing else, or an empty one
  kSomeParts,  // parts beside other files, or parts too damaged to be sure of
  kOther,
};
FolderKind KindOfFolder(const std::filesystem::path& path);

// Fills `bytes` from the manifest's state number `state`, starting `offset` bytes in.
using StateSource =
    absl::FunctionRef<absl::Status(size_t state, int64_t offset, std::span<std::byte> bytes)>;

// The part appears in `folder` whole and synced, or not at all.
absl::Status WritePart(const std::filesystem::path& folder, int part, int parts,
                       const Manifest& manifest, StateSource source);

// Damage, a missing part included, is reported as kDataLoss. No other error is.
class Checkpoint {
 public:
  // Checks all but the states' bytes.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);
  Checkpoint(Checkpoint&&) = default;
  Checkpoint& operator=(Checkpoint&&) = default;

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] int parts() const { return static_cast<int>(parts_.size()); }

  // Reads all of a part, and compares it with its checksum.
  [[nodiscard]] absl::Status Verify(int part) const;

  // Shows the bytes [begin, end) of a state in order, a few megabytes at a time.
  using Visitor = absl::FunctionRef<absl::Status(int64_t offset, std::span<const std::byte> bytes)>;
  absl::Status Visit(size_t state, int64_t begin, int64_t end, Visitor visitor) const;

 private:
  struct Part {
    MappedFile file;
    std::vector<std::span<const std::byte>> runs;  // by state
  };

  Checkpoint() = default;

  std::filesystem::path folder_;
  Manifest manifest_;
  std::vector<Part> parts_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_CHECKPOINT_FORMAT_H_
