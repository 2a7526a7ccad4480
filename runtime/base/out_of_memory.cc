#include "runtime/base/out_of_memory.h"

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string_view>
#include <tuple>

namespace lockstep::runtime {
namespace {

[[noreturn]] void Exit(std::string_view error) {
  const std::string_view note =
      ProcessMemoryLimit() ? "note: this process has a limit; raise `ulimit -v` or `ulimit -d`\n"
                           : "note: free some, or use a machine that has more\n";
  for (const std::string_view line : {error, note})
    std::ignore = write(STDERR_FILENO, line.data(), line.size());
  std::_Exit(EXIT_FAILURE);
}

extern "C" void ReportCrash(int number, siginfo_t* information, void*) {
  const bool allocation_failed = errno == ENOMEM;
  const bool own = information->si_code > 0 || information->si_pid == getpid();
  if (own && allocation_failed) ExitOutOfMemory();
  if (own && ProcessMemoryLimit())
    Exit("error: crashed, most likely because it is out of memory\n");
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

std::optional<int64_t> ProcessMemoryLimit() {
  rlim_t least = RLIM_INFINITY;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0) least = std::min(least, limit.rlim_cur);
  }
  if (least > INT64_MAX) return std::nullopt;
  return least;
}

void ExitOutOfMemory() { Exit("error: out of memory\n"); }

void ReportCrashesForWantOfMemory() {
  // Each further arena would set aside 64 MiB of addresses.
  if (ProcessMemoryLimit()) mallopt(M_ARENA_MAX, 1);
  struct sigaction action{};
  action.sa_sigaction = ReportCrash;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int number : {SIGSEGV, SIGABRT}) sigaction(number, &action, nullptr);
}

}  // namespace lockstep::runtime
