#include "compiler/import/archive.h"

#include <zip.h>

#include <array>
#include <fstream>

#include "llvm/ADT/STLExtras.h"
#include "ops/core/shape_inference.h"

namespace lockstep::pt2 {
namespace {

constexpr uint64_t kChunk = uint64_t{1} << 24;
constexpr uint64_t kLongestText = uint64_t{512} << 20;
// The most that deflate can do.
constexpr uint64_t kMostCompression = 1032;

[[noreturn]] void refuse(const llvm::Twine& what) {
  throw ProgramError(what +
                     "; write the archive with torch.export.save(torch.export.export(model, "
                     "example), path), in PyTorch 2.9 or later");
}

// For a file that is not a whole zip.
[[noreturn]] void refuseByFirstBytes(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  expect(file.is_open(), "it cannot be opened");
  std::array<char, 64> bytes{};
  file.read(bytes.data(), bytes.size());
  const llvm::StringRef head(bytes.data(), file.gcount());
  expect(!head.starts_with("PK"), "the archive is cut short or damaged; copy or export it again");
  if (head.empty()) refuse("it is empty");
  if (head.starts_with("version https://git-lfs")) refuse("it is a Git LFS pointer");
  if (head.substr(8).starts_with("{\"")) {
    refuse("it looks like a safetensors file, which holds weights but no program");
  }
  if (head.starts_with("\x80")) refuse("it looks like a pickle, such as a torch.save checkpoint");
  // A ModelProto starts with its first field, a small integer.
  if (head.starts_with("\x08")) refuse("it looks like an ONNX model");
  refuse("it is not a torch.export archive");
}

}  // namespace

Archive::Archive(const std::filesystem::path& path) : zip_(nullptr, zip_discard) {
  std::error_code error;
  expect(std::filesystem::exists(path, error), "there is no such file");
  expect(std::filesystem::is_regular_file(path, error), "it is not a file");
  zip_.reset(zip_open(path.c_str(), ZIP_RDONLY, nullptr));
  if (!zip_) refuseByFirstBytes(path);
  const int64_t count = zip_get_num_entries(zip_.get(), 0);
  for (int64_t index = 0; index < count; ++index) {
    const llvm::StringRef name = zip_get_name(zip_.get(), index, ZIP_FL_ENC_RAW);
    entries_.emplace(name.contains('/') ? name.split('/').second : name, index);
  }
  expectExport();
}

void Archive::expectExport() const {
  auto anyEndsWith = [&](llvm::StringRef suffix) {
    return llvm::any_of(llvm::make_first_range(entries_),
                        [&](llvm::StringRef name) { return name.ends_with(suffix); });
  };
  if (!contains("archive_format")) {
    if (contains("serialized_exported_program.json")) refuse("it is in an older export format");
    if (contains("constants.pkl")) refuse("it looks like a TorchScript module");
    if (contains("data.pkl")) {
      refuse("it looks like a torch.save checkpoint, which holds weights but no program");
    }
    if (anyEndsWith(".npy")) refuse("it looks like a NumPy .npz file");
    refuse("it is a zip file, but not a torch.export archive");
  }
  if (read("archive_format") != "pt2") refuse("its format is not pt2");
  if (models().empty()) {
    refuse(anyEndsWith(".so") ? "it is an AOTInductor package, which holds only compiled code"
                              : "it holds no exported program");
  }
  if (!anyEndsWith("_weights_config.json")) {
    refuse("it is in an older export format, whose weights are pickled");
  }
  expect(!contains("byteorder") || read("byteorder") == "little",
         "it was written on a big-endian machine");
}

std::vector<std::string> Archive::models() const {
  std::vector<std::string> names;
  for (llvm::StringRef name : llvm::make_first_range(entries_)) {
    if (name.consume_front("models/") && name.consume_back(".json")) names.push_back(name.str());
  }
  return names;
}

std::string Archive::read(const std::string& name) const {
  const auto entry = entries_.find(name);
  expect(entry != entries_.end(), "the archive lacks its entry " + name);
  auto damaged = [&](const char* why) {
    return ProgramError("the archive's entry " + name + " is damaged (" + why + ")");
  };
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
      zip_fopen_index(zip_.get(), entry->second, 0), zip_fclose);
  zip_stat_t stat;
  if (!file || zip_stat_index(zip_.get(), entry->second, 0, &stat) != 0) {
    throw damaged(zip_strerror(zip_.get()));
  }
  const bool tensor =
      llvm::StringRef(name).starts_with("data/") && !llvm::StringRef(name).ends_with(".json");
  expect(tensor || stat.size <= kLongestText,
         "the archive's entry " + name + " is over 512 MiB long");
  expect(stat.size / kMostCompression <= stat.comp_size,
         "the archive's entry " + name + " claims to be compressed more than 1,032 times");
  // The stated size may be a lie, so memory follows the bytes that arrive. The checksum is compared
  // by the read that finds the end.
  std::string bytes;
  for (size_t filled = 0;; bytes.resize(filled)) {
    if (filled > stat.size) throw damaged("it is longer than stated");
    const uint64_t wanted = std::min(stat.size - filled, std::max(kChunk, 4 * filled) - 1) + 1;
    bytes.resize(filled + wanted);
    const int64_t arrived = zip_fread(file.get(), &bytes[filled], wanted);
    if (arrived < 0) throw damaged(zip_file_strerror(file.get()));
    filled += arrived;
    if (arrived == 0) {
      bytes.resize(filled);
      return bytes;
    }
  }
}

}  // namespace lockstep::pt2
