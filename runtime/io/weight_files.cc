#include "runtime/io/weight_files.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "nlohmann/json.hpp"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;

using Json = nlohmann::json;
using Paths = std::set<fs::path>;

constexpr std::string_view kWhole = ".safetensors";
constexpr std::string_view kIndex = ".safetensors.index.json";
constexpr int kMostShards = 99'999;
constexpr size_t kSampleBytes = size_t{64} << 10;

absl::Status RefusePickle(const fs::path& path) {
  return Invalid(path.string(), " is a pickle, which is never loaded; load the model in Python, ",
                 "and save it with save_pretrained or safetensors.torch.save_model");
}

bool IsPickle(const fs::path& path) {
  const std::string name = path.filename().string();
  return name.starts_with("pytorch_model") && name.ends_with(".bin");
}

absl::StatusOr<Paths> ShardsInIndex(const fs::path& path) {
  LOCKSTEP_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  const Json index = Json::parse(AsText(file.bytes()), nullptr, /*allow_exceptions=*/false);
  const auto places = index.find("weight_map");
  if (places == index.end() || !places->is_object() ||
      !std::all_of(places->begin(), places->end(), std::mem_fn(&Json::is_string))) {
    return Invalid(path.string(), " is no index of shards, since it has no \"weight_map\" from ",
                   "names to files; give the folder that save_pretrained wrote");
  }
  Paths shards;
  for (const Json& shard : *places) shards.insert(path.parent_path() / shard.get<std::string>());
  return shards;
}

// For NAME-00001-of-00003.safetensors, all three. For any other file, itself.
Paths WithOtherShards(const fs::path& path) {
  const std::string stem = path.stem().string();
  const std::vector<std::string_view> words = absl::StrSplit(stem, '-');
  int count = 0;
  if (words.size() < 4 || !absl::SimpleAtoi(words.back(), &count) || count > kMostShards)
    return {path};
  const auto ending = [&](int shard) { return absl::StrFormat("-%05d-of-%05d", shard, count); };
  const std::string name = stem.substr(0, stem.size() - ending(1).size());
  Paths shards;
  for (int shard = 1; shard <= count; ++shard)
    shards.insert(path.parent_path() / (name + ending(shard) + path.extension().string()));
  return shards.contains(path) ? shards : Paths{path};
}

// Like from_pretrained, prefers model.safetensors to its index. Other libraries use other names.
absl::StatusOr<Paths> FilesInFolder(const fs::path& folder) {
  LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<fs::path> entries, ListFolder(folder));
  for (const std::string_view ending : {kWhole, kIndex}) {
    const fs::path usual = folder / absl::StrCat("model", ending);
    if (std::ranges::find(entries, usual) != entries.end())
      return ending == kIndex ? ShardsInIndex(usual) : Paths{usual};
  }
  std::vector<std::string> names;
  for (const fs::path& entry : entries) {
    const std::string name = entry.filename().string();
    if (absl::EndsWithIgnoreCase(name, kWhole) && !name.starts_with('.')) names.push_back(name);
  }
  if (names.empty()) {
    const auto pickle = std::ranges::find_if(entries, IsPickle);
    if (pickle != entries.end()) return RefusePickle(*pickle);
    return Invalid(folder.string(), " holds no .safetensors file; give the folder that ",
                   "save_pretrained wrote, or a file of weights");
  }
  Paths files = WithOtherShards(folder / names[0]);
  if (std::ranges::all_of(names, [&](const auto& name) { return files.contains(folder / name); }))
    return files;
  return Invalid(folder.string(), " holds several sets of weights, in ", QuotedList(names),
                 "; give the file that you mean");
}

absl::StatusOr<Paths> FilesAt(const fs::path& path) {
  if (std::error_code ignored; fs::is_directory(path, ignored)) return FilesInFolder(path);
  if (path.extension() == ".json") return ShardsInIndex(path);
  return WithOtherShards(path);
}

}  // namespace

absl::StatusOr<WeightFiles> WeightFiles::Open(std::span<const std::string> paths, NameFilter used) {
  Paths files;
  for (const std::string& path : paths) {
    LOCKSTEP_ASSIGN_OR_RETURN(Paths own, FilesAt(path));
    files.merge(own);
  }
  WeightFiles weights;
  std::map<std::string, const fs::path*> homes;
  for (const fs::path& path : files) {
    if (IsPickle(path)) return RefusePickle(path);
    LOCKSTEP_ASSIGN_OR_RETURN(TensorFile file, TensorFile::Open(path, used));
    for (const auto& [name, tensor] : file.tensors()) {
      const auto [home, fresh] = homes.emplace(name, &path);
      if (!fresh && used(name)) {
        return Invalid("weight ", Quoted(name), " is in both ", home->second->string(), " and ",
                       path.string(), "; give only one set of weights");
      }
      weights.tensors_[name] = tensor;
    }
    weights.files_.push_back(std::move(file));
  }
  return weights;
}

absl::Status WeightFiles::CheckUnchanged() const {
  for (const TensorFile& file : files_) LOCKSTEP_RETURN_IF_ERROR(file.mapping().CheckUnchanged());
  return absl::OkStatus();
}

void WeightFiles::Evict(std::span<const std::byte> bytes) const {
  for (const TensorFile& file : files_) file.mapping().Evict(bytes);
}

uint64_t WeightFiles::Checksum(NameFilter sampled) const {
  std::vector<uint64_t> hashes;
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.bytes.size() > 2 * kSampleBytes && sampled(name)) {
      hashes.push_back(HashOf(tensor.bytes.first(kSampleBytes)));
      hashes.push_back(HashOf(tensor.bytes.last(kSampleBytes)));
    } else {
      hashes.push_back(HashOf(tensor.bytes));
    }
    Evict(tensor.bytes);
  }
  return HashOf(std::as_bytes(std::span(hashes)));
}

}  // namespace lockstep::runtime
