// Reads whatever `lockstep compile` takes: an archive, a dump or a plan.

#ifndef COMPILER_DRIVER_LOAD_MODEL_H_
#define COMPILER_DRIVER_LOAD_MODEL_H_

#include <filesystem>
#include "absl/status/statusor.h"
#include "compiler/model.h"
#include "ops/program.h"
#include "runtime/io/tensor.h"
#include "runtime/plan/plan_file.h"

namespace lockstep::driver {

// These two carry the runtime's errors into the compiler, as a ProgramError.
inline void check(const absl::Status& status) {
  expect(status.ok(), std::string(status.message()));
}

template <typename T>
std::shared_ptr<T> take(absl::StatusOr<T> value) {
  check(value.status());
  return std::make_shared<T>(*std::move(value));
}

// Null after an error has been reported.
std::optional<Model> loadModel(const std::filesystem::path& path, mlir::MLIRContext& context);

runtime::TensorView describe(StateOp state, std::span<const std::byte> bytes);

// The graph that a plan was compiled from, with weights that point into it. `path` is for errors.
std::optional<Model> modelOf(const runtime::Plan& plan, const std::filesystem::path& path,
                             mlir::MLIRContext& context);

}  // namespace lockstep::driver

#endif  // COMPILER_DRIVER_LOAD_MODEL_H_
