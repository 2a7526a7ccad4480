#include "ops/precision.h"

#define GET_OP_CLASSES
#include "ops/precision.cc.inc"

namespace lockstep {
namespace {

mlir::Operation* lastMade(Builder& b) {
  return b.getInsertionPoint() == b.getInsertionBlock()->begin()
             ? nullptr
             : &*std::prev(b.getInsertionPoint());
}

}  // namespace

void addPrecisionOps(GraphDialect& dialect) { dialect.addOperations<CastLikeOp>(); }

void CastLikeOp::inferShapes(ShapeInference& s) { s.result(s.operand()); }

Aliasing CastLikeOp::inferAliasing(Builder&, const AliasQuery& operand) {
  return {.strides = denseStrides(getType().getShape()), .unsure = operand.unsure};
}

Tensor castLike(const Tensor& x, const Tensor& like) {
  if (!x.element().isF32() || x.value() == like.value()) return x;
  return x.builder().apply<CastLikeOp>({x, like});
}

Float32Scope::Float32Scope(Builder& b, bool active)
    : b_(b), active_(active), before_(lastMade(b)) {}

Float32Scope::~Float32Scope() {
  if (!active_) return;
  for (mlir::Operation* op = lastMade(b_); op != before_; op = op->getPrevNode()) {
    if (llvm::isa<LibraryCall, Configurable>(op) || op->hasTrait<Addition>())
      op->setAttr(kFloat32Attribute, b_.getUnitAttr());
  }
}

}  // namespace lockstep
