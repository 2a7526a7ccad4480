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
constexpr uint64_t kFormatVersion = 2;
// Version 2 added only the mesh, so earlier releases can still read a checkpoint that has none.
constexpr uint64_t kVersionWithoutMesh = 1;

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

Share ShareInPart(const Manifest& manifest, size_t state, int part, int parts) {
  const SavedState& saved = manifest.states[state];
  MeshPlace place{part, manifest.replica};
  place.mesh.data = parts / place.mesh.replica_ranks();
  if (!HoldsFirstCopy(saved.division, place)) return {};
  const int64_t width = ByteWidth(saved.dtype);
  return ShareOf(*DenseBytes(width, saved.shape), width, saved.division, place);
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
  Header header{.version = manifest.replica == MeshShape() ? kVersionWithoutMesh : kFormatVersion,
                .part = static_cast<uint64_t>(part),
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
    for (const Share& share : ShareInPart(manifest, state, part, parts).Chunks()) {
      chunk.resize(share.bytes());
      LOCKSTEP_RETURN_IF_ERROR(source(state, share, chunk));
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
      if (!manifest || first.parts < 1 || first.parts > INT32_MAX ||
          first.parts % manifest->replica.replica_ranks() != 0) {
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
    for (size_t state = 0; state < checkpoint.manifest_.states.size(); ++state) {
      const int64_t bytes =
          ShareInPart(checkpoint.manifest_, state, number, static_cast<int>(first.parts)).bytes();
      if (std::ssize(rest) < bytes) return Damaged(path, "is cut short");
      part.shares.push_back(rest.first(bytes));
      rest = rest.subspan(bytes);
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

absl::Status Checkpoint::Read(size_t state, const Share& wanted, std::span<std::byte> bytes) const {
  for (int number = 0; number < parts(); ++number) {
    const Part& part = parts_[number];
    const Share stored = ShareInPart(manifest_, state, number, parts());
    for (const Share& chunk : stored.Within(wanted.Extent()).Chunks()) {
      const Bytes source = part.shares[state].subspan(stored.OffsetOf(chunk), chunk.bytes());
      if (CopyCommon(chunk, source, wanted, bytes) > 0) part.file.Evict(source);
    }
    if (part.file.faulted()) return FileChanged(part.file.path());
  }
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
