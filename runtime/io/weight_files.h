// A model's weights as they are usually kept: in one file, or in the folder that transformers'
// save_pretrained writes, where a large model is in numbered shards with an index.

#ifndef RUNTIME_IO_WEIGHT_FILES_H_
#define RUNTIME_IO_WEIGHT_FILES_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/io/safetensors.h"

namespace lockstep::runtime {

class WeightFiles {
 public:
  // Each path is a file of tensors, such a folder, or its index. A shard brings the others with it.
  // `used` is as for TensorFile::Open.
  static absl::StatusOr<WeightFiles> Open(std::span<const std::string> paths, NameFilter used);

  [[nodiscard]] const TensorMap& tensors() const { return tensors_; }

  // Of the tensors' bytes, whichever files they are in. Of a large tensor that is `sampled`, it
  // reads only both ends.
  [[nodiscard]] uint64_t Checksum(NameFilter sampled) const;

  // Takes bytes of a tensor out of resident memory.
  void Evict(std::span<const std::byte> bytes) const;

  // Call this after reading the tensors. It fails if a file was written to meanwhile.
  [[nodiscard]] absl::Status CheckUnchanged() const;

 private:
  WeightFiles() = default;

  std::vector<TensorFile> files_;
  TensorMap tensors_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_IO_WEIGHT_FILES_H_
