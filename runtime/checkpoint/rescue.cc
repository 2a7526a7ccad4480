#include "runtime/checkpoint/rescue.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "runtime/io/files.h"

namespace lockstep::runtime {

namespace fs = std::filesystem;

std::vector<fs::path> RescueFolders(std::string_view run) {
  std::error_code ignored;
  const char* home = std::getenv("HOME");
  std::vector<fs::path> folders;
  for (const fs::path& parent :
       {fs::current_path(ignored), fs::temp_directory_path(ignored),
        fs::path(home == nullptr ? "" : home), fs::path("/var/tmp"), fs::path("/dev/shm")}) {
    fs::path folder = parent / absl::StrCat("lockstep-rescued-", run);
    if (!parent.empty() && std::ranges::count(folders, folder) == 0)
      folders.push_back(std::move(folder));
  }
  return folders;
}

absl::Status MakeRescueFolder(const fs::path& folder) {
  if (mkdir(folder.c_str(), 0700) == 0 || errno == EEXIST) return absl::OkStatus();
  return FileError("make", folder);
}

}  // namespace lockstep::runtime
