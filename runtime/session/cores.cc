#include "runtime/session/cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

#include "absl/strings/numbers.h"
#include "runtime/base/hash.h"

namespace lockstep::runtime {
namespace {

// Containers on one machine have host names of their own, but share its kernel and its cores.
std::string MachineName() {
  std::string boot;
  if (std::ifstream("/proc/sys/kernel/random/boot_id") >> boot) return boot;
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return host.data();
}

}  // namespace

CoreClaim ClaimCores(int ranks) {
  const std::string machine = MachineName();
  CoreClaim claim{static_cast<int64_t>(HashOf(std::as_bytes(std::span(machine)))), ranks,
                  std::vector<bool>(CPU_SETSIZE), ReadCpuQuotas()};
  cpu_set_t mask;
  const bool known = sched_getaffinity(0, sizeof(mask), &mask) == 0;
  const unsigned present = std::max(1U, std::thread::hardware_concurrency());
  for (unsigned core = 0; core < CPU_SETSIZE; ++core) {
    claim.allowed[core] = known ? CPU_ISSET(core, &mask) : core < present;
  }
  return claim;
}

int CoresARank(std::span<const CoreClaim> claims, int process) {
  const CoreClaim& own = claims[process];
  double cores = 0;
  for (size_t core = 0; core < own.allowed.size(); ++core) {
    if (!own.allowed[core]) continue;
    int64_t ranks = 0;
    for (const CoreClaim& claim : claims) {
      if (claim.machine == own.machine && claim.allowed[core]) ranks += claim.ranks;
    }
    cores += 1 / static_cast<double>(ranks);
  }
  for (const CpuQuota& quota : own.quotas) {
    int64_t ranks = 0;
    for (const CoreClaim& claim : claims) {
      if (claim.machine == own.machine &&
          std::ranges::count(claim.quotas, quota.group, &CpuQuota::group) > 0) {
        ranks += claim.ranks;
      }
    }
    cores = std::min(cores, quota.cores / static_cast<double>(ranks));
  }
  return static_cast<int>(cores + 1e-6);  // so that three thirds make one
}

int ThreadsARank(int cores, int ranks) {
  if (const char* setting = std::getenv("OMP_NUM_THREADS")) {
    // It may be a list, whose later numbers are for nested parallel regions.
    const std::string_view list = setting;
    int limit = 0;
    if (absl::SimpleAtoi(list.substr(0, list.find(',')), &limit) && limit > 0) {
      cores = std::min(cores, limit / ranks);
    }
  }
  return std::max(1, cores);
}

}  // namespace lockstep::runtime
