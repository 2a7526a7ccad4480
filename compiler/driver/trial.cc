#include "compiler/driver/trial.h"

#include "runtime/plan/version.h"

namespace lockstep::driver {

std::optional<flatbuffers::DetachedBuffer> compileForTrial(
    const Model& model, const Recipe& recipe, bool silent,
    llvm::function_ref<mlir::LogicalResult(mlir::ModuleOp, llvm::StringRef)> observe) {
  Model copy{model.module.get().clone(), model.weights, /*lacksWeights=*/true};
  const mlir::ScopedDiagnosticHandler quiet(
      copy.module->getContext(), [&](mlir::Diagnostic& diagnostic) {
        return mlir::success(silent || diagnostic.getSeverity() != mlir::DiagnosticSeverity::Error);
      });
  const auto afterStage = [&](size_t, llvm::StringRef stage) {
    return observe ? observe(*copy.module, stage) : mlir::success();
  };
  std::optional<CompiledPlan> plan = compile(copy, recipe, afterStage, Extent::Commands);
  if (!plan) return std::nullopt;
  plan->program.producer = runtime::kVersion;
  flatbuffers::FlatBufferBuilder packed;
  packed.Finish(plan::Program::Pack(packed, &plan->program));
  return packed.Release();
}

}  // namespace lockstep::driver
