#include "compiler/import/import.h"

#include <new>

#include "compiler/import/archive.h"
#include "compiler/import/context.h"
#include "compiler/import/exported_program.h"
#include "compiler/import/graph_importer.h"
#include "compiler/import/guards.h"
#include "compiler/import/op_table.h"
#include "compiler/import/signature.h"
#include "mlir/IR/Diagnostics.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "ops/program.h"

namespace lockstep {
namespace {

// An entry of the table makes all of an op's results, whether or not the model uses them.
void eraseUnused(mlir::Block& body) {
  for (mlir::Operation& op : llvm::make_early_inc_range(llvm::reverse(body))) {
    if (op.getNumResults() > 0 && mlir::isOpTriviallyDead(&op)) op.erase();
  }
}

std::optional<Model> import(const std::filesystem::path& path, mlir::MLIRContext& mlirContext) {
  const pt2::Archive archive(path);
  const pt2::ExportedProgram program = pt2::readProgram(archive);

  Model model;
  pt2::Context context(mlirContext, program);
  Builder& b = context.builder();
  model.module = mlir::ModuleOp::create(b.location());
  mlir::OperationState state(b.location(), ProgramOp::getOperationName());
  mlir::Block& body = state.addRegion()->emplaceBlock();
  model.module->push_back(mlir::Operation::create(state));
  b.setInsertionPointToEnd(&body);

  pt2::Signature signature(context, program);
  const std::vector<pt2::Object> arguments = signature.begin(archive, model);
  pt2::requireGuards(context, program, arguments);
  const auto results = pt2::importGraph(context, program.graph, arguments);
  if (!results) return std::nullopt;
  signature.finish(*results);
  eraseUnused(body);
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
  mlir::emitError(mlir::UnknownLoc::get(&context))
      << "cannot import " << path.string() << ": " << problem;
  return std::nullopt;
}

std::vector<std::string> supportedOps() { return pt2::OpTable().names(); }

}  // namespace lockstep
