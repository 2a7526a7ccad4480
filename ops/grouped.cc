#include "ops/grouped.h"

#include "ops/collectives.h"
#include "ops/contractions.h"
#include "ops/control.h"
#include "ops/generators.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/program.h"
#include "ops/reductions.h"
#include "ops/view_ops.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/grouped.h.inc"
#define GET_OP_CLASSES
#include "ops/grouped.cc.inc"

namespace lockstep {
namespace {

Tensor transposed(const Tensor& x) { return swapAxes(x, -1, -2); }

// As a linear layer's weights are.
bool isTransposed(const Tensor& matrices) {
  auto op = matrices.value().getDefiningOp<TransposeOp>();
  return op && op.getOrder() == llvm::ArrayRef<int64_t>{0, 2, 1};
}

// For each of `firsts`, how many of the `values` are below it.
Tensor countBelow(const Tensor& values, const Tensor& firsts) {
  return sum(cast(less(unsqueeze(values, 0), unsqueeze(firsts, 1)), firsts.element()), 1);
}

}  // namespace

void addGroupedOps(GraphDialect& dialect) { dialect.addOperations<GroupedMatMulOp>(); }

void GroupedMatMulOp::inferShapes(ShapeInference& s) {
  const TensorType lhs = s.operand(0);
  const TensorType rhs = s.operand(1);
  s.expectSameElements(0, 1);
  expect(lhs.rank() == 2 && (rhs.rank() == 3 || (rhs.rank() == 2 && s.declared().rank() == 3)) &&
             s.operand(2).rank() == 1 && s.operand(2).getElement().isInteger(64),
         "a grouped product takes rows, matrices or other rows, and an int64 group for each row");
  auto reason = [&] {
    return "the matrices " + str(lhs.getShape()) + " and " + str(rhs.getShape()) +
           " must fit together";
  };
  s.same(lhs.dim(0), s.operand(2).dim(0), reason);
  if (rhs.rank() == 3) {
    s.same(lhs.dim(1), rhs.dim(1), reason);
    s.result(lhs.getElement(), {lhs.dim(0), rhs.dim(2)});
  } else {
    s.same(lhs.dim(0), rhs.dim(0), reason);
    s.result(lhs.getElement(), {s.declared().dim(0), lhs.dim(1), rhs.dim(1)});
  }
}

Tensor GroupedMatMulOp::gradient(Builder& b, unsigned operand, Tensor g) {
  const Tensor x = b(getLhs());
  const Tensor y = b(getRhs());
  const Tensor groups = b(getGroups());
  if (y.rank() == 2) {
    return operand == 0 ? groupedMatmul(y, transposed(g), groups, getName())
                        : groupedMatmul(x, g, groups, getName());
  }
  if (operand == 0) return groupedMatmul(g, transposed(y), groups, getName());
  // The gradient lies in memory as the weights do.
  return isTransposed(y) ? transposed(productsOfGroups(g, x, groups, y.dim(0), getName()))
                         : productsOfGroups(x, g, groups, y.dim(0), getName());
}

// Any part of the rows still has groups that never fall.
ShardingRule GroupedMatMulOp::shardingRule() {
  constexpr int64_t kWhole = ShardingRule::kWhole;
  const Axes matrices = {kWhole, 1, 2};
  const bool ofGroups = getType().rank() == 3;
  return {.operands = {{0, 1}, ofGroups ? Axes{0, 2} : matrices, {0}},
          .results = {ofGroups ? matrices : Axes{0, 2}},
          .limits = {{1}, {2}}};
}

bool GroupedMatMulOp::acceptsStrides(unsigned, const Size&, llvm::ArrayRef<Size>) { return false; }

// A scan over the groups, each with one product of just its own rows.
llvm::SmallVector<Tensor> GroupedMatMulOp::decompose(Builder& b) {
  const Tensor x = b(getLhs());
  const Tensor y = b(getRhs());
  const Tensor numbers = iota(b, y.rank() == 3 ? y.dim(0) : getType().dim(0));
  const Tensor firsts = countBelow(b(getGroups()), numbers);
  const Tensor counts = countBelow(b(getGroups()), numbers + 1) - firsts;
  auto rowsOf = [&](llvm::ArrayRef<Tensor> own) {
    return std::pair{readSize(own[0], (getName() + ".start").str(), x.dim(0)),
                     readSize(own[1], (getName() + ".count").str(), x.dim(0))};
  };
  using Tensors = llvm::SmallVector<Tensor>;
  if (y.rank() == 2) {
    return scan({}, {firsts, counts}, [&](llvm::ArrayRef<Tensor>, llvm::ArrayRef<Tensor> own) {
      const auto [first, count] = rowsOf(own);
      return Tensors{matmul(transposed(slice(x, 0, first, count)), slice(y, 0, first, count))};
    });
  }
  const bool turned = isTransposed(y);
  return scan(constant(b, getType(), 0), {firsts, counts, turned ? transposed(y) : y},
              [&](llvm::ArrayRef<Tensor> all, llvm::ArrayRef<Tensor> own) {
                const auto [first, count] = rowsOf(own);
                const Tensor matrix = turned ? transposed(own[2]) : own[2];
                return Tensors{put(all[0], matmul(slice(x, 0, first, count), matrix), 0, first)};
              });
}

Tensor groupsEndingAt(const Tensor& ends, const Size& rows) {
  Builder& b = ends.builder();
  return divideRows(countBelow(cast(ends, b.getI64Type()), iota(b, rows) + 1));
}

Tensor groupedMatmul(const Tensor& x, const Tensor& matrices, const Tensor& groups,
                     llvm::StringRef name) {
  return x.builder().apply<GroupedMatMulOp>({x, matrices, groups}, {{"name", name}});
}

Tensor productsOfGroups(const Tensor& x, const Tensor& y, const Tensor& groups, const Size& count,
                        llvm::StringRef name) {
  return x.builder().apply<GroupedMatMulOp>({x, y, groups}, {{"name", name}},
                                            x.type().with(Shape{count, 1, 1}));
}

}  // namespace lockstep
