#include "tools/compile.h"

#include "compiler/pipeline.h"
#include "runtime/io/files.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/plan_file.h"
#include "runtime/plan/version.h"
#include "tools/fit_memory.h"
#include "tools/load_model.h"
#include "tools/with_compiler.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDumpedWeights = "weights.safetensors";

// As in torch.optim.
double defaultWeightDecay(llvm::StringRef optimizer) { return optimizer == "adamw" ? 0.01 : 0; }

Recipe makeRecipe(ProgramOp program, const CompileOptions& options) {
  Recipe recipe;
  recipe.readToml(program.getRecipe().value_or(""), options.model.string());
  constexpr double kNotGiven = -1;
  Recipe given{.weightDecay = kNotGiven};
  auto applyTo = [&](Recipe& target) {
    if (!options.config.empty()) {
      target.readToml(runtime::AsText(take(runtime::MappedFile::Open(options.config))->bytes()),
                      options.config.string());
    }
    for (const auto& [key, value] : options.settings) target.set(key, value);
  };
  applyTo(given);
  const std::string inherited = recipe.optimizer;
  applyTo(recipe);
  // What was stored for a choice that has now changed does not carry over.
  if (given.weightDecay == kNotGiven && recipe.weightDecay == defaultWeightDecay(inherited))
    recipe.weightDecay = defaultWeightDecay(recipe.optimizer);
  if (inherited.starts_with("adam") != recipe.optimizer.starts_with("adam") ||
      recipe.optimizer == "none") {
    std::tie(recipe.momentum, recipe.nesterov, recipe.beta1, recipe.beta2, recipe.eps) =
        std::tie(given.momentum, given.nesterov, given.beta1, given.beta2, given.eps);
  }
  if (recipe.precision != "f16")
    std::tie(recipe.lossScale, recipe.lossScaleSteps) =
        std::tie(given.lossScale, given.lossScaleSteps);
  if (recipe.schedule == "constant")
    std::tie(recipe.scheduleSteps, recipe.scheduleFactor) =
        std::tie(given.scheduleSteps, given.scheduleFactor);
  if (recipe.microBatch == 0) recipe.inexactMicroBatch = given.inexactMicroBatch;
  return recipe;
}

// Writes the weights that all the dumps refer to.
void prepareDumps(const Model& model, const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  expect(!error, "cannot make " + folder.string() + ": " + error.message());
  runtime::TensorMap tensors;
  for (StateOp state : findProgram(*model.module).getBody()->getOps<StateOp>()) {
    const auto found = model.weights.find(state.firstName().str());
    if (!state.getInit() && found != model.weights.end())
      tensors[found->first] = describe(state, found->second);
  }
  check(runtime::WriteSafetensors(folder / kDumpedWeights, tensors));
}

void writeDump(const Model& model, const fs::path& folder, size_t number, llvm::StringRef stage) {
  ProgramOp program = findProgram(*model.module);
  program.setWeights(kDumpedWeights);
  const std::string name =
      (number < 10 ? "0" : "") + std::to_string(number) + "-" + stage.str() + ".mlir";
  check(runtime::WriteFileAtomically(folder / name, printModule(*model.module)));
}

bool compileOrReport(const CompileOptions& options, mlir::MLIRContext& context) {
  std::error_code ignored;
  expect(!fs::equivalent(options.model, options.output, ignored) ||
             runtime::LooksLikePlan(options.model),
         "the plan would overwrite the model, " + options.model.string());
  std::optional<Model> model = loadModel(options.model, context);
  if (!model) return false;
  model->lacksWeights |= options.noWeights;
  Recipe recipe = makeRecipe(findProgram(*model->module), options);
  if (options.memoryLimit && !fitMemory(*model, recipe, *options.memoryLimit, options.forecast))
    return false;
  if (!options.dumpDir.empty()) prepareDumps(*model, options.dumpDir);
  std::optional<CompiledPlan> plan =
      compile(*model, recipe, [&](size_t number, llvm::StringRef stage) {
        if (!options.dumpDir.empty()) writeDump(*model, options.dumpDir, number, stage);
        return mlir::success();
      });
  if (!plan) return false;
  plan->program.producer = runtime::kVersion;
  check(runtime::WritePlan(options.output, std::move(plan->program), plan->initialValues));
  return true;
}

}  // namespace

absl::Status Compile(const CompileOptions& options) {
  return withCompiler(llvm::errs(), options.model.string(), [&](mlir::MLIRContext& context) {
    return compileOrReport(options, context);
  });
}

}  // namespace lockstep::cli
