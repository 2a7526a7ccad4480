#include "ops/program.h"

#include "llvm/ADT/StringSet.h"
#include "ops/core/blocks.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/program.cc.inc"

namespace lockstep {
namespace {

void inferAlike(ShapeInference& s, llvm::StringRef what) {
  s.expectSameElements(0, 1);
  s.same(s.operand(0).getShape(), s.operand(1).getShape(), [&] {
    return what.str() + " " + str(s.operand(0).getShape()) + " must have the shape of the value " +
           str(s.operand(1).getShape());
  });
}

mlir::LogicalResult verifyIsState(mlir::Operation* op) {
  if (op->getOperand(0).getDefiningOp<StateOp>()) return mlir::success();
  return op->emitOpError("needs an ls.state as its first operand");
}

mlir::Block& programBody(Builder& b) {
  mlir::Block* block = b.getInsertionBlock();
  while (block->getParentOp() && !llvm::isa<ProgramOp>(block->getParentOp()))
    block = block->getParentOp()->getBlock();
  return *block;
}

Tensor findState(Builder& b, llvm::StringRef kind) {
  for (StateOp state : programBody(b).getOps<StateOp>()) {
    if (state.getKind() == kind) return b(state);
  }
  return {};
}

}  // namespace

void addProgramOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/program.cc.inc"
      >();
}

mlir::LogicalResult ProgramOp::verifyRegions() {
  llvm::StringSet<> inputs;
  llvm::StringSet<> states;
  llvm::StringSet<> outputs;
  llvm::DenseSet<mlir::Value> updated;
  const std::vector<mlir::Operation*> ops = opsIn(*getBody());
  for (mlir::Operation& op : llvm::make_pointee_range(ops)) {
    if (op.getDialect() != (*this)->getDialect()) return op.emitOpError("is not a graph op");
    bool fresh = true;
    if (auto input = llvm::dyn_cast<InputOp>(op)) fresh = inputs.insert(input.getName()).second;
    if (auto output = llvm::dyn_cast<OutputOp>(op)) fresh = outputs.insert(output.getName()).second;
    if (auto state = llvm::dyn_cast<StateOp>(op)) {
      for (llvm::StringRef name : state.getNames().getAsValueRange<mlir::StringAttr>()) {
        fresh &= states.insert(name).second;
      }
    }
    if (!fresh) return op.emitOpError("repeats a name");
    if (llvm::isa<UpdateOp>(op) && !updated.insert(op.getOperand(0)).second) {
      return op.emitOpError("is the second update of its state");
    }
  }
  return mlir::success();
}

mlir::LogicalResult InputOp::verify() {
  if (const std::optional<Shape> whole = getWhole();
      whole && std::ssize(*whole) != getType().rank()) {
    return emitOpError("needs a `whole` of its own rank");
  }
  Axes named(getRagged().value_or(llvm::ArrayRef<int64_t>()));
  if (const std::optional<int64_t> axis = getBatchAxis()) named.push_back(*axis);
  for (int64_t axis : named) {
    if (axis < 0 || axis >= getType().rank()) return emitOpError("has no axis ") << axis;
  }
  if (llvm::any_of(getType().getShape(), [](const Size& size) { return size.isUnknown(); })) {
    return emitOpError("must name each of its sizes");
  }
  return mlir::success();
}

mlir::LogicalResult StateOp::verify() {
  if (getNames().empty()) return emitOpError("needs a name");
  if (!llvm::all_of(wholeType().getShape(), [](const Size& size) { return size.isConstant(); }))
    return emitOpError("must have a fixed shape");
  if (getDivided() && (getRows().value_or(0) < 1 || getInner().value_or(0) < 1))
    return emitOpError("needs `rows` and `inner` to be `divided`");
  if (getTrainable() && !isFloat(getType().getElement())) {
    return emitOpError("can only be trainable if it holds floats");
  }
  if (getInit() && !isNumber(*getInit(), getType().getElement())) {
    return emitOpError("needs an `init` of its own element type");
  }
  return mlir::success();
}

void StateOp::setDivision(const Shape& shape, int64_t rows, int64_t inner) {
  mlir::Builder b(getContext());
  setDividedAttr(ShapeAttr::get(getContext(), shape));
  setRowsAttr(b.getI64IntegerAttr(rows));
  setInnerAttr(b.getI64IntegerAttr(inner));
}

mlir::LogicalResult UpdateOp::verify() { return verifyIsState(*this); }
mlir::LogicalResult GradientOp::verify() { return verifyIsState(*this); }

void UpdateOp::inferShapes(ShapeInference& s) { inferAlike(s, "the state"); }
void GradientOp::inferShapes(ShapeInference& s) { inferAlike(s, "the parameter"); }
void WriteOp::inferShapes(ShapeInference& s) { inferAlike(s, "the target"); }

