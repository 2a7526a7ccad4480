#include "compiler/driver/load_model.h"

#include "compiler/driver/migrate.h"
#include "compiler/import/import.h"
#include "compiler/import/nesting.h"
#include "compiler/plan/plan_writer.h"
#include "passes/stage.h"
#include "runtime/io/files.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/access.h"
#include "runtime/plan/plan_file.h"

namespace lockstep::driver {
namespace {

namespace fs = std::filesystem;

std::optional<Model> parseModel(std::string_view text, const fs::path& path,
                                mlir::MLIRContext& context) {
  expectShallow(text, path.string());
  Model model{parseAndMigrate(text, path.string(), context)};
  if (!model.module) return std::nullopt;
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
  for (StateOp state : statesOf(*model->module)) {
    if (state.getInit()) continue;
    const auto found = file->tensors().find(state.firstName().str());
    const runtime::TensorView wanted = describe(state, {});
    expect(found != file->tensors().end() && found->second.dtype == wanted.dtype &&
               found->second.shape == wanted.shape,
           name.getValue() + " has no '" + state.firstName() + "' of type " +
               nameOf(state.getType().getElement()) + str(state.getType().getShape()));
    for (const llvm::StringRef alias : state.getNames().getAsValueRange<mlir::StringAttr>())
      model->weights[alias.str()] = found->second.bytes;
  }
  return model;
}

std::optional<Model> loadPlan(const fs::path& path, mlir::MLIRContext& context) {
  const auto plan = take(runtime::Plan::Load(path));
  std::optional<Model> model = modelOf(*plan, path, context);
  if (model) model->storage.push_back(plan);
  return model;
}

}  // namespace

runtime::TensorView describe(StateOp state, std::span<const std::byte> bytes) {
  runtime::TensorView view{.dtype = dtypeOf(state.getType().getElement()), .bytes = bytes};
  for (const Size& extent : state.wholeType().getShape()) view.shape.push_back(extent.offset());
  return view;
}

std::optional<Model> modelOf(const runtime::Plan& plan, const fs::path& path,
                             mlir::MLIRContext& context) {
  std::optional<Model> model = parseModel(plan.program().graph()->string_view(), path, context);
  if (!model) return model;
  model->lacksWeights = plan.program().lacks_weights();
  for (const plan::State* state : *plan.program().states()) {
    if ((model->lacksWeights && runtime::IsWeight(*state)) || state->lacks_value()) continue;
    for (const std::string& name : runtime::TextsOf(state->names()))
      model->weights[name] = plan.InitialValue(*state);
  }
  return model;
}

std::optional<Model> loadModel(const fs::path& path, mlir::MLIRContext& context) {
  if (runtime::LooksLikePlan(path)) return loadPlan(path, context);
  return path.extension() == ".mlir" ? loadDump(path, context) : importArchive(path, context);
}

}  // namespace lockstep::driver
