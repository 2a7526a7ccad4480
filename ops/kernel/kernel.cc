#include "ops/kernel/kernel.h"

#include "llvm/ADT/StringSet.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Builders.h"
#include "ops/core/scalars.h"

#include "ops/kernel/dialect.cc.inc"
#define GET_OP_CLASSES
#include "ops/kernel/kernel.cc.inc"

namespace lockstep::kernel {
namespace {

using mlir::failure;
using mlir::LogicalResult;
using mlir::Operation;

LogicalResult define(Operation* op, llvm::ArrayRef<Size> symbols, llvm::StringSet<>& defined) {
  for (const Size& symbol : symbols) {
    if (symbol.asSymbol().empty() || !defined.insert(symbol.asSymbol()).second) {
      return op->emitOpError("cannot define the symbol ") << symbol.str();
    }
  }
  return mlir::success();
}

LogicalResult verifyAccess(Operation* op, FuncOp kernel) {
  auto store = llvm::dyn_cast<StoreOp>(op);
  const int64_t buffer = op->getAttrOfType<mlir::IntegerAttr>("buffer").getInt();
  if (buffer < (store ? kernel.getInputs() : 0) || buffer >= std::ssize(kernel.getBuffers())) {
    return op->emitOpError("cannot use buffer ") << buffer;
  }
  const mlir::Type element = llvm::cast<mlir::TypeAttr>(kernel.getBuffers()[buffer]).getValue();
  if ((store ? store.getValue().getType() : op->getResult(0).getType()) != scalarType(element)) {
    return op->emitOpError("must match the buffer's element type");
  }
  return mlir::success();
}

// Every symbol must be defined before it is used, and only once.
LogicalResult verifyLoop(Operation* loop, FuncOp kernel, llvm::StringSet<> defined) {
  if (indicesOf(loop).size() != extentsOf(loop).size()) {
    return loop->emitOpError("needs an extent for each index");
  }
  auto known = [&](const Size& size) {
    return llvm::all_of(size.symbols(), [&](auto& name) { return defined.contains(name); });
  };
  if (!llvm::all_of(extentsOf(loop), known)) return loop->emitOpError("uses an undefined symbol");
  if (failed(define(loop, indicesOf(loop), defined))) return failure();
  for (Operation& op : loop->getRegion(0).front()) {
    if (llvm::isa<ReduceOp, LoopOp>(op)) {
      if (failed(verifyLoop(&op, kernel, defined))) return failure();
      continue;
    }
    if (op.getNumRegions() > 0) return op.emitOpError("cannot be part of a kernel");
    if (auto bind = llvm::dyn_cast<BindOp>(op);
        bind && failed(define(&op, bind.getName(), defined))) {
      return failure();
    }
    if (llvm::isa<LoadOp, StoreOp>(op) && failed(verifyAccess(&op, kernel))) return failure();
    bool allKnown = true;
    forEachSize(&op, [&](const Size& size) { allKnown &= known(size); });
    if (!allKnown) return op.emitOpError("uses an undefined symbol");
  }
  return mlir::success();
}

}  // namespace

void KernelDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "ops/kernel/kernel.cc.inc"
      >();
}

void registerDialects(mlir::DialectRegistry& registry) {
  registry.insert<KernelDialect, mlir::arith::ArithDialect, mlir::math::MathDialect>();
}

LogicalResult FuncOp::verifyRegions() {
  if (!llvm::all_of(getBuffers().getAsValueRange<mlir::TypeAttr>(), isElementType)) {
    return emitOpError("has a buffer of a type that tensors cannot hold");
  }
  llvm::StringSet<> defined;
  if (failed(define(*this, getParameters(), defined))) return failure();
  return verifyLoop(*this, *this, defined);
}

LogicalResult YieldOp::verify() {
  Operation* loop = (*this)->getParentOp();
  auto reduce = llvm::dyn_cast<ReduceOp>(loop);
  const mlir::TypeRange wanted =
      reduce ? mlir::ValueRange(loop->getResults()) : mlir::ValueRange(loop->getOperands());
  const bool complete = reduce ? reduce.getKinds().size() == wanted.size() &&
                                     reduce.getElements().size() == wanted.size()
                               : llvm::equal(loop->getRegion(0).getArgumentTypes(), wanted);
  return complete && llvm::equal(getValues().getTypes(), wanted)
             ? mlir::success()
             : emitOpError("must give its loop one value of each type");
}

Shape indicesOf(Operation* loop) { return loop->getAttrOfType<ShapeAttr>("indices").getValue(); }
Shape extentsOf(Operation* loop) { return loop->getAttrOfType<ShapeAttr>("extents").getValue(); }

Facts factsIn(FuncOp kernel) {
  Facts facts = Facts::insideLoops();
  for (const Size& parameter : kernel.getParameters()) {
    if (isSigned(parameter.asSymbol())) facts.addSigned(parameter.asSymbol());
  }
  kernel.walk([&](BindOp bind) { facts.addSigned(bind.getName().asSymbol()); });
  return factsIn(kernel, facts);
}

Facts factsIn(Operation* loop, Facts outside) {
  for (auto [index, extent] : llvm::zip(indicesOf(loop), extentsOf(loop))) {
    outside.addIndex(index.asSymbol(), extent);
    if (!(extent - extent.offset()).asSymbol().empty()) outside.assume(lessEqual(1, extent));
  }
  return outside;
}

}  // namespace lockstep::kernel
