#include "ops/collectives.h"

#define GET_OP_CLASSES
#include "ops/collectives.cc.inc"

namespace lockstep {
namespace {

void inferMoved(ShapeInference& s) {
  expect(s.operand().with(s.declared().getPlacement()) == s.declared(),
         "only the placement may change");
  s.result(s.declared());
}

void inferPartitioned(ShapeInference& s) {
  expect(s.operand().rank() == 2 && s.declared().rank() == 2,
         "this collective needs a split tensor, or one rank's matrix");
  s.result(s.operand().getElement(), {s.operand().dim(0), s.declared().dim(1)});
}

}  // namespace

void addCollectiveOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/collectives.cc.inc"
      >();
}

void ReshardOp::inferShapes(ShapeInference& s) { inferMoved(s); }

void ShardOp::inferShapes(ShapeInference& s) {
  expect(s.operand().getPlacement().isReplicated() && s.declared().getPlacement().isSplit(),
         "a shard is a split part of a replicated tensor");
  inferMoved(s);
}

void AllGatherOp::inferShapes(ShapeInference& s) {
  s.operand().getPlacement().isSplit() ? inferMoved(s) : inferPartitioned(s);
}

void ReduceScatterOp::inferShapes(ShapeInference& s) {
  s.declared().getPlacement().isSplit() ? inferMoved(s) : inferPartitioned(s);
}

void AllReduceOp::inferShapes(ShapeInference& s) {
  expect(getKinds().size() == getParts().size(), "each part needs a kind");
  for (mlir::Value part : getParts()) s.result(typeOf(part).with(Placement()));
}

}  // namespace lockstep
