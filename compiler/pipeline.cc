#include "compiler/pipeline.h"

#include <malloc.h>

#include <cstring>

#include "compiler/codegen/cpu/machine_code.h"
#include "compiler/codegen/cpu/stages.h"
#include "compiler/codegen/cuda/stages.h"
#include "compiler/modes.h"
#include "compiler/plan/plan_writer.h"
#include "compiler/printing.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"
#include "ops/registry.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

bool isCuda(const Recipe& recipe) { return recipe.target == "cuda"; }

std::vector<Stage> stagesFor(const Recipe& recipe) {
  std::vector<Stage> stages = sharedStages().vec();
  llvm::erase_if(stages,
                 [&](const Stage& stage) { return stage.axis && recipe.mesh.*stage.axis == 0; });
  llvm::append_range(stages, isCuda(recipe) ? cuda::kStages : cpu::kStages);
  return stages;
}

// The number of passes that have run.
size_t stagesDone(ProgramOp program, const std::vector<Stage>& stages, const Recipe& recipe) {
  const std::optional<llvm::StringRef> last = program.getStage();
  if (!last) return 0;
  const auto found = llvm::find_if(stages, [&](const Stage& stage) { return stage.name == *last; });
  expect(found != stages.end(),
         "there is no pass named '" + *last + "' for the target " + recipe.target);
  Recipe applied;
  applied.readToml(program.getRecipe().value_or(""), "recipe");
  if (stages.end() - found > std::ssize(cpu::kStages)) applied.cpu = recipe.cpu;
  expect(applied == recipe, "this program has been through '" + *last +
                                "' with another recipe; to change the recipe, start from the "
                                "archive or from the first dump");
  return found - stages.begin() + 1;
}

bool isHollowConstant(StateOp state, const Model& model) {
  return model.lacksWeights && state.getKind() == "constant" && !state.getInit() &&
         !model.weights.contains(state.firstName().str());
}

std::span<const std::byte> initialValue(StateOp state, const Model& model, CompiledPlan& plan) {
  if ((model.lacksWeights && (state.getKind() == "parameter" || state.getKind() == "buffer")) ||
      isHollowConstant(state, model))
    return {};
  const auto size = static_cast<size_t>(state.wholeType().bytes().offset());
  if (const mlir::TypedAttr init = state.getInitAttr()) {
    const auto real = llvm::dyn_cast<mlir::FloatAttr>(init);
    const uint64_t bits =
        (real ? real.getValue().bitcastToAPInt() : llvm::cast<mlir::IntegerAttr>(init).getValue())
            .getZExtValue();
    if (bits == 0) return {};
    std::vector<std::byte>& bytes = plan.storage.emplace_back(size);
    const size_t width = byteWidth(state.getType().getElement());
    for (size_t at = 0; at < size; at += width) std::memcpy(&bytes[at], &bits, width);
    return bytes;
  }
  const auto found = model.weights.find(state.firstName().str());
  expect(found != model.weights.end() && found->second.size() == size,
         "there is no first value of the right size for '" + state.firstName() + "'");
  return found->second;
}

std::optional<CompiledPlan> runPipeline(Model& model, ProgramOp program, const Recipe& recipe,
                                        StageObserver observe, Extent extent) {
  mlir::ModuleOp module = model.module.get();
  const std::vector<Stage> stages = stagesFor(recipe);
  recipe.validate();
  size_t done = stagesDone(program, stages, recipe);
  const Use use = recipe.eval ? Use::Evaluation : Use::Training;
  if ((recipe.eval || recipe.trains()) && failed(checkUse(module, use))) return std::nullopt;
  selectGraph(module, use);

  CompiledPlan plan;
  plan.program.recipe = recipe.toToml();
  plan.program.training = !recipe.eval;
  plan.program.lacks_weights = model.lacksWeights;
  for (ProgramOp each : module.getOps<ProgramOp>()) each.setRecipe(plan.program.recipe);
  program.removeWeightsAttr();
  setVersion(module);
  plan.program.graph = printModule(module);
  if (observe && failed(observe(done, program.getStage().value_or("import")))) return std::nullopt;
  dropOtherUses(module);
  // Unless somebody is to see them, a CPU's kernels need not all be in their last forms at once.
  const bool piecewise = extent == Extent::Everything && !isCuda(recipe) && !observe && done == 0;
  // The last pass only serves the machine code.
  const size_t skipped = piecewise ? cpu::kStages.size() : extent == Extent::Commands ? 1 : 0;
  while (done + skipped < stages.size()) {
    const Stage& stage = stages[done++];
    mlir::PassManager manager(module->getContext());
    manager.addPass(createPass(stage));
    if (failed(manager.run(module)) || (observe && failed(observe(done, stage.name))))
      return std::nullopt;
  }
  // Most of the heap is free by now, and LLVM's threads would not reuse it.
  if (extent == Extent::Everything) malloc_trim(0);
  if (piecewise) {
    Pass pass{findProgram(module), recipe, Builder(module.getContext())};
    plan.program.code = cpu::compileKernels(pass);
  }

  if (failed(writeCommands(module, recipe, plan.program))) return std::nullopt;
  for (StateOp state : statesOf(module)) {
    plan.program.states[plan.initialValues.size()]->lacks_value = isHollowConstant(state, model);
    plan.initialValues.push_back(initialValue(state, model, plan));
  }
  const cpu::Target target = cpu::targetNamed(recipe.cpu);
  plan.program.target = std::make_unique<plan::TargetT>(
      isCuda(recipe)
          ? plan::TargetT{.backend = plan::Backend::Cuda, .name = cuda::kArchitecture.str()}
          : plan::TargetT{
                .backend = plan::Backend::Cpu, .name = target.name, .features = target.features});
  if (extent == Extent::Everything && !piecewise)
    plan.program.code =
        isCuda(recipe) ? cuda::emitPtx(module) : cpu::emitSharedObject(module, target);
  return plan;
}

}  // namespace

void registerDialects(mlir::DialectRegistry& registry) {
  registerGraphDialect(registry);
  cpu::registerDialects(registry);
  cuda::registerDialects(registry);
}

std::vector<Stage> allStages() {
  std::vector<Stage> stages = sharedStages().vec();
  llvm::append_range(stages, cpu::kStages);
  llvm::append_range(stages, cuda::kStages);
  return stages;
}

std::optional<CompiledPlan> compile(Model& model, const Recipe& recipe, StageObserver observe,
                                    Extent extent) {
  const ProgramOp program = findProgram(model.module.get());
  if (!program || failed(mlir::verify(model.module.get()))) return std::nullopt;
  const mlir::Location location = program->getLoc();
  try {
    return runPipeline(model, program, recipe, observe, extent);
  } catch (const ProgramError& error) {
    (void)error.reportAt(location);
    return std::nullopt;
  }
}

}  // namespace lockstep
