#include "compiler/codegen/cpu/memory_access.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "ops/core/dialect.h"

namespace lockstep::cpu {
namespace {

namespace arith = mlir::arith;
namespace LLVM = mlir::LLVM;
using mlir::Type;
using mlir::Value;

Type storedType(Type element) {
  return isBool(element) ? mlir::IntegerType::get(element.getContext(), 8) : element;
}

Type vectorIf(bool vector, const LoopNest& nest, Type type) {
  return vector ? mlir::VectorType::get(nest.lanes(), type) : type;
}

// What both a load and a store need, emitted by `b`.
struct Pointer {
  Pointer(LoopNest& nest, const Access& access, size_t minimumDepth)
      : vector(access.consecutive || access.index.isVector()),
        type(vectorIf(vector, nest, storedType(access.element))),
        alignment(byteWidth(access.element)),
        b(nest.here()) {
    const mlir::Location location = nest.location();
    Placed active = access.active;
    if (access.index.isVector() && !active) active = nest.constant(b.getBoolAttr(true));
    const bool byLane = access.index.isVector() || (vector && active && active.isVector());
    if (active) active = byLane ? nest.splat(active) : anyLane(nest, active);
    mask = active.value;
    const Value one = nest.integer(1).value;
    depth = std::max({minimumDepth, access.index.depth, active.depth});
    b = nest.at(depth);
    const Type pointer = access.buffer.value.getType();
    address =
        b.create<LLVM::GEPOp>(location, vectorIf(access.index.isVector(), nest, pointer),
                              storedType(access.element), access.buffer.value, access.index.value);
    if (byLane || !mask) return;
    // Without a branch or a mask, an access that all lanes skip goes to spare zeros.
    mlir::OpBuilder top = nest.at(0);
    const Value spare = top.create<LLVM::AllocaOp>(location, pointer, type, one);
    top.create<LLVM::StoreOp>(
        location, top.create<arith::ConstantOp>(location, top.getZeroAttr(type)), spare);
    address = b.create<LLVM::SelectOp>(location, std::exchange(mask, nullptr), address, spare);
  }

  bool vector;
  Type type;
  unsigned alignment;
  mlir::OpBuilder b;
  size_t depth;
  Value address, mask;
};

}  // namespace

Placed anyLane(LoopNest& nest, const Placed& mask) {
  if (!mask.isVector()) return mask;
  mlir::OpBuilder b = nest.at(mask.depth);
  const Type bits = b.getIntegerType(nest.lanes());
  const Placed packed = {b.create<LLVM::BitcastOp>(nest.location(), bits, mask.value), mask.depth};
  return nest.make<arith::CmpIOp>({packed, nest.constant(b.getZeroAttr(bits))},
                                  arith::CmpIPredicate::ne);
}

Placed emitLoad(LoopNest& nest, const Access& access, size_t depth) {
  Pointer p(nest, access, depth);
  const mlir::Location location = nest.location();
  const Value zero = p.b.create<arith::ConstantOp>(location, p.b.getZeroAttr(p.type));
  Value value;
  if (access.index.isVector()) {
    value = p.b.create<LLVM::masked_gather>(location, p.type, p.address, p.mask, zero, p.alignment);
  } else if (p.mask) {
    value = p.b.create<LLVM::MaskedLoadOp>(location, p.type, p.address, p.mask, zero, p.alignment);
  } else {
    value = p.b.create<LLVM::LoadOp>(location, p.type, p.address, p.alignment);
  }
  if (isBool(access.element)) {
    value = p.b.create<arith::CmpIOp>(location, arith::CmpIPredicate::ne, value, zero);
  }
  if (p.vector || !access.active || !access.active.isVector()) return {value, p.depth};
  return nest.zeroUnless(access.active, {value, p.depth});
}

void emitStore(LoopNest& nest, const Access& access, const Placed& value) {
  Value stored =
      access.consecutive || access.index.isVector() ? nest.splat(value).value : value.value;
  Pointer p(nest, access, nest.depth());
  const mlir::Location location = nest.location();
  if (isBool(access.element)) stored = p.b.create<arith::ExtUIOp>(location, p.type, stored);
  if (access.index.isVector()) {
    p.b.create<LLVM::masked_scatter>(location, stored, p.address, p.mask, p.alignment);
  } else if (p.mask) {
    p.b.create<LLVM::MaskedStoreOp>(location, stored, p.address, p.mask, p.alignment);
  } else {
    p.b.create<LLVM::StoreOp>(location, stored, p.address, p.alignment);
  }
}

}  // namespace lockstep::cpu
