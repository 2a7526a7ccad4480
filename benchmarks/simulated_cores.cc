// A library for LD_PRELOAD, under which one thread plays a machine of SIMULATED_CORES cores.
//
// It stands in for libgomp, so it serves oneDNN as well as the runtime. The members of a team are
// coroutines, each with the processor time that it has used. The one that has used least runs next,
// until it ends, reaches a barrier or finishes a piece of a BalancedFor. So work is taken over as
// it would be on cores of equal speed. The main thread's monotonic clock shows the time on such a
// machine if barriers were free: it advances by the processor time outside parallel regions, and by
// the slowest member's inside. A profile therefore gives each command's critical path.
//
// The file SIMULATED_BARRIERS gets a line for each barrier, of which a region's end is one: the
// clock before its work, the sum of the members' times and the longest of them, all in nanoseconds,
// and the number of members. benchmarks/threads.py reads it. Only the main thread may start teams.

#include <sched.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <deque>
#include <fstream>
#include <memory>
#include <ranges>

namespace {

constexpr int64_t kSecond = 1'000'000'000;

[[noreturn]] void Fail(const char* why) {
  std::fprintf(stderr, "simulated_cores: %s\n", why);
  std::_Exit(1);
}

const char* Setting(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) Fail("set SIMULATED_CORES to a number, and SIMULATED_BARRIERS to a path");
  return value;
}

int Cores() { return static_cast<int>(std::strtol(Setting("SIMULATED_CORES"), nullptr, 10)); }

bool IsMainThread() {
  thread_local const bool kIsMain = syscall(SYS_gettid) == getpid();
  return kIsMain;
}

// Of this thread's processor time, without what reading it takes.
class Stopwatch {
 public:
  Stopwatch() {
    for (int i = 0; i < 1000; ++i) {
      Start();
      reading_ = std::min(reading_, Now() - start_);
    }
  }

  void Start() { start_ = Now(); }
  [[nodiscard]] int64_t Elapsed() const { return std::max<int64_t>(Now() - start_ - reading_, 1); }

 private:
  static int64_t Now() {
    timespec time{};
    syscall(SYS_clock_gettime, CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * kSecond + time.tv_nsec;
  }

  int64_t start_ = 0, reading_ = kSecond;
};

class Machine {
 public:
  enum class State : uint8_t { kReady, kAtBarrier, kDone };

  // It is never destroyed, since the clock may be read until the process ends.
  static Machine& Get() {
    static auto* const kMachine = new Machine;
    return *kMachine;
  }

  [[nodiscard]] int members() const { return size_; }
  [[nodiscard]] int member() const { return running_; }

  int64_t Clock() {
    if (size_ > 1) return clock_;
    clock_ += watch_.Elapsed();
    watch_.Start();
    return clock_;
  }

  void Run(void (*body)(void*), void* argument, int size) {
    if (size_ > 1 || !IsMainThread()) Fail("only one CPU device can be simulated");
    if (size == 1) return body(argument);
    Clock();
    body_ = body;
    argument_ = argument;
    size_ = size;
    while (std::ssize(members_) < size) getcontext(&members_.emplace_back().context);
    for (Member& member : Team()) {
      member.state = State::kAtBarrier;
      member.context.uc_stack = {.ss_sp = member.stack.get(), .ss_size = kStackBytes};
      makecontext(&member.context, Enter, 0);
    }
    while (members_[0].state != State::kDone) RunToBarrier();
    size_ = 1;
    running_ = 0;
    watch_.Start();
  }

  void Pause(State state) {
    if (size_ == 1) return;
    Member& member = members_[running_];
    member.used += watch_.Elapsed();
    member.state = state;
    swapcontext(&member.context, &scheduler_);
    watch_.Start();
  }

 private:
  static constexpr size_t kStackBytes = size_t{2} << 20;

  struct Member {
    ucontext_t context{};
    std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
    State state = State::kDone;
    int64_t used = 0;  // since the last barrier
  };

  Machine() {
    if (!log_) Fail("cannot write the file SIMULATED_BARRIERS");
  }

  std::ranges::subrange<std::deque<Member>::iterator> Team() {
    return {members_.begin(), members_.begin() + size_};
  }

  static void Enter() {
    Machine& machine = Get();
    machine.watch_.Start();
    machine.body_(machine.argument_);
    machine.Pause(State::kDone);
  }

  void RunToBarrier() {
    for (Member& member : Team()) {
      if (member.state == State::kAtBarrier) member.state = State::kReady;
      member.used = 0;
    }
    while (true) {
      const auto next = std::ranges::min_element(Team(), {}, [](const Member& member) {
        return member.state == State::kReady ? member.used : INT64_MAX;
      });
      if (next->state != State::kReady) break;
      running_ = static_cast<int>(next - members_.begin());
      swapcontext(&scheduler_, &next->context);
    }
    int64_t total = 0;
    int64_t longest = 0;
    for (const Member& member : Team()) {
      total += member.used;
      longest = std::max(longest, member.used);
    }
    log_ << clock_ << ' ' << total << ' ' << longest << ' ' << size_ << '\n' << std::flush;
    clock_ += longest;
  }

  std::ofstream log_{Setting("SIMULATED_BARRIERS")};
  Stopwatch watch_;
  int64_t clock_ = 0;
  void (*body_)(void*) = nullptr;
  void* argument_ = nullptr;
  int size_ = 1, running_ = 0;
  std::deque<Member> members_;  // A context points into itself, so it must not move.
  ucontext_t scheduler_{};
};

}  // namespace

extern "C" {

int omp_get_max_threads();

void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned) {
  Machine::Get().Run(body, argument,
                     threads > 0 ? static_cast<int>(threads) : omp_get_max_threads());
}
void GOMP_barrier() { Machine::Get().Pause(Machine::State::kAtBarrier); }
void GOMP_taskyield() { Machine::Get().Pause(Machine::State::kReady); }
int omp_get_num_threads() { return Machine::Get().members(); }
int omp_get_thread_num() { return Machine::Get().member(); }
int omp_in_parallel() { return Machine::Get().members() > 1 ? 1 : 0; }

int sched_getaffinity(pid_t, size_t bytes, cpu_set_t* cores) noexcept {
  CPU_ZERO_S(bytes, cores);
  for (int core = 0; core < Cores(); ++core) CPU_SET_S(core, bytes, cores);
  return 0;
}

int clock_gettime(clockid_t clock, timespec* time) noexcept {
  if (clock != CLOCK_MONOTONIC || !IsMainThread())
    return static_cast<int>(syscall(SYS_clock_gettime, clock, time));
  const int64_t now = Machine::Get().Clock();
  *time = {.tv_sec = now / kSecond, .tv_nsec = now % kSecond};
  return 0;
}

}  // extern "C"
