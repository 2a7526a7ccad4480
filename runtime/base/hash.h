// A fingerprint of bytes, for noticing accidents. It is the same on every machine.

#ifndef RUNTIME_BASE_HASH_H_
#define RUNTIME_BASE_HASH_H_

#include <xxhash.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace lockstep::runtime {

inline uint64_t HashOf(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace lockstep::runtime

#endif  // RUNTIME_BASE_HASH_H_