void IfTrainingOp::inferShapes(ShapeInference& s) {
  inferAlike(s, "the training result");
  s.result(s.operand());
}

void ReadSizeOp::inferShapes(ShapeInference& s) {
  expect(s.operand().rank() == 0 && s.operand().getElement().isInteger(64),
         "a size must be an int64 scalar");
}

void GuardOp::inferShapes(ShapeInference& s) {
  expect(s.operand().rank() == 0 && s.operand().getElement().isInteger(64),
         "a guard needs an int64 scalar");
}

ProgramOp addProgram(mlir::ModuleOp module) {
  mlir::OperationState state(module.getLoc(), ProgramOp::getOperationName());
  state.addRegion()->emplaceBlock();
  mlir::Operation* program = mlir::Operation::create(state);
  module.push_back(program);
  return llvm::cast<ProgramOp>(program);
}

llvm::SmallVector<StateOp> statesOf(mlir::ModuleOp module) {
  llvm::SmallVector<StateOp> states;
  llvm::StringSet<> seen;
  for (ProgramOp program : module.getOps<ProgramOp>()) {
    for (StateOp state : program.getBody()->getOps<StateOp>()) {
      if (seen.insert(state.firstName()).second) states.push_back(state);
    }
  }
  return states;
}

void addNote(Builder& b, const llvm::Twine& text) {
  const mlir::OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(&programBody(b));
  b.make<NoteOp>({}, {{"text", b.getStringAttr(text)}}, {});
}

Tensor addState(Builder& b, llvm::StringRef name, llvm::StringRef kind, TensorType type,
                double value) {
  const mlir::OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(&programBody(b));
  return b.apply<StateOp>({},
                          {{"names", b.getStrArrayAttr(name)},
                           {"kind", kind},
                           {"init", numberAttr(type.getElement(), value)}},
                          type);
}

Tensor stepCounter(Builder& b) {
  if (Tensor existing = findState(b, "step")) return existing;
  const Tensor step = addState(b, "lockstep.step", "step", TensorType::of(b.getI64Type(), {}), 0);
  const mlir::OpBuilder::InsertionGuard guard(b);
  if (b.getInsertionBlock() != &programBody(b)) b.setInsertionPointAfterValue(step.value());
  update(step, step + 1);
  return step;
}

Tensor seed(Builder& b) {
  if (Tensor existing = findState(b, "seed")) return existing;
  return addState(b, "lockstep.seed", "seed", TensorType::of(b.getI64Type(), {}), 0);
}

Tensor lossScale(Builder& b, double first) {
  constexpr llvm::StringLiteral kName = "optimizer.loss_scale";
  for (StateOp state : programBody(b).getOps<StateOp>()) {
    if (state.getKind() == "optimizer" && state.firstName() == kName) return b(state);
  }
  return addState(b, kName, "optimizer", TensorType::of(b.getF32Type(), {}), first);
}

void failUnless(const Tensor& holds, llvm::StringRef message, bool barrier) {
  Builder& b = holds.builder();
  const Tensor flag = checked(cast(holds, b.getI64Type()), 1, 2, "flag", message);
  b.make<KeepOp>(flag.value(), {{"barrier", b.flag(barrier)}}, {});
}

void guard(const Tensor& scalar, int64_t expected, int64_t number) {
  Builder& b = scalar.builder();
  b.make<GuardOp>(cast(reshape(scalar, {}), b.getI64Type()).value(),
                  {{"expected", expected}, {"number", number}}, {});
}

void update(const Tensor& state, const Tensor& value) {
  state.builder().make<UpdateOp>({state.value(), value.value()}, {}, {});
}

void write(const Tensor& target, const Tensor& value) {
  target.builder().make<WriteOp>({target.value(), broadcastTo(value, target.shape()).value()}, {},
                                 {});
}

Tensor ifTraining(const Tensor& training, const Tensor& evaluation) {
  return training.builder().apply<IfTrainingOp>({training, evaluation});
}

void require(Builder& b, const Condition& condition, const llvm::Twine& reason) {
  b.make<RequireOp>({}, {{"condition", condition}, {"reason", b.getStringAttr(reason)}}, {});
}

Size readSize(const Tensor& scalar, llvm::StringRef symbol, const std::optional<Size>& bound) {
  Builder& b = scalar.builder();
  const mlir::Attribute most = bound ? SizeAttr::get(b.getContext(), *bound) : nullptr;
  b.make<ReadSizeOp>(cast(reshape(scalar, {}), b.getI64Type()).value(),
                     {{"symbol", symbol}, {"bound", most}}, {});
  return Size::symbol(symbol);
}

llvm::StringRef definedSymbol(mlir::Operation* op) {
  auto definition = llvm::dyn_cast<DefinesSize>(op);
  return definition ? definition.definedSize() : llvm::StringRef();
}

}  // namespace lockstep
