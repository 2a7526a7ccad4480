// Tells ThreadSanitizer how libgomp orders its threads.
//
// libgomp is not instrumented and waits on futexes, so the sanitizer would take every parallel
// region for a race with the code around it. These wrappers stand in front of the two entry points
// that the runtime and oneDNN use, and declare the ordering that OpenMP guarantees. Races between
// the threads of one region are still reported, which a suppression would prevent.

#include <dlfcn.h>

#include <array>
#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
void __tsan_acquire(void* address);
void __tsan_release(void* address);
void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
void GOMP_barrier();
}
// NOLINTEND(bugprone-reserved-identifier)

namespace {

// Only the addresses of the chars matter: each names one ordering to the sanitizer.
struct Region {
  void (*body)(void*);
  void* argument;
  char begun = 0;
  char ended = 0;
  // Barriers alternate, since a thread may reach the next before another has left this one.
  std::array<char, 2> barriers{};
};

struct Membership {
  Region* region = nullptr;
  size_t barriers_passed = 0;
};

thread_local Membership membership;

void RunBody(void* argument) {
  auto* region = static_cast<Region*>(argument);
  __tsan_acquire(&region->begun);
  const Membership outer = membership;
  membership = {region, 0};
  region->body(region->argument);
  membership = outer;
  __tsan_release(&region->ended);
}

template <typename Function>
Function* FromLibgomp(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags) {
  static auto* const parallel = FromLibgomp<decltype(GOMP_parallel)>("GOMP_parallel");
  Region region{body, argument};
  __tsan_release(&region.begun);
  parallel(RunBody, &region, threads, flags);
  __tsan_acquire(&region.ended);
}

void GOMP_barrier() {
  static auto* const barrier = FromLibgomp<decltype(GOMP_barrier)>("GOMP_barrier");
  if (membership.region == nullptr) return barrier();
  char* ordering = &membership.region->barriers[membership.barriers_passed++ % 2];
  __tsan_release(ordering);
  barrier();
  __tsan_acquire(ordering);
}
