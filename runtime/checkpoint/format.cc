#include "runtime/checkpoint/format.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/manifest_json.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/version.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;
using Bytes = std::span<const std::byte>;

constexpr std::array<char, 8> kMagic = {'\x89', 'L', 'K', 'C', 'K', 'P', 'T', '\n'};
constexpr uint64_t kFormatVersion = 1;
constexpr int64_t kChunkBytes = int64_t{4} << 20;

// The magic, the version and the checksum keep their places in every version.
struct Header {
  std::array<char, 8> magic = kMagic;
  uint64_t version = kFormatVersion;
  uint64_t part = 0;
  uint64_t parts = 0;
  uint64_t manifest_bytes = 0;
  uint64_t manifest_checksum = 0;
  uint64_t unused = 0;
  uint64_t checksum = 0;
};
static_assert(sizeof(Header) == 64);

template <typename T>
Bytes BytesIn(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

uint64_t ChecksumOf(const Header& header) {
  return HashOf(BytesIn(header).first(offsetof(Header, checksum)));
}

// The bytes [first, second) of a state that a part holds.
std::pair<int64_t, int64_t> RunOf(const SavedState& state, int64_t part, int64_t parts) {
  const int64_t elements = *DenseBytes(1, state.shape);
  const int64_t each = elements / parts + (elements % parts == 0 ? 0 : 1);
  const auto start = [&](int64_t run) {
    const auto first = std::min<__int128>(static_cast<__int128>(run) * each, elements);
    return static_cast<int64_t>(first) * ByteWidth(state.dtype);
  };
  return {start(part), start(part + 1)};
}

absl::Status Damaged(const fs::path& path, std::string_view how) {
  return absl::DataLossError(absl::StrCat(path.string(), " ", how));
}

struct OpenedPart {
  MappedFile file;
  Header header;
  std::string_view manifest;
  Bytes rest;
};

absl::StatusOr<OpenedPart> OpenPart(const fs::path& path) {
  absl::StatusOr<MappedFile> file = MappedFile::Open(path);
  if (absl::IsNotFound(file.status())) return Damaged(path, "is missing");
  LOCKSTEP_RETURN_IF_ERROR(file.status());
  Bytes bytes = file->bytes();
  Header header;
  if (bytes.size() < sizeof(header)) return Damaged(path, "is cut short");
  std::memcpy(&header, bytes.data(), sizeof(header));
  bytes = bytes.subspan(sizeof(header));
  if (header.magic != kMagic || header.checksum != ChecksumOf(header)) {
    return Damaged(path, "has a damaged header");
  }
  if (header.version > kFormatVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        path.string(), " has format version ", header.version, ", newer than the version ",
        kFormatVersion, " that Lockstep ", kVersion, " reads; upgrade Lockstep"));
  }
  if (bytes.size() < header.manifest_bytes) return Damaged(path, "is cut short");
  const Bytes manifest = bytes.first(header.manifest_bytes);
  if (HashOf(manifest) != header.manifest_checksum) return Damaged(path, "fails its checksum");
  return OpenedPart{*std::move(file), header, AsText(manifest), bytes.subspan(manifest.size())};
}

}  // namespace

std::string PartName(int part) { return absl::StrFormat("part-%05d", part); }

FolderKind KindOfFolder(const fs::path& path) {
  const absl::StatusOr<std::vector<fs::path>> files = ListFolder(path);
  if (!files.ok()) return FolderKind::kOther;
  size_t named = 0;
  size_t parts = 0;
  for (const fs::path& file : *files) {
    const std::string name = file.filename().string();
    int number = 0;
    if (!absl::SimpleAtoi(absl::StripPrefix(name, "part-"), &number) || name != PartName(number))
      continue;
    ++named;
    const absl::StatusOr<MappedFile> part = MappedFile::Open(file);
    if (!part.ok()) continue;
    const std::string_view start = AsText(part->bytes()).substr(0, kMagic.size());
    if (AsText(BytesIn(kMagic)).starts_with(start)) ++parts;
  }
  if (parts == files->size()) return FolderKind::kOnlyParts;
  return parts > 0 || named == files->size() ? FolderKind::kSomeParts : FolderKind::kOther;
}

