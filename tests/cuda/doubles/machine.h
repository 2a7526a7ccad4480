// The simulated machine that the libraries share.
//
// One lock guards it all. Every entry point holds the lock, through Enter, and so does work on a
// stream. Only a host wait lets go of it.
//
// A misuse is printed, counted and answered with an error code. A process that ends with a misuse
// or a leak on record exits with kMisuseExit, so a caller that drops the code still fails its test.

#ifndef TESTS_CUDA_DOUBLES_MACHINE_H_
#define TESTS_CUDA_DOUBLES_MACHINE_H_

#include <cuda.h>

#include <bit>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tests/cuda/doubles/failure.h"
#include "tests/cuda/doubles/memory.h"
#include "tests/cuda/doubles/settings.h"

namespace lockstep::doubles {

inline constexpr int kMisuseExit = 70;

struct Capture;
struct Queue;

// A device and its primary context.
struct Gpu {
  int ordinal = 0;
  int retains = 0;
  CUresult error = CUDA_SUCCESS;  // once set, no more work runs and every call returns it
  int64_t used_bytes = 0;
  int64_t kernels = 0;
  int64_t collectives = 0;
  int64_t waits = 0;
  std::set<int> peers;  // the GPUs whose memory it has been given access to
  std::mt19937_64 random;
  std::vector<std::shared_ptr<Queue>> busy;
};

// Whatever a handle names. Each subclass has a `kName` for messages.
struct Object {
  virtual ~Object() = default;

  Gpu* gpu = nullptr;  // whose context it belongs to, if any
};

// No handle is given out twice, so a stale one is always caught.
class Handles {
 public:
  template <typename Handle, typename T>
  void Add(Handle* handle, std::shared_ptr<T> object) {
    Require(handle != nullptr, CUDA_ERROR_INVALID_VALUE, "there is nowhere to put the ", T::kName);
    live_[++last_] = {T::kName, std::move(object)};
    *handle = std::bit_cast<Handle>(last_);
  }

  template <typename T, typename Handle>
  std::shared_ptr<T> Get(Handle handle) const {
    const auto found = live_.find(std::bit_cast<uint64_t>(handle));
    Require(found != live_.end() && found->second.name == T::kName, CUDA_ERROR_INVALID_HANDLE,
            "the ", T::kName, " is null, destroyed or something else");
    return std::static_pointer_cast<T>(found->second.object);
  }

  template <typename T, typename Handle>
  std::shared_ptr<T> Remove(Handle handle) {
    std::shared_ptr<T> object = Get<T>(handle);
    live_.erase(std::bit_cast<uint64_t>(handle));
    return object;
  }

  // How many of each kind there are: in that context, or with null anywhere.
  [[nodiscard]] std::map<std::string_view, int> Census(const Gpu* gpu) const;

 private:
  struct Entry {
    std::string_view name;
    std::shared_ptr<Object> object;
  };

  uint64_t last_ = 0x1000;
  std::map<uint64_t, Entry> live_;
};

struct Machine {
  Machine();

  void Report(std::string_view where, std::string_view misuse);

  // What a context, or with null the process, has not given back. Empty if nothing.
  [[nodiscard]] std::string Leaks(const Gpu* gpu) const;

  std::mutex lock;
  std::condition_variable_any changed;
  const Settings settings;
  bool initialized = false;
  std::vector<Gpu> gpus;
  Handles handles;
  Memory memory;
  std::vector<std::shared_ptr<Capture>> captures;  // those under way
  // For each set of communicators, how many collectives each of this process's GPUs has been given.
  // Likewise for the messages from one of its ranks to another.
  std::map<std::string, std::map<int, int64_t>> launched;
  std::map<std::string, int64_t> counts;
  std::vector<std::string> misuses;
};

Machine& TheMachine();

inline void Count(const std::string& what, int64_t more = 1) { TheMachine().counts[what] += more; }

// The calling thread's current context, or null.
Gpu*& ThreadContext();

// The context that a handle names. For the second it must be retained.
Gpu& ContextOf(CUcontext context);
Gpu& RetainedContextOf(CUcontext context);

// The current context, which must be retained. The second also answers with its error, if any.
Gpu& CurrentContext();
Gpu& HealthyContext();

// For a call that waits for the GPU while it keeps other threads out of the driver, as loading a
// kernel does. It would hang behind a collective that another of them has yet to launch.
void RequireNoStrandedCollective(const Gpu& gpu);

// The object must belong to the current context.
template <typename T, typename Handle>
std::shared_ptr<T> GetOwn(Handle handle) {
  const Gpu& current = CurrentContext();
  std::shared_ptr<T> object = TheMachine().handles.Get<T>(handle);
  Require(object->gpu == &current, CUDA_ERROR_INVALID_HANDLE, "the ", T::kName, " belongs to GPU ",
          object->gpu->ordinal, ", but the current context is of GPU ", current.ordinal);
  return object;
}

template <typename T>
std::shared_ptr<T> MakeOwn() {
  auto object = std::make_shared<T>();
  object->gpu = &HealthyContext();
  return object;
}

// Runs the body of an entry point. `translate` gives the library's code for one of the driver's.
template <typename Translate, typename Body>
auto Enter(const char* function, const Translate& translate, const Body& body) {
  using Code = decltype(translate(CUDA_SUCCESS));
  Machine& machine = TheMachine();
  const std::scoped_lock hold(machine.lock);
  try {
    try {
      body();
      return Code{};
    } catch (const Failure<CUresult>& failure) {
      throw Failure<Code>{translate(failure.code), failure.misuse};
    }
  } catch (const Failure<Code>& failure) {
    if (!failure.misuse.empty()) machine.Report(function, failure.misuse);
    return failure.code;
  }
}

// The same for the driver, which must have been initialised.
template <typename Body>
CUresult EnterDriver(const char* function, const Body& body) {
  return Enter(
      function, [](CUresult code) { return code; },
      [&] {
        Require(TheMachine().initialized, CUDA_ERROR_NOT_INITIALIZED, "cuInit must come first");
        body();
      });
}

}  // namespace lockstep::doubles

#endif  // TESTS_CUDA_DOUBLES_MACHINE_H_
