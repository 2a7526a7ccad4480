#include "runtime/train/tensorboard.h"
#include <fcntl.h>
#include <bit>
#include <chrono>
#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace lockstep::runtime {
namespace {

// Field numbers of event.proto and summary.proto.
constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7;
constexpr int kSummaryValue = 1, kTag = 1, kSimpleValue = 2, kSessionStatus = 1;
constexpr uint64_t kStarted = 1;

enum class Wire : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

std::string Varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

template <typename T>
std::string Fixed(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string Field(int number, Wire wire, std::string_view bytes) {
  return absl::StrCat(Varint(number * 8 + static_cast<int>(wire)),
                      wire == Wire::kBytes ? Varint(bytes.size()) : "", bytes);
}

std::string WithChecksum(const std::string& bytes) {
  constexpr uint32_t kMask = 0xa282ead8;
  return bytes + Fixed(std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 15) + kMask);
}

double Now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

absl::StatusOr<EventFile> EventFile::Create(const std::filesystem::path& folder,
                                            int64_t first_step) {
  std::error_code ignored;  // The file then cannot be opened.
  std::filesystem::create_directory(folder, ignored);
  std::filesystem::path path = folder / absl::StrFormat("events.out.tfevents.%.6f.lockstep", Now());
  Descriptor descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!descriptor.is_open()) return FileError("write", path);
  EventFile file(std::move(path), std::move(descriptor));
  LOCKSTEP_RETURN_IF_ERROR(file.Write(0, Field(kFileVersion, Wire::kBytes, "brain.Event:2")));
  LOCKSTEP_RETURN_IF_ERROR(file.Write(
      first_step,
      Field(kSessionLog, Wire::kBytes, Field(kSessionStatus, Wire::kVarint, Varint(kStarted)))));
  return file;
}

absl::Status EventFile::Add(int64_t step, std::span<const Scalar> scalars) const {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary += Field(kSummaryValue, Wire::kBytes,
                     Field(kTag, Wire::kBytes, Printable(tag)) +
                         Field(kSimpleValue, Wire::kFixed32, Fixed(static_cast<float>(value))));
  }
  return Write(step, Field(kSummary, Wire::kBytes, summary));
}

absl::Status EventFile::Write(int64_t step, std::string_view content) const {
  const std::string event = absl::StrCat(Field(kWallTime, Wire::kFixed64, Fixed(Now())),
                                         Field(kStep, Wire::kVarint, Varint(step)), content);
  return file_.Write(AsBytes(WithChecksum(Fixed<uint64_t>(event.size())) + WithChecksum(event)),
                     path_);
}

}  // namespace lockstep::runtime
