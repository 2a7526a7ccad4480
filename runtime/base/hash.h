// A fingerprint of bytes, for noticing accidents. It is the same on every machine.

#ifndef RUNTIME_BASE_HASH_H_
#define RUNTIME_BASE_HASH_H_

#define XXH_STATIC_LINKING_ONLY  // for a hash state on the stack
#include <xxhash.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace lockstep::runtime {

inline uint64_t HashOf(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

// HashOf, for bytes that come in pieces.
class Checksum {
 public:
  Checksum() { XXH3_64bits_reset(&state_); }
  void Add(std::span<const std::byte> bytes) {
    XXH3_64bits_update(&state_, bytes.data(), bytes.size());
  }
  [[nodiscard]] uint64_t value() const { return XXH3_64bits_digest(&state_); }

 private:
  XXH3_state_t state_{};
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_BASE_HASH_H_
