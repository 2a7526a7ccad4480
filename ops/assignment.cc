#include "ops/assignment.h"

#include "ops/assignment_ops.h"
#include "ops/pointwise.h"

#define GET_OP_CLASSES
#include "ops/assignment.cc.inc"

namespace lockstep {

void addAssignmentOps(GraphDialect& dialect) { dialect.addOperations<AssignOp>(); }

void AssignOp::inferShapes(ShapeInference& s) {
  const TensorType cost = s.operand(0);
  const TensorType count = s.operand(1);
  expect(cost.rank() == 3 && cost.getElement().isF32(),
         "the cost must be float32 [rows, targets, queries]");
  expect(count.rank() == 1 && count.getElement().isInteger(64), "the count must be int64 [rows]");
  const Size rows =
      s.same(cost.dim(0), count.dim(0), [] { return "each row of costs needs a count"; });
  s.result(count.getElement(), {rows, cost.dim(1)});
}

ShardingRule AssignOp::shardingRule() {
  constexpr int64_t kWhole = ShardingRule::kWhole;
  return {.operands = {{0, kWhole, kWhole}, {0}}, .results = {{0, kWhole}}};
}

Tensor assign(const Tensor& cost, const Tensor& count) {
  Builder& b = cost.builder();
  return b.apply<AssignOp>({cast(cost, b.getF32Type()), cast(count, b.getI64Type())});
}

}  // namespace lockstep
