#include "runtime/session/cpu_quota.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace lockstep::runtime {
namespace {

using Path = std::filesystem::path;

bool ListsCpu(std::string_view names) {
  return absl::StrContains(absl::StrCat(",", names, ","), ",cpu,");
}

struct Group {
  Path path;  // within its hierarchy
  bool version1;
};

// Lines are "number:controllers:path". Version 2 lists no controllers, and has those that no
// hierarchy of version 1 has taken.
std::optional<Group> FindGroup(const Path& root) {
  std::optional<Group> group;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string_view> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (ListsCpu(fields[1])) return Group{fields[2], true};
    if (fields[1].empty()) group = Group{fields[2], false};
  }
  return group;
}

Path Unescaped(std::string_view field) {
  return absl::StrReplaceAll(field,
                             {{"\\040", " "}, {"\\011", "\t"}, {"\\012", "\n"}, {"\\134", "\\"}});
}

// The folders of the group and of those above it. A container's mount shows only a subtree, and of
// several mounts the one that shows the most is taken.
std::vector<Path> FindFolders(const Path& root, const Group& group) {
  std::vector<Path> most;
  std::ifstream file(root / "proc/self/mountinfo");
  for (std::string line; std::getline(file, line);) {
    // "id parent device subtree folder options [tags] - type source options"
    const std::vector<std::string_view> fields = absl::StrSplit(line, ' ');
    const size_t dash = std::ranges::find(fields, "-") - fields.begin();
    if (dash < 6 || dash + 3 >= fields.size()) continue;
    if (fields[dash + 1] != (group.version1 ? "cgroup" : "cgroup2")) continue;
    if (group.version1 && !ListsCpu(fields[dash + 3])) continue;

    const Path below = group.path.lexically_relative(Unescaped(fields[3]));
    if (below.empty() || *below.begin() == "..") continue;
    std::vector<Path> folders = {root / Unescaped(fields[4]).relative_path()};
    for (const Path& name : below) {
      if (name != ".") folders.push_back(folders.back() / name);
    }
    if (folders.size() > most.size()) most = std::move(folders);
  }
  return most;
}

// Without a limit, version 1 has the quota -1 and version 2 has "max".
std::optional<double> ReadCores(const Path& folder, bool version1) {
  int64_t quota = 0;
  int64_t period = 0;
  if (version1) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  } else {
    std::ifstream(folder / "cpu.max") >> quota >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<double>(quota) / static_cast<double>(period);
}

}  // namespace

std::vector<CpuQuota> ReadCpuQuotas(const Path& root) {
  std::vector<CpuQuota> quotas;
  const std::optional<Group> group = FindGroup(root);
  if (!group) return quotas;
  for (const Path& folder : FindFolders(root, *group)) {
    const std::optional<double> cores = ReadCores(folder, group->version1);
    // Containers see one group under different paths, but with the same inode.
    struct stat facts{};
    if (cores && stat(folder.c_str(), &facts) == 0) {
      quotas.push_back({static_cast<int64_t>(facts.st_ino), *cores});
    }
  }
  return quotas;
}

}  // namespace lockstep::runtime
