// A checkpoint on disk: a folder of parts. docs/checkpoints.md gives the bytes.
//
// There is a part for each rank of the mesh that wrote it. A state's stage and its division along
// the tensor axis are those of its plan, and what they leave is always cut among the replicas, just
// as if it were sharded. Where several ranks would hold the same, only the first does. So a rank
// can write its part from its own memory, and nothing in the files depends on the ZeRO stage or the
// back end. A reader may ask for any share, whatever the parts are.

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
#include "runtime/plan/share.h"

namespace lockstep::runtime {

struct SavedState {
  std::vector<std::string> names;
  plan::StateKind kind = plan::StateKind::Parameter;
  plan::DType dtype = plan::DType::F32;
  std::vector<int64_t> shape;
  Division division{.sharded = true};  // among the parts
};

// Every part starts with the same one.
struct Manifest {
  std::string run;  // tells apart the parts of two runs at one step
  int64_t step = 0;
  DataPosition data;
  std::vector<SavedState> states;
  MeshShape replica;  // The header's number of parts gives the data axis.
};

std::string PartName(int part);

// What a path holds, going by names and by the files' first bytes.
enum class FolderKind : uint8_t {
  kOnlyParts,  // a folder with parts of a checkpoint and nothing else, or an empty one
  kSomeParts,  // parts beside other files, or parts too damaged to be sure of
  kOther,
};
FolderKind KindOfFolder(const std::filesystem::path& path);

// Fills `bytes` with a share of the manifest's state number `state`.
using StateSource =
    absl::FunctionRef<absl::Status(size_t state, const Share& share, std::span<std::byte> bytes)>;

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

  // Fills `bytes` with a share of a state. No other bytes of the files are read, and none stay in
  // memory.
  absl::Status Read(size_t state, const Share& wanted, std::span<std::byte> bytes) const;

 private:
  struct Part {
    MappedFile file;
    std::vector<std::span<const std::byte>> shares;  // by state
  };

  Checkpoint() = default;

  std::filesystem::path folder_;
  Manifest manifest_;
  std::vector<Part> parts_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_CHECKPOINT_FORMAT_H_
