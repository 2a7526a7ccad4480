#include "runtime/io/output_path.h"

#include "runtime/base/status.h"
#include "runtime/io/files.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxLinks = 40;  // as in Linux

}  // namespace

absl::StatusOr<fs::path> ResolveOutput(const fs::path& path, std::string_view what,
                                       absl::FunctionRef<bool(std::string_view)> is_ours) {
  std::error_code error;
  if (const fs::file_status status = fs::status(path, error); fs::exists(status)) {
    if (!fs::is_regular_file(status)) {
      return Invalid("cannot write ", path.string(), ": it is ",
                     fs::is_directory(status) ? "a folder" : "not a regular file");
    }
    LOCKSTEP_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
    if (!file.bytes().empty() && !is_ours(AsText(file.bytes()))) {
      return absl::AlreadyExistsError(
          absl::StrCat("this would overwrite ", path.string(), ", which is not ", what,
                       " as Lockstep wrote it; choose another path, or move that file"));
    }
  }
  fs::path target = path;
  for (int links = 0; fs::is_symlink(target, error); ++links) {
    if (links == kMaxLinks) return Invalid("cannot write ", path.string(), ": its links go round");
    target = target.parent_path() / fs::read_symlink(target, error);
  }
  return target;
}

}  // namespace lockstep::runtime
