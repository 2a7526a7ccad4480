// Reading a mapped page that its file no longer has, because the file was truncated or its disk
// failed, raises SIGBUS. A guard turns that into zeros and a flag, so that the process lives to
// report it. Whoever trusts the bytes must then look at the flag.

#ifndef RUNTIME_IO_MAPPING_GUARD_H_
#define RUNTIME_IO_MAPPING_GUARD_H_

#include <cstddef>
#include <memory>
#include <span>

namespace lockstep::runtime {

class MappingGuard {
 public:
  // Guards do nothing until this is called. Any other SIGBUS still ends the process.
  static void InstallHandler();

  MappingGuard() = default;
  // `mapping` must outlive the guard.
  explicit MappingGuard(std::span<const std::byte> mapping);

  [[nodiscard]] bool faulted() const;

  struct Slot;

 private:
  struct Release {
    void operator()(Slot* slot) const;
  };

  std::unique_ptr<Slot, Release> slot_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_IO_MAPPING_GUARD_H_
