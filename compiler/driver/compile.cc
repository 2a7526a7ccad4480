#include "compiler/driver/compile.h"

#include <malloc.h>

#include <iostream>

#include "compiler/driver/choose_mesh.h"
#include "compiler/driver/dump_folder.h"
#include "compiler/driver/fit_memory.h"
#include "compiler/driver/load_model.h"
#include "compiler/driver/with_compiler.h"
#include "compiler/pipeline.h"
#include "runtime/io/files.h"
#include "runtime/io/output_path.h"
#include "runtime/plan/plan_file.h"
#include "runtime/plan/version.h"

namespace lockstep::driver {
namespace {

namespace fs = std::filesystem;

// As in torch.optim.
double defaultWeightDecay(llvm::StringRef optimizer) { return optimizer == "adamw" ? 0.01 : 0; }

// Plans that share their states must divide them alike.
void divideLike(const fs::path& path, Recipe& recipe) {
  const auto plan = take(runtime::Plan::Load(path));
  Recipe other;
  other.readToml(runtime::TextOf(plan->program().recipe()), path.string());
  expect(recipe.mesh == Recipe::Mesh() || recipe.mesh == other.mesh,
         "--like takes the other plan's mesh, so leave out --mesh");
  expect(recipe.zero == 0 || recipe.zero == other.zero,
         "--like takes the other plan's ZeRO stage, so leave out --zero");
  recipe.mesh = other.mesh;
  recipe.zero = other.zero;
  if (recipe.contextAxes.empty()) recipe.contextAxes = other.contextAxes;
  if (other.mesh == Recipe::Mesh()) return;
  for (const plan::State* state : *plan->program().states()) {
    const auto stage = state->stage() < 0 ? std::nullopt : std::optional<int64_t>(state->stage());
    recipe.layouts[state->names()->Get(0)->str()] = {state->rows(), state->inner(), stage};
  }
}

Recipe makeRecipe(ProgramOp program, const CompileOptions& options) {
  Recipe recipe;
  recipe.readToml(program.getRecipe().value_or(""), options.model.string());
  constexpr double kNotGiven = -1;
  Recipe given{.lr = kNotGiven, .weightDecay = kNotGiven};
  auto applyTo = [&](Recipe& target) {
    if (!options.config.empty()) {
      target.readToml(runtime::AsText(take(runtime::MappedFile::Open(options.config))->bytes()),
                      options.anonymousFiles ? "" : options.config.string());
    }
    for (const auto& [key, value] : options.settings) target.set(key, value);
  };
  applyTo(given);
  const std::string inherited = recipe.optimizer;
  // A new mesh takes the place of the stored one, and of all that was said about that.
  const bool namesMesh =
      llvm::any_of(options.settings, [](const auto& x) { return x.first == "mesh"; });
  if (namesMesh || given.mesh != Recipe::Mesh() || !options.like.empty()) {
    recipe.mesh = {};
    recipe.layouts.clear();
    if (given.mesh.context == 0) recipe.contextAxes.clear();
    if (given.mesh.tensor == 0) recipe.shards.clear();
  }
  applyTo(recipe);
  // Recipe::validate cannot tell a default from the same value given.
  expect(recipe.optimizer != "traced" || (given.lr == kNotGiven && given.weightDecay == kNotGiven),
         "lr and weight-decay are for a recipe's own optimizer; a torch.optim.Optimizer brings its "
         "own settings");
  // What was stored for a choice that has now changed does not carry over.
  if (given.weightDecay == kNotGiven && recipe.weightDecay == defaultWeightDecay(inherited))
    recipe.weightDecay = defaultWeightDecay(recipe.optimizer);
  if (inherited.starts_with("adam") != recipe.optimizer.starts_with("adam") ||
      recipe.optimizer == "none" || recipe.optimizer == "traced") {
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
  if (!options.like.empty()) divideLike(options.like, recipe);
  return recipe;
}

fs::path resolvePlan(const fs::path& path) {
  return *take(runtime::ResolveOutput(path, "a plan", [](std::string_view contents) {
    return runtime::StartsLikePlan(runtime::AsBytes(contents));
  }));
}

bool compileOrReport(const CompileOptions& options, mlir::MLIRContext& context) {
  resolvePlan(options.output);  // so that a refusal comes before the work
  std::optional<Model> model = loadModel(options.model, context);
  if (!model) return false;
  expect(options.noWeights || !model->lacksWeights || runtime::LooksLikePlan(options.model),
         options.model.string() +
             " holds no weights, since the model was on the meta device; compile it with "
             "--no-weights, and give the weights to `lockstep run --weights`");
  model->lacksWeights |= options.noWeights;
  Recipe recipe = makeRecipe(findProgram(*model->module), options);
  std::optional<std::string> choice;
  if (recipe.mesh.automatic) {
    expect(recipe.mesh == Recipe::Mesh{.automatic = true},
           "--mesh auto chooses every axis, so it takes no others");
    choice = chooseMesh(*model, recipe, options);
    if (!choice) return false;
    std::cerr << *choice << "\n";
  } else if (options.memoryLimit) {
    if (!fitMemory(*model, recipe, *options.memoryLimit, options.forecast)) return false;
  } else {
    const runtime::ForecastOptions& at = options.forecast;
    expect(
        at.sizes.empty() && !at.batch_size && at.devices.empty() && !at.ranks && at.split.empty(),
        "--size, --batch-size, --devices, --split and --ranks need --memory-limit or --mesh auto");
  }
  std::optional<DumpFolder> dumps;
  if (!options.dumpDir.empty()) dumps.emplace(options.dumpDir, *model, options.model);
  const auto dump = [&](size_t number, llvm::StringRef stage) {
    dumps->write(*model, number, stage);
    return mlir::success();
  };
  std::optional<CompiledPlan> plan = compile(*model, recipe, dumps ? StageObserver(dump) : nullptr);
  if (!plan) return false;
  // The packed plan is one large block, which would not fit into the holes that the IR leaves.
  model->module = nullptr;
  malloc_trim(0);
  plan->program.producer = runtime::kVersion;
  if (choice) plan->program.notes.emplace_back(std::make_unique<plan::NoteT>())->text = *choice;
  check(runtime::WritePlan(resolvePlan(options.output), std::move(plan->program),
                           plan->initialValues));
  return true;
}

}  // namespace

absl::Status Compile(const CompileOptions& options) {
  absl::Status status =
      withCompiler(llvm::errs(), options.anonymousFiles ? "" : options.model.string(),
                   [&](mlir::MLIRContext& context) { return compileOrReport(options, context); });
  if (status.ok() || !options.anonymousFiles) return status;
  llvm::errs() << status.message();
  return {status.code(), ""};
}

}  // namespace lockstep::driver
