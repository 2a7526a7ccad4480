// A plan on disk: a header, the FlatBuffers program, then the states' initial values.
//
// The header starts with a magic string and the format's version, and ends with its own checksum;
// those three keep their places in every version. It holds the length and the checksum of the
// other two sections, which include their padding, so every byte of the file is covered.
//
// A Plan that loaded has passed the checksums, FlatBuffers' verifier and VerifyProgram. The rest of
// the runtime follows its indices without checking them again.

#ifndef RUNTIME_PLAN_PLAN_FILE_H_
#define RUNTIME_PLAN_PLAN_FILE_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/io/files.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// Writes a plan, whole or not at all, and only if it would load. `initial_values` has one span for
// each of the program's states, empty for zeros. Sets each State.offset.
absl::Status WritePlan(const std::filesystem::path& path, plan::ProgramT program,
                       std::span<const std::span<const std::byte>> initial_values);

// Whether the file is meant to be a plan, though perhaps a damaged one.
bool LooksLikePlan(const std::filesystem::path& path);
bool StartsLikePlan(std::span<const std::byte> file);

// References into a Plan stay valid when it moves. The program is a copy, which nothing that
// happens to the file can change. The initial values are mapped.
class Plan {
 public:
  static absl::StatusOr<Plan> Load(const std::filesystem::path& path);

  [[nodiscard]] const plan::Program& program() const { return *program_; }

  // Of the whole file.
  [[nodiscard]] uint64_t checksum() const { return checksum_; }

  // Empty if the state starts as zeros.
  [[nodiscard]] std::span<const std::byte> InitialValue(const plan::State& state) const;

  // Evict an initial value from this once it is copied.
  [[nodiscard]] const MappedFile& mapping() const { return file_; }

  // Call this after reading initial values. It fails if the file no longer holds them.
  [[nodiscard]] absl::Status CheckInitialValues() const;

 private:
  explicit Plan(MappedFile file) : file_(std::move(file)) {}

  MappedFile file_;
  std::vector<std::byte> packed_;
  const plan::Program* program_ = nullptr;  // in `packed_`
  std::span<const std::byte> weights_;
  uint64_t checksum_ = 0;
  uint64_t weights_checksum_ = 0;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_PLAN_FILE_H_
