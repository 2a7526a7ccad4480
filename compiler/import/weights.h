// The stored tensors of an archive. Each is a strided view of a storage, which others may share.

#ifndef COMPILER_IMPORT_WEIGHTS_H_
#define COMPILER_IMPORT_WEIGHTS_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/import/exported_program.h"

namespace lockstep::pt2 {

// In elements of `width` bytes.
struct StoredView {
  // Throws unless the sizes, strides and offset are literals, and none is negative or absurd.
  StoredView(const Payload& payload, int64_t width);
  auto operator<=>(const StoredView&) const = default;

  std::string entry;
  int64_t dtype, width;
  std::vector<int64_t> sizes, strides;
  int64_t offset;
  int64_t elements = 1;
  int64_t end = 0;  // just past the last element
};

// Whether the two have a byte in common. Both must lie within their storages.
bool overlap(const StoredView& a, const StoredView& b);

struct Bytes {
  std::span<const std::byte> span;
  std::shared_ptr<const void> owner;
};

// The view's elements in row-major order: part of `storage` if they lie so already, else a copy.
Bytes rowMajor(const StoredView& view, const std::shared_ptr<const std::string>& storage);

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_WEIGHTS_H_
