// From a model to a plan.

#ifndef COMPILER_PIPELINE_H_
#define COMPILER_PIPELINE_H_

#include <deque>
#include <optional>

#include "compiler/model.h"
#include "passes/stage.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep {

// Every dialect that appears in a dump, and every pass in order.
void registerDialects(mlir::DialectRegistry& registry);
std::vector<Stage> allStages();

struct CompiledPlan {
  plan::ProgramT program;
  // For each state. They point into the Model, or into `storage`.
  std::vector<std::span<const std::byte>> initialValues;
  std::deque<std::vector<std::byte>> storage;
};

// Is given the module as it comes in (number 0), and after each pass. Failure stops the compiler.
using StageObserver = llvm::function_ref<mlir::LogicalResult(size_t number, llvm::StringRef stage)>;

// The commands alone are quicker to make, and enough to predict memory.
enum class Extent : uint8_t { Commands, Everything };

// Runs the passes that the model has not been through, which for a dump may be few. Null after an
// error has been reported.
std::optional<CompiledPlan> compile(Model& model, const Recipe& recipe, StageObserver observe = {},
                                    Extent extent = Extent::Everything);

}  // namespace lockstep

#endif  // COMPILER_PIPELINE_H_
