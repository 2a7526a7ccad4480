#include "compiler/driver/dump_folder.h"

#include "compiler/driver/load_model.h"
#include "compiler/driver/migrate.h"
#include "compiler/pipeline.h"
#include "compiler/printing.h"
#include "llvm/ADT/StringExtras.h"
#include "runtime/base/hash.h"
#include "runtime/io/safetensors.h"

namespace lockstep::driver {
namespace {

namespace fs = std::filesystem;
using runtime::MappedFile;

constexpr const char* kWeights = "weights.safetensors";
constexpr const char* kList = ".lockstep-dumps";

bool isDumpName(llvm::StringRef name) {
  unsigned number = 0;
  if (name.consumeInteger(10, number) || !name.consume_front("-") || !name.consume_back(".mlir"))
    return false;
  return name == "import" || isFormerPass(name) ||
         llvm::any_of(allStages(), [&](const Stage& stage) { return stage.name == name; });
}

std::string lineFor(const std::string& name, uint64_t checksum) {
  return llvm::utohexstr(checksum, /*LowerCase=*/true, 16) + " " + name;
}

uint64_t checksumOf(const fs::path& path) {
  const auto file = take(MappedFile::Open(path));
  return file->HashAndEvict(file->bytes());
}

// Earlier releases kept no list. They wrote the weights, and then dumps that name them.
bool isUnlistedDump(const fs::path& path, llvm::ArrayRef<fs::path> all) {
  const auto file = take(MappedFile::Open(path));
  const llvm::StringRef text = runtime::AsText(file->bytes());
  if (path.filename() != kWeights)
    return text.contains("ls.program") && text.contains(R"(weights = "weights.safetensors")");
  return text.substr(sizeof(uint64_t)).starts_with(R"({"__metadata__":{"format":"pt"})") &&
         llvm::any_of(all, [&](const fs::path& dump) {
           return dump != path && fs::last_write_time(dump) >= fs::last_write_time(path);
         });
}

// The files under a dump's name or the weights'. All must be ours.
std::vector<fs::path> findEarlier(const fs::path& folder, const fs::path& source) {
  std::vector<fs::path> paths = *take(runtime::ListFolder(folder));
  llvm::erase_if(paths, [](const fs::path& path) {
    return path.filename() != kWeights && !isDumpName(path.filename().string());
  });
  const auto list = fs::exists(folder / kList) ? take(MappedFile::Open(folder / kList)) : nullptr;
  const auto isOurs = [&](const fs::path& path) {
    if (!fs::is_regular_file(fs::symlink_status(path))) return false;
    if (!list) return !fs::equivalent(path, source) && isUnlistedDump(path, paths);
    return llvm::StringRef(runtime::AsText(list->bytes()))
        .contains(lineFor(path.filename(), checksumOf(path)) + "\n");
  };
  for (const fs::path& path : paths) {
    expect(isOurs(path), "--dump-ir would overwrite " + path.string() +
                             ", which is not a dump as Lockstep wrote it; choose another folder, "
                             "or move that file");
  }
  return paths;
}

}  // namespace

DumpFolder::DumpFolder(fs::path folder, const Model& model, const fs::path& source)
    : folder_(std::move(folder)) {
  std::error_code error;
  fs::create_directories(folder_, error);
  expect(!error, "cannot make " + folder_.string() + ": " + error.message());
  const std::vector<fs::path> earlier = findEarlier(folder_, source);
  list_ = take(runtime::LineFile::Open(folder_ / kList));
  // They would be read with weights that are not theirs.
  if (llvm::none_of(earlier, [&](const fs::path& path) { return fs::equivalent(path, source); })) {
    for (const fs::path& path : earlier) fs::remove(path);
    check(list_->Truncate(0));
  }

  runtime::TensorMap tensors;
  for (StateOp state : statesOf(*model.module)) {
    const auto found = model.weights.find(state.firstName().str());
    if (!state.getInit() && found != model.weights.end())
      tensors[found->first] = describe(state, found->second);
  }
  check(runtime::WriteSafetensors(folder_ / kWeights, tensors));
  record(kWeights, checksumOf(folder_ / kWeights));
}

void DumpFolder::record(const std::string& name, uint64_t checksum) {
  check(list_->Append(lineFor(name, checksum)));
}

void DumpFolder::write(const Model& model, size_t number, llvm::StringRef stage) {
  findProgram(*model.module).setWeights(kWeights);
  const std::string name =
      (number < 10 ? "0" : "") + std::to_string(number) + "-" + stage.str() + ".mlir";
  const std::string text = printDump(*model.module);
  record(name, runtime::HashOf(runtime::AsBytes(text)));
  check(runtime::WriteFileAtomically(folder_ / name, text));
}

}  // namespace lockstep::driver
