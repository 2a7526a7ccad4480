#include "compiler/import/import.h"

#include <new>

#include "compiler/import/archive.h"
#include "compiler/import/context.h"
#include "compiler/import/control_flow.h"
#include "compiler/import/exported_program.h"
#include "compiler/import/graph_importer.h"
#include "compiler/import/guards.h"
#include "compiler/import/lost_backward.h"
#include "compiler/import/op_table.h"
#include "compiler/import/signature.h"
#include "compiler/import/update.h"
#include "compiler/modes.h"
#include "llvm/ADT/StringExtras.h"
#include "mlir/IR/Diagnostics.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "ops/core/blocks.h"
#include "ops/program.h"

namespace lockstep {
namespace {

// An entry of the table makes all of an op's results, whether or not the model uses them. Loops and
// branches stay, since a value may have escaped from one.
void eraseUnused(mlir::Block& body) {
  for (mlir::Operation& op : llvm::make_early_inc_range(llvm::reverse(body))) {
    if (op.getNumResults() > 0 && op.getNumRegions() == 0 && mlir::isOpTriviallyDead(&op))
      op.erase();
  }
}

// lockstep.export traces each mode, so what its graphs say of training is meant in both.
void fixModes(mlir::ModuleOp module, mlir::Block& body) {
  module->setAttr(kTracedModesAttribute, mlir::UnitAttr::get(module.getContext()));
  for (IfTrainingOp choice : opsIn<IfTrainingOp>(body))
    choice.getEvaluationMutable().assign(choice.getTraining());
}

void noteExampleShapes(const pt2::Context& context, mlir::Block& body, Model& model) {
  for (InputOp input : body.getOps<InputOp>()) {
    std::vector<int64_t>& shape = model.exampleShapes[input.getName().str()];
    for (const Size& extent : input.getType().getShape())
      shape.push_back(context.hint(extent).value_or(1));
  }
}

// Null after an error has been reported. With a `model`, the weights are read into it.
mlir::OwningOpRef<mlir::ModuleOp> importProgram(const pt2::ExportedProgram& program,
                                                mlir::MLIRContext& mlirContext,
                                                const pt2::Archive& archive, Model* model) {
  pt2::Context context(mlirContext, program.graph);
  Builder& b = context.builder();
  mlir::OwningOpRef<mlir::ModuleOp> module = mlir::ModuleOp::create(b.location());
  ProgramOp frame = addProgram(*module);
  if (program.annotations && program.annotations->round)
    frame.setRoundAttr(b.getI64IntegerAttr(*program.annotations->round));
  mlir::Block& body = *frame.getBody();
  b.setInsertionPointToEnd(&body);

  pt2::Signature signature(context, program);
  const std::vector<pt2::Object> arguments = signature.begin();
  if (model != nullptr) {
    signature.readWeights(archive, *model);
    noteExampleShapes(context, body, *model);
  }
  pt2::requireGuards(context, program, arguments);
  const auto results = pt2::importGraph(context, program.graph, arguments);
  if (!results) return nullptr;
  const std::vector<std::string> rivals = signature.finish(*results);
  if (program.annotations) fixModes(*module, body);
  expect(b.getInsertionBlock() == &body, "the archive is malformed: a loop or a branch has no end");
  eraseUnused(body);
  if (failed(pt2::verifyNothingEscapes(body))) return nullptr;

  if (!rivals.empty()) {
    refuseFor(*module, Use::Training, b.getUnknownLoc(),
              "forward returns a dict of several scalars (" + llvm::join(rivals, ", ") +
                  "), and none is called 'loss'; give that name to the one to train on");
  }
  if (const std::optional<SourceLine> line = pt2::findLostBackward(program)) {
    refuseFor(*module, Use::Training, makeLocation(&mlirContext, *line),
              "this calls a `forward` that belongs to none of the model's modules, as that of a "
              "custom autograd.Function or a reentrant checkpoint does, and torch.export drops "
              "their backward; write the archive with lockstep.export, which keeps it");
  }
  return module;
}

// A model that cannot be evaluated can still be trained.
void importEvaluation(const pt2::Programs& programs, const pt2::Archive& archive,
                      mlir::ModuleOp module) {
  std::string problem = programs.evaluationRefusal;
  mlir::Location location = module.getLoc();
  if (programs.evaluation) {
    const mlir::ScopedDiagnosticHandler keep(module.getContext(), [&](mlir::Diagnostic& error) {
      if (!problem.empty() || error.getSeverity() != mlir::DiagnosticSeverity::Error) return;
      // The report of unsupported ops has its lines in notes.
      const mlir::Diagnostic& first = error.getNotes().empty() ? error : *error.getNotes().begin();
      problem = first.str();
      location = first.getLocation();
    });
    try {
      if (auto graph = importProgram(*programs.evaluation, *module.getContext(), archive, nullptr))
        return addEvaluationGraph(module, std::move(graph));
    } catch (const ProgramError& error) {
      problem = error.what();
    }
  }
  if (!problem.empty()) {
    refuseFor(module, Use::Evaluation, location,
              "there is no graph of the model after model.eval(): " + problem);
  }
}

std::optional<Model> import(const std::filesystem::path& path, mlir::MLIRContext& context) {
  const pt2::Archive archive(path);
  const pt2::Programs programs = pt2::readPrograms(archive);
  Model model;
  model.module = importProgram(programs.main, context, archive, &model);
  if (!model.module) return std::nullopt;
  importEvaluation(programs, archive, *model.module);
  if (programs.update && !pt2::importUpdate(*programs.update, archive, model)) return std::nullopt;
  return model;
}

}  // namespace

std::optional<Model> importArchive(const std::filesystem::path& path, mlir::MLIRContext& context) {
  std::string problem;
  try {
    return import(path, context);
  } catch (const ProgramError& error) {
    problem = error.what();
  } catch (const std::bad_alloc&) {
    problem = "there is not enough memory to read it";
  }
  mlir::emitError(mlir::UnknownLoc::get(&context), problem);
  return std::nullopt;
}

std::vector<std::string> supportedOps() { return pt2::OpTable().names(); }

}  // namespace lockstep