absl::Status WritePart(const fs::path& folder, int part, int parts, const Manifest& manifest,
                       StateSource source) {
  const std::string text = ToJson(manifest);
  Header header{.part = static_cast<uint64_t>(part),
                .parts = static_cast<uint64_t>(parts),
                .manifest_bytes = text.size(),
                .manifest_checksum = HashOf(AsBytes(text))};
  header.checksum = ChecksumOf(header);

  LOCKSTEP_ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(folder / PartName(part)));
  Checksum checksum;
  const auto append = [&](Bytes bytes) {
    checksum.Add(bytes);
    return file.Append(bytes);
  };
  LOCKSTEP_RETURN_IF_ERROR(append(BytesIn(header)));
  LOCKSTEP_RETURN_IF_ERROR(append(AsBytes(text)));
  std::vector<std::byte> chunk;
  for (size_t state = 0; state < manifest.states.size(); ++state) {
    const auto [begin, end] = RunOf(manifest.states[state], part, parts);
    for (int64_t offset = begin; offset < end; offset += kChunkBytes) {
      chunk.resize(std::min(kChunkBytes, end - offset));
      LOCKSTEP_RETURN_IF_ERROR(source(state, offset, chunk));
      LOCKSTEP_RETURN_IF_ERROR(append(chunk));
    }
  }
  LOCKSTEP_RETURN_IF_ERROR(file.Append(BytesIn(checksum.value())));
  return file.Commit();
}

absl::StatusOr<Checkpoint> Checkpoint::Open(const fs::path& folder) {
  Checkpoint checkpoint;
  checkpoint.folder_ = folder;
  Header first{.parts = 1};
  for (int number = 0; std::cmp_less(number, first.parts); ++number) {
    const fs::path path = folder / PartName(number);
    LOCKSTEP_ASSIGN_OR_RETURN(OpenedPart opened, OpenPart(path));
    if (number == 0) {
      first = opened.header;
      std::optional<Manifest> manifest = ManifestFromJson(opened.manifest);
      if (!manifest || first.parts < 1 || first.parts > INT32_MAX) {
        return Damaged(path, "has a malformed manifest");
      }
      checkpoint.manifest_ = *std::move(manifest);
    }
    if (std::cmp_not_equal(opened.header.part, number) || opened.header.parts != first.parts ||
        opened.header.manifest_checksum != first.manifest_checksum) {
      return Damaged(path, "does not belong with the other parts");
    }
    Part part{std::move(opened.file)};
    Bytes rest = opened.rest;
    for (const SavedState& state : checkpoint.manifest_.states) {
      const auto [begin, end] = RunOf(state, number, static_cast<int64_t>(first.parts));
      if (std::ssize(rest) < end - begin) return Damaged(path, "is cut short");
      part.runs.push_back(rest.first(end - begin));
      rest = rest.subspan(end - begin);
    }
    if (rest.size() != sizeof(uint64_t)) {
      return Damaged(path, rest.size() < sizeof(uint64_t) ? "is cut short" : "is too long");
    }
    checkpoint.parts_.push_back(std::move(part));
  }
  return checkpoint;
}

absl::Status Checkpoint::Verify(int part) const {
  const MappedFile& file = parts_[part].file;
  const Bytes stored = file.bytes().last(sizeof(uint64_t));
  const uint64_t found = file.HashAndEvict(file.bytes().first(file.bytes().size() - stored.size()));
  if (std::ranges::equal(stored, BytesIn(found))) return absl::OkStatus();
  return Damaged(folder_ / PartName(part), "fails its checksum");
}

absl::Status Checkpoint::Visit(size_t state, int64_t begin, int64_t end, Visitor visitor) const {
  int64_t start = 0;
  for (const Part& part : parts_) {
    const Bytes run = part.runs[state];
    const int64_t stop = std::min(end, start + std::ssize(run));
    for (int64_t offset = std::max(begin, start); offset < stop; offset += kChunkBytes) {
      const Bytes chunk = run.subspan(offset - start, std::min(kChunkBytes, stop - offset));
      LOCKSTEP_RETURN_IF_ERROR(visitor(offset, chunk));
      part.file.Evict(chunk);
    }
    if (part.file.faulted()) return FileChanged(part.file.path());
    start += std::ssize(run);
  }
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
