#include "runtime/checkpoint/weight_shards.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"
#include "runtime/base/status.h"
#include "runtime/distributed/job/facts.h"
#include "runtime/plan/dtype.h"
#include "runtime/session/weights.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Entries = std::vector<SafetensorsWriter::Entry>;

constexpr std::string_view kIndex = "model.safetensors.index.json";
constexpr std::string_view kProducer = "lockstep";

struct ShardFile {
  std::string name;
  std::string header;
  Entries entries;
  int64_t bytes = 0;  // of the tensors
};

absl::StatusOr<std::vector<ShardFile>> LayOut(const plan::Program& program, int64_t shard_bytes) {
  std::vector<ShardFile> files(1);
  for (SafetensorsWriter::Entry& entry : WeightEntries(program)) {
    const int64_t bytes = BytesOf(*program.states()->Get(entry.tag));
    if (files.back().bytes > 0 && files.back().bytes + bytes > shard_bytes) files.emplace_back();
    files.back().bytes += bytes;
    files.back().entries.push_back(std::move(entry));
  }
  for (int number = 1; ShardFile& file : files) {
    file.name = absl::StrFormat("model-%05d-of-%05d.safetensors", number++, files.size());
    LOCKSTEP_ASSIGN_OR_RETURN(file.header, SafetensorsWriter::Header(file.entries));
  }
  return files;
}

absl::Status MakeDraft(const fs::path& draft, std::span<const ShardFile> files) {
  std::error_code error;
  fs::remove_all(draft, error);
  fs::create_directory(draft, error);
  if (error)
    return Invalid("cannot write in ", draft.parent_path().string(), ": ", error.message());
  Json places = Json::object();
  int64_t total = 0;
  for (const ShardFile& file : files) {
    const fs::path path = draft / file.name;
    LOCKSTEP_RETURN_IF_ERROR(WriteFileAtomically(path, file.header));
    if (truncate(path.c_str(), std::ssize(file.header) + file.bytes) != 0)
      return FileError("write", path);
    for (const SafetensorsWriter::Entry& entry : file.entries) places[entry.name] = file.name;
    total += file.bytes;
  }
  const Json index = {{"metadata", {{"total_size", total}, {"producer", kProducer}}},
                      {"weight_map", places}};
  return WriteFileAtomically(
      draft / kIndex,
      index.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n");
}

absl::Status WriteAt(const Descriptor& file, const fs::path& path, int64_t offset,
                     std::span<const std::byte> bytes) {
  if (lseek(file.number(), offset, SEEK_SET) < 0) return FileError("write", path);
  return file.Write(bytes, path);
}

// What this process writes of a weight. The replicas share the work of one that is divided, and the
// first process writes any other.
std::vector<Share> ChunksToWrite(const DeviceAssignment& assignment, const plan::State& state) {
  Division division = DivisionOf(state);
  division.sharded = IsDivided(state);
  std::vector<Share> chunks;
  for (int rank = 0; rank < assignment.ranks(); ++rank) {
    const MeshPlace place = assignment.PlaceOf(rank);
    if (!HoldsFirstCopy(division, place)) continue;
    std::ranges::copy(ShareOf(BytesOf(state), ByteWidth(state.dtype()), division, place).Chunks(),
                      std::back_inserter(chunks));
  }
  return chunks;
}

absl::Status WriteOwnShares(Session& session, const fs::path& path, const ShardFile& shard) {
  Descriptor file;
  std::vector<std::byte> bytes;
  int64_t start = std::ssize(shard.header);
  for (const SafetensorsWriter::Entry& entry : shard.entries) {
    const plan::State& state = *session.program().states()->Get(entry.tag);
    for (const Share& chunk : ChunksToWrite(session.assignment(), state)) {
      if (!file.is_open()) file = Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC));
      if (!file.is_open() && errno == ENOENT) {
        return Invalid("a process cannot see ", path.string(),
                       "; it must be on a file system that all share");
      }
      if (!file.is_open()) return FileError("write", path);
      bytes.resize(chunk.bytes());
      absl::Status status = session.ReadShare(state, chunk, bytes);
      chunk.ForEachRange([&](Shard range) {
        if (!status.ok()) return;
        status = WriteAt(file, path, start + range.offset,
                         std::span(bytes).subspan(chunk.Before(range.offset), range.bytes));
      });
      LOCKSTEP_RETURN_IF_ERROR(status);
    }
    start += BytesOf(state);
  }
  if (file.is_open() && fsync(file.number()) != 0) return FileError("write", path);
  return absl::OkStatus();
}

absl::Status Publish(const fs::path& draft, const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(fs::symlink_status(folder, ignored))) return RenameDurably(draft, folder);
  if (!IsShardFolder(folder))
    return absl::AlreadyExistsError(folder.string() + " holds something else, which would be lost");
  const fs::path earlier = folder.parent_path() / TemporaryName("earlier-shards");
  fs::remove_all(earlier, ignored);
  LOCKSTEP_RETURN_IF_ERROR(RenameDurably(folder, earlier));
  absl::Status status = RenameDurably(draft, folder);
  if (!status.ok()) fs::rename(earlier, folder, ignored);
  if (status.ok()) fs::remove_all(earlier, ignored);
  return status;
}

}  // namespace

absl::Status SaveWeightShards(Session& session, Job& job, const fs::path& folder,
                              int64_t shard_bytes, absl::FunctionRef<absl::Status()> check_path) {
  LOCKSTEP_ASSIGN_OR_RETURN(const auto files, LayOut(session.program(), shard_bytes));
  const fs::path draft = folder.parent_path() / TemporaryName("shards");
  const bool first = job.process() == 0;
  const Job::Patience patience(job);
  absl::Status status = Agree(job, first ? MakeDraft(draft, files) : absl::OkStatus());
  if (status.ok()) {
    for (const ShardFile& file : files) {
      if (status.ok()) status = WriteOwnShares(session, draft / file.name, file);
    }
    status = Agree(job, status);
  }
  if (first && status.ok()) status = check_path();
  if (first && status.ok()) status = Publish(draft, folder);
  if (std::error_code ignored; first) fs::remove_all(draft, ignored);
  return Agree(job, status);
}

bool IsShardFolder(const fs::path& folder) {
  const absl::StatusOr<std::vector<fs::path>> paths = ListFolder(folder);
  const absl::StatusOr<MappedFile> file = MappedFile::Open(folder / kIndex);
  if (std::error_code ignored; fs::is_symlink(folder, ignored) || !paths.ok() || !file.ok())
    return false;
  const Json index = Json::parse(AsText(file->bytes()), nullptr, /*allow_exceptions=*/false);
  const Json::json_pointer producer("/metadata/producer");
  if (!index.contains(producer) || index[producer] != kProducer || !index.contains("weight_map"))
    return false;
  const Json& places = index["weight_map"];
  return std::ranges::all_of(*paths, [&](const fs::path& path) {
    const Json name = path.filename().string();
    return name == kIndex || std::find(places.begin(), places.end(), name) != places.end();
  });
}

}  // namespace lockstep::runtime
