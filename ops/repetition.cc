#include "ops/repetition.h"

#include "ops/core/scalars.h"
#include "ops/pointwise.h"

#define GET_OP_CLASSES
#include "ops/repetition.cc.inc"

namespace lockstep {
namespace {

// A sum this small is kept in double precision, at no cost in memory that matters.
constexpr int64_t kMostWideElements = 16384;

Tensor combine(Reduction reduction, const Tensor& x, const Tensor& y) {
  if (reduction == Reduction::Sum) return x + y;
  if (reduction == Reduction::Product) return x * y;
  return reduction == Reduction::Max ? maximum(x, y) : minimum(x, y);
}

}  // namespace

void addRepetitionOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/repetition.cc.inc"
      >();
}

void AccumulatorOp::inferShapes(ShapeInference& s) { s.result(s.declared()); }

mlir::Value AccumulatorOp::emitElement(Emitter& e, llvm::ArrayRef<Size>) {
  return Scalars(e.builder(), e.location(), getType().getElement())
      .identity(parseReduction(getKind()).value_or(Reduction::Sum));
}

void CarryOp::inferShapes(ShapeInference& s) {
  expect(s.operand(0) == s.operand(1), "the value must have the accumulator's type");
  s.result(s.operand());
}

void AgainOp::inferShapes(ShapeInference& s) { s.result(s.operand()); }

Shape AgainOp::sourceIndex(llvm::ArrayRef<Size> index) { return Shape(index); }

ShardingRule AgainOp::shardingRule() { return ShardingRule::alike(1, getType().rank()); }

Repetition::Repetition(Builder& b, llvm::StringRef name, const Size& rows, int64_t step)
    : b_(b),
      offset_(Size::symbol((name + ".first").str())),
      count_(Size::symbol((name + ".rows").str())),
      start_(b.make<RepeatOp>({},
                              {{"rows", rows},
                               {"step", step},
                               {"offset", offset_.asSymbol()},
                               {"count", count_.asSymbol()}},
                              {})),
      accumulators_(llvm::count_if(*b.getInsertionBlock(), llvm::IsaPred<AccumulatorOp>)) {}

Tensor Repetition::accumulate(const Tensor& term, Reduction reduction) {
  const bool wide = reduction == Reduction::Sum && isFloat(term.element()) &&
                    term.elements().constant().value_or(INT64_MAX) <= kMostWideElements;
  const Tensor added = wide ? cast(term, b_.getF64Type()) : term;
  const Tensor memory = b_.apply<AccumulatorOp>(
      {}, {{"kind", nameOf(reduction)}, {"number", accumulators_++}}, added.type());
  memory.value().getDefiningOp()->moveBefore(start_);
  return b_.apply<CarryOp>({memory, combine(reduction, memory, added)});
}

EndRepeatOp Repetition::end() { return b_.make<EndRepeatOp>({}, {}, {}); }

}  // namespace lockstep
