#include "passes/stage.h"

#include "llvm/ADT/StringExtras.h"
#include "mlir/IR/BuiltinOps.h"
#include "ops/control_flow.h"

namespace lockstep {
namespace {

// Unwinds a pass whose error has been reported.
struct Reported : std::exception {};

class StagePass : public mlir::PassWrapper<StagePass, mlir::OperationPass<mlir::ModuleOp>> {
 public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(StagePass)
  explicit StagePass(const Stage& stage) : stage_(stage) {}

  llvm::StringRef getName() const override { return stage_.name; }
  llvm::StringRef getArgument() const override { return stage_.name; }
  llvm::StringRef getDescription() const override { return stage_.summary; }
  void getDependentDialects(mlir::DialectRegistry& registry) const override {
    if (stage_.addDialects) stage_.addDialects(registry);
  }

  void runOnOperation() override {
    lockstep::Pass pass{findProgram(getOperation()), {}, Builder(&getContext())};
    if (!pass.program) return signalPassFailure();
    try {
      pass.b.setLocation(pass.program.getLoc());
      pass.recipe.readToml(pass.program.getRecipe().value_or(""), "recipe");
      for (ProgramOp program : pass.programs()) {
        pass.program = program;
        pass.b.setLocation(program.getLoc());
        stage_.run(pass);
        if (stage_.runsOnce()) break;
      }
      for (ProgramOp program : getOperation().getOps<ProgramOp>()) program.setStage(stage_.name);
      setVersion(getOperation());
    } catch (const ProgramError& error) {
      if (failed(error.reportAt(pass.b.location()))) signalPassFailure();
    } catch (const Reported&) {
      signalPassFailure();
    }
  }

 private:
  Stage stage_;
};

}  // namespace

InputOp Pass::findInput(llvm::StringRef key, llvm::StringRef name, std::optional<int64_t> axis) {
  llvm::SmallVector<llvm::StringRef> names;
  for (InputOp input : body().getOps<InputOp>()) {
    names.push_back(input.getName());
    if (input.getName() != name) continue;
    if (!axis || *axis < input.getType().rank()) return input;
    fail(input, key + " names axis " + llvm::Twine(*axis) + " of '" + name + "', whose shape is " +
                    str(input.getType().getShape()));
  }
  fail(program, key + " names '" + name + "', which is not an input",
       "the inputs are " + llvm::join(names, ", "));
}

void Pass::refuseLoops(const llvm::Twine& who) {
  for (LoopOp op : opsIn<LoopOp>(body()))
    fail(op, who + " cannot yet work on a program with a loop");
}

void Pass::fail(mlir::Operation* op, const llvm::Twine& message, const llvm::Twine& note) {
  {
    mlir::InFlightDiagnostic error = mlir::emitError(op->getLoc(), message);
    if (!note.str().empty()) error.attachNote() << note;
  }
  throw Reported();
}

std::unique_ptr<mlir::Pass> createPass(const Stage& stage) {
  return std::make_unique<StagePass>(stage);
}

ProgramOp findProgram(mlir::ModuleOp module) {
  auto programs = llvm::to_vector(module.getOps<ProgramOp>());
  bool staged = programs.size() > 1;
  for (auto [stage, program] : llvm::enumerate(programs))
    staged &= program.getPipelineStage() == static_cast<int64_t>(stage);
  if (programs.size() == 1 || staged) return programs.front();
  mlir::emitError(module.getLoc(), "expected exactly one ls.program, or one for each stage");
  return {};
}

void setVersion(mlir::ModuleOp module) {
  module->setAttr(kVersionAttribute, mlir::Builder(module).getI64IntegerAttr(kIrVersion));
}

}  // namespace lockstep
