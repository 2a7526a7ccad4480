#include "tools/compile.h"

#include "compiler/diagnostics.h"
#include "compiler/import/import.h"
#include "compiler/pipeline.h"
#include "compiler/plan_writer.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/thread.h"
#include "mlir/Parser/Parser.h"
#include "runtime/io/files.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/plan_file.h"
#include "runtime/plan/version.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDumpedWeights = "weights.safetensors";
// Passes recurse along chains of ops, and MLIR's parser along nested text.
constexpr unsigned kStackBytes = 1U << 30;

void check(const absl::Status& status) { expect(status.ok(), std::string(status.message())); }

template <typename T>
std::shared_ptr<T> take(absl::StatusOr<T> value) {
  check(value.status());
  return std::make_shared<T>(*std::move(value));
}

runtime::TensorView describe(StateOp state, std::span<const std::byte> bytes) {
  runtime::TensorView view{.dtype = dtypeOf(state.getType().getElement()), .bytes = bytes};
  for (const Size& extent : state.getType().getShape()) view.shape.push_back(extent.offset());
  return view;
}

std::optional<Model> parseModel(std::string_view text, const fs::path& path,
                                mlir::MLIRContext& context) {
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(text, path.string()), {});
  Model model{mlir::parseSourceFile<mlir::ModuleOp>(sources, &context)};
  if (!model.module || !findProgram(*model.module)) return std::nullopt;
  return model;
}

std::optional<Model> loadDump(const fs::path& path, mlir::MLIRContext& context) {
  std::optional<Model> model =
      parseModel(runtime::AsText(take(runtime::MappedFile::Open(path))->bytes()), path, context);
  if (!model) return model;
  ProgramOp program = findProgram(*model->module);
  const mlir::StringAttr name = program.getWeightsAttr();
  if (!name) return model;
  const auto file = take(runtime::TensorFile::Open(path.parent_path() / name.str()));
  model->storage.push_back(file);
  for (StateOp state : program.getBody()->getOps<StateOp>()) {
    if (state.getInit()) continue;
    const auto found = file->tensors().find(state.firstName().str());
    const runtime::TensorView wanted = describe(state, {});
    expect(found != file->tensors().end() && found->second.dtype == wanted.dtype &&
               found->second.shape == wanted.shape,
           name.getValue() + " has no '" + state.firstName() + "' of type " +
               nameOf(state.getType().getElement()) + str(state.getType().getShape()));
    model->weights[found->first] = found->second.bytes;
  }
  return model;
}

std::optional<Model> loadPlan(const fs::path& path, mlir::MLIRContext& context) {
  const auto plan = take(runtime::Plan::Load(path));
  std::optional<Model> model = parseModel(plan->program().graph()->string_view(), path, context);
  if (!model) return model;
  model->storage.push_back(plan);
  for (const plan::State* state : *plan->program().states()) {
    model->weights[state->names()->Get(0)->str()] = plan->InitialValue(*state);
  }
  return model;
}

std::optional<Model> loadModel(const fs::path& path, mlir::MLIRContext& context) {
  if (runtime::LooksLikePlan(path)) return loadPlan(path, context);
  return path.extension() == ".mlir" ? loadDump(path, context) : importArchive(path, context);
}

Recipe makeRecipe(ProgramOp program, const CompileOptions& options) {
  Recipe recipe;
  recipe.readToml(program.getRecipe().value_or(""), options.model.string());
  Recipe given;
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
  // What was stored for another kind of optimiser does not carry over.
  if ((inherited == "sgd") != (recipe.optimizer == "sgd")) {
    std::tie(recipe.momentum, recipe.beta1, recipe.beta2, recipe.eps) =
        std::tie(given.momentum, given.beta1, given.beta2, given.eps);
  }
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
  const Recipe recipe = makeRecipe(findProgram(*model->module), options);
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
  absl::Status status;
  llvm::thread(std::optional(kStackBytes), [&] {
    mlir::DialectRegistry registry;
    registerDialects(registry);
    mlir::MLIRContext context(registry);
    context.loadDialect<GraphDialect>();
    const DiagnosticPrinter printer(&context, llvm::errs(), options.model.string());
    try {
      if (!compileOrReport(options, context)) status = absl::InvalidArgumentError("");
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("out of memory while compiling");
    } catch (const std::exception& error) {
      status = absl::InvalidArgumentError(error.what());
    }
  }).join();
  return status;
}

}  // namespace lockstep::cli
