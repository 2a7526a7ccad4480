#include "compiler/driver/explain.h"
#include "compiler/driver/load_model.h"
#include "compiler/driver/with_compiler.h"
#include "compiler/pipeline.h"
#include "compiler/printing.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Compression.h"
#include "ops/control_flow.h"
#include "ops/core/location.h"
#include "ops/mesh.h"
#include "ops/program.h"
#include "passes/stage.h"
#include "runtime/base/messages.h"
#include "runtime/plan/access.h"

namespace lockstep::driver {
namespace {

// The last pass after which the graph still has the whole batch's shapes.
constexpr llvm::StringLiteral kGraphStage = "insert-collectives";

std::string describeType(mlir::Type type) {
  std::string text;
  llvm::raw_string_ostream(text) << type;
  // Alone, a type is printed as !ls.tensor<...>.
  return llvm::StringRef(text).split('<').second.drop_back().str();
}

// A loop or a branch is drawn as the ops of its bodies. Its arguments stand for its operands, and
// its results for what its first body yields.
mlir::Value throughLoops(mlir::Value value) {
  mlir::Operation* op = producerOf(value);
  const auto bodies = bodiesOf(op);
  if (bodies.empty()) return value;
  if (auto argument = llvm::dyn_cast<mlir::BlockArgument>(value))
    return throughLoops(op->getOperand(argument.getArgNumber()));
  return throughLoops(
      bodies[0]->back().getOperand(llvm::cast<mlir::OpResult>(value).getResultNumber()));
}

// Those that a buffer or one of the model's outputs is computed from.
llvm::DenseSet<mlir::Operation*> forwardOps(llvm::ArrayRef<mlir::Operation*> ops) {
  llvm::DenseSet<mlir::Operation*> needed;
  llvm::DenseSet<mlir::Value> values;
  for (mlir::Operation* op : llvm::reverse(ops)) {
    auto state = llvm::isa<UpdateOp>(op) ? op->getOperand(0).getDefiningOp<StateOp>() : nullptr;
    const bool returned =
        llvm::isa<OutputOp>(op) && sourceOf(op->getLoc()).module != kOptimizerModule;
    // What a stage sends on to later ones is of its forward pass.
    auto send = llvm::dyn_cast<SendOp>(op);
    const bool sentOn = send &&
                        send.getStage() > op->getParentOfType<ProgramOp>().getPipelineStage() &&
                        sourceOf(op->getLoc()).module != kOptimizerModule;
    if (returned || sentOn || (state && state.getKind() == "buffer")) needed.insert(op);
    if (!needed.contains(op)) continue;
    for (mlir::OpOperand& operand : op->getOpOperands()) {
      // A bucket may hold gradients beside the loss.
      if (op->hasTrait<UpdatesOperands>() &&
          !values.contains(op->getResult(operand.getOperandNumber())))
        continue;
      const mlir::Value value = throughLoops(operand.get());
      values.insert(value);
      needed.insert(value.getDefiningOp());
    }
  }
  return needed;
}

std::vector<runtime::Explanation::Op> describeGraph(mlir::ModuleOp module) {
  std::vector<runtime::Explanation::Op> graph;
  llvm::DenseMap<mlir::Operation*, size_t> numbers;
  std::vector<mlir::Operation*> ops;
  for (ProgramOp program : module.getOps<ProgramOp>())
    llvm::append_range(ops, opsIn(*program.getBody()));
  llvm::erase_if(ops, llvm::IsaPred<LoopOp, ScanOp, WhileOp, CondOp, YieldOp>);
  const llvm::DenseSet<mlir::Operation*> forward = forwardOps(ops);
  for (mlir::Operation& op : llvm::make_pointee_range(ops)) {
    numbers[&op] = graph.size();
    SourceLine source = sourceOf(op.getLoc());
    llvm::StringRef label;
    if (auto name = op.getAttrOfType<mlir::StringAttr>("name")) label = name;
    if (auto state = llvm::dyn_cast<StateOp>(op)) {
      label = state.firstName();
      source.module = label.contains('.') ? label.rsplit('.').first.str() : "";
      if (llvm::is_contained({"optimizer", "step", "seed"}, state.getKind()))
        source.module = kOptimizerModule;
    }
    runtime::Explanation::Op& entry = graph.emplace_back(runtime::Explanation::Op{
        .name = op.getName().stripDialect().str(),
        .label = label.str(),
        .module = source.module,
        .source = source.file.empty() ? "" : source.file + ":" + std::to_string(source.line),
        .forward = forward.contains(&op)});
    for (const mlir::Value operand : op.getOperands())
      entry.operands.push_back(numbers.lookup(throughLoops(operand).getDefiningOp()));
    for (const mlir::Type type : op.getResultTypes()) entry.types.push_back(describeType(type));
  }
  return graph;
}

std::string compressed(llvm::StringRef text) {
  llvm::SmallVector<uint8_t> bytes;
  llvm::compression::zlib::compress(llvm::arrayRefFromStringRef(text), bytes, 4);
  return llvm::toStringRef(bytes).str();
}

}  // namespace

runtime::Explanation Explain(const runtime::Plan& plan, bool withStages) {
  runtime::Explanation explanation;
  bool hasGraph = false;
  std::string diagnostics;
  llvm::raw_string_ostream out(diagnostics);
  const absl::Status status = withCompiler(out, "the plan", [&](mlir::MLIRContext& context) {
    std::optional<Model> model = modelOf(plan, "the plan", context);
    if (!model) return false;
    Recipe recipe;
    recipe.readToml(runtime::TextOf(plan.program().recipe()), "recipe");
    auto observe = [&](size_t, llvm::StringRef stage) {
      if (withStages)
        explanation.stages.push_back({stage.str(), compressed(printDump(*model->module))});
      if (stage == kGraphStage) {
        explanation.graph = describeGraph(*model->module);
        hasGraph = true;
      }
      return mlir::success(withStages || !hasGraph);
    };
    return compile(*model, recipe, observe, Extent::Commands).has_value() ||
           (hasGraph && !withStages);
  });
  if (!status.ok())
    runtime::PrintWarning("the report lacks some of the IR, which this release cannot compile: " +
                          diagnostics + std::string(status.message()));
  return explanation;
}

}  // namespace lockstep::driver
