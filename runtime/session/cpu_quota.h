// The limits that Linux's control groups put on this process's CPU time, as `docker --cpus` does.

#ifndef RUNTIME_SESSION_CPU_QUOTA_H_
#define RUNTIME_SESSION_CPU_QUOTA_H_

#include <cstdint>
#include <filesystem>
#include <vector>

namespace lockstep::runtime {

struct CpuQuota {
  int64_t group = 0;  // the same for all of a machine's processes that share the quota
  double cores = 0;
};

// The quotas of this process's cgroup and of the visible groups above it, in version 1 or 2. What
// cannot be read counts as no limit. `root` is the folder that holds proc and sys.
std::vector<CpuQuota> ReadCpuQuotas(const std::filesystem::path& root = "/");

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_CPU_QUOTA_H_
