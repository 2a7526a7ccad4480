#include "runtime/session/cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <string>
#include <thread>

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
                  std::vector<bool>(CPU_SETSIZE)};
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
  double cores = 1e-6;  // so that three thirds make one
  for (size_t core = 0; core < own.allowed.size(); ++core) {
    if (!own.allowed[core]) continue;
    int64_t ranks = 0;
    for (const CoreClaim& claim : claims) {
      if (claim.machine == own.machine && claim.allowed[core]) ranks += claim.ranks;
    }
    cores += 1 / static_cast<double>(ranks);
  }
  return static_cast<int>(cores);
}

}  // namespace lockstep::runtime
