// Joins the outputs of many batches into one .safetensors file, without holding them in memory.
//
// An output with a batch axis is concatenated along it. Any other is stacked along a new first
// axis. If the remaining axes differ among batches, each is padded with zeros to the largest, and
// the int64 tensor NAME.shapes, of [batches, axes], gives every batch's true shape. Processes that
// bring their own data each count as a batch here.

#ifndef RUNTIME_DATA_OUTPUT_COLLECTOR_H_
#define RUNTIME_DATA_OUTPUT_COLLECTOR_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/io/files.h"
#include "runtime/io/tensor.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

class OutputCollector {
 public:
  // Until Finish, the outputs wait in a nameless file in the same folder as `path`.
  static absl::StatusOr<OutputCollector> Create(const plan::Program& program,
                                                std::filesystem::path path);

  // Adds the next batch's value of the program's output number `output`.
  absl::Status Add(uint32_t output, const TensorView& value);

  absl::Status Finish();

 private:
  struct Piece {
    std::vector<int64_t> shape;
    int64_t offset;  // in the waiting file
  };

  class Joiner;

  OutputCollector(const plan::Program& program, std::filesystem::path path, Descriptor waiting)
      : program_(&program),
        path_(std::move(path)),
        waiting_(std::move(waiting)),
        pieces_(program.outputs()->size()) {}

  const plan::Program* program_;
  std::filesystem::path path_;
  Descriptor waiting_;
  int64_t waiting_bytes_ = 0;
  std::vector<std::vector<Piece>> pieces_;  // by output, then by batch
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DATA_OUTPUT_COLLECTOR_H_
