#include "ops/attention.h"

#include <limits>
#include "ops/attention_ops.h"
#include "ops/contractions.h"
#include "ops/generators.h"
#include "ops/mesh.h"
#include "ops/normalization.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/attention.cc.inc"

namespace lockstep {
namespace {

using Index = llvm::ArrayRef<Size>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Widths, strides and offsets must be multiples of this.
constexpr int64_t kAlignment = 8;

// Returns the query's shape.
Shape inferOperands(ShapeInference& s) {
  s.expectSameElements(0, 1);
  s.expectSameElements(0, 2);
  Shape query(s.operand(0).getShape());
  const Index key = s.operand(1).getShape();
  const Index value = s.operand(2).getShape();
  expect(query.size() == 4 && key.size() == 4 && value.size() == 4, "attention needs four axes");
  auto reason = [&] {
    return "the queries " + str(query) + ", keys " + str(key) + " and values " + str(value) +
           " must fit together";
  };
  const Shape keys = s.same(key, value, reason);
  for (const int64_t axis : {0, 3}) query[axis] = s.same(query[axis], keys[axis], reason);
  if (keys[2] == 0 || exactDiv(query[2], keys[2]).value_or(0).constant().value_or(0) < 1)
    query[2] = s.same(query[2], keys[2], reason);
  return query;
}

void inferMasks(ShapeInference& s, mlir::Operation* op) {
  const AttentionMasks<mlir::Value> masks = masksOf(op);
  const TensorType query = s.operand(0);
  const Size keys = s.operand(1).dim(1);
  auto expectShape = [&](mlir::Value mask, const Shape& wanted, bool typed) {
    const Index shape = typeOf(mask).getShape();
    expect(typed && shape.size() == wanted.size(), "a mask has the wrong type or rank");
    s.same(shape, wanted, [&] { return "the mask " + str(shape) + " must match " + str(wanted); });
  };
  if (masks.bias) {
    const TensorType bias = typeOf(masks.bias);
    Shape wanted = {query.dim(0), query.dim(2), query.dim(1), keys};
    for (int64_t axis = 0; axis < std::min<int64_t>(bias.rank(), 3); ++axis) {
      if (bias.dim(axis) == 1) wanted[axis] = 1;
    }
    expectShape(masks.bias, wanted,
                bias.getElement().isF32() || bias.getElement() == query.getElement());
  }
  for (const auto& [mask, wanted] : std::initializer_list<std::pair<mlir::Value, Shape>>{
           {masks.spans, {query.dim(0), query.dim(1), 2}},
           {masks.querySegments, {query.dim(0), query.dim(1)}},
           {masks.keySegments, {query.dim(0), keys}},
           {masks.streams, {query.dim(0)}}}) {
    if (mask)
      expectShape(mask, wanted, typeOf(mask).getElement().isInteger(wanted.size() == 3 ? 32 : 64));
  }
}

// The factors are the batch, the queries and the heads. Dropout numbers a row's weights in order,
// so a rank can skip other heads' draws but not other queries'.
ShardingRule attentionRule(mlir::Operation* op) {
  constexpr int64_t kWhole = ShardingRule::kWhole;
  const AttentionMasks<mlir::Value> masks = masksOf(op);
  const Axes query = {0, 1, 2, kWhole};
  const Axes key = {0, kWhole, 2, kWhole};
  const Axes statistics = {0, 2, 1};
  ShardingRule rule{
      .operands = {query, key, key},
      .results = {query, statistics},
      .limits = {{1}, {2, ShardingRule::Limit::Kind::Grouped, typeOf(op->getOperand(1)).dim(2)}},
      .causal = (masks.causal || masks.spans) && !masks.streams};
  if (llvm::isa<AttentionGradientOp>(op)) {
    rule.operands.append({query, statistics, query});
    rule.results = {query, key, key};
    if (op->getNumResults() == 1) rule.results = {{0, kWhole, kWhole, kWhole}};
  }
  if (masks.bias) {
    Axes& bias = rule.operands.emplace_back(Axes{0, 2, 1, kWhole});
    for (auto [factor, extent] : llvm::zip(bias, typeOf(masks.bias).getShape()))
      factor = extent == 1 ? kWhole : factor;
  }
  if (masks.spans) rule.operands.push_back({0, 1, kWhole});
  if (masks.querySegments) rule.operands.append({{0, 1}, {0, kWhole}});
  if (masks.streams) {
    rule.operands.push_back({0});
    rule.keepWhole(1);
  }
  return rule;
}

// A rank's queries are no longer at the keys' places, so spans take over from `causal`.
void endSpansAt(Builder& b, mlir::Operation* op, const Tensor& places) {
  const AttentionMasks<mlir::Value> masks = masksOf(op);
  const Shape shape = {typeOf(op->getOperand(0)).dim(0), places.dim(0), 2};
  const Tensor ends = broadcast(cast(places + 1, b.getI32Type()), shape, {0, 2});
  const Tensor isEnd = equal(iota(b, shape, 2), 1);
  const unsigned position = op->getNumOperands() - (masks.querySegments ? 2 : 0);
  if (masks.spans) {
    const Tensor given = b(masks.spans);
    op->setOperand(position - 1, select(isEnd, minimum(given, ends), given).value());
  } else {
    op->insertOperands(position, select(isEnd, ends, 0).value());
  }
  op->setAttr("spans", b.getUnitAttr());
  op->removeAttr("causal");
}

Tensor divideAttention(Builder& b, mlir::Operation* op, PlacedTypes placed) {
  const AttentionMasks<mlir::Value> masks = masksOf(op);
  const TensorType query = placed(op->getOperand(0));
  const Placement p = query.getPlacement();
  if (p.axis == 1 && masks.causal) endSpansAt(b, op, placesOf(b, query));
  if (p.axis == 2 && masks.streams) {
    const Size draws = p.first() * p.run * query.dim(1) * typeOf(op->getOperand(1)).dim(1);
    op->getOpOperands().back().set(afterDraws(b(masks.streams), draws).value());
  }
  return {};
}

bool isAligned(mlir::Operation* op, unsigned operand, const Size& offset, Index strides) {
  if (operand > 2 || strides.back() != 1 || !exactDiv(offset, kAlignment)) return false;
  return llvm::all_of(
      llvm::zip(strides.drop_back(), typeOf(op->getOperand(operand)).getShape()), [](auto axis) {
        const auto& [stride, extent] = axis;
        return extent == 1 || (stride.typical() > 0 && exactDiv(stride, kAlignment));
      });
}

}  // namespace

void addAttentionOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/attention.cc.inc"
      >();
}

Tensor attentionWeights(const Tensor& query, const Tensor& key, const Operand& scale, bool causal,
                        const Tensor& mask) {
  Builder& b = query.builder();
  Tensor scores = matmul(query, swapAxes(key, -2, -1)) * scale;
  if (causal) {
    const Index pairs = scores.shape().take_back(2);
    const Tensor asking = iota(b, pairs, 0);
    scores = select(lessEqual(iota(b, pairs, 1), asking), scores, -kInfinity);
  }
  if (mask) {
    scores = isBool(mask.element()) ? select(mask, scores, -kInfinity)
                                    : scores + cast(mask, scores.element());
  }
  return maskedSoftmax(scores, -1);
}

AttentionMasks<mlir::Value> masksOf(mlir::Operation* op) {
  mlir::ValueRange left = op->getOperands().drop_front(llvm::isa<FusedAttentionOp>(op) ? 3 : 6);
  auto takeLast = [&](bool present) {
    if (!present) return mlir::Value();
    expect(!left.empty(), "this attention lacks a mask that its attributes name");
    return std::exchange(left, left.drop_back()).back();
  };
  AttentionMasks<mlir::Value> masks{.causal = op->hasAttr("causal")};
  if (const auto rate = op->getAttrOfType<mlir::FloatAttr>("dropout"))
    masks.dropout = rate.getValueAsDouble();
  expect(masks.dropout >= 0 && masks.dropout < 1, "the rate of dropout must lie in [0, 1)");
  masks.streams = takeLast(masks.dropout > 0);
  masks.keySegments = takeLast(op->hasAttr("segments"));
  masks.querySegments = takeLast(op->hasAttr("segments"));
  masks.spans = takeLast(op->hasAttr("spans"));
  masks.bias = takeLast(!left.empty());
  expect(left.empty(), "this attention has more masks than its attributes name");
  return masks;
}

Attended fusedAttention(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                        const AttentionMasks<Tensor>& masks) {
  Builder& b = query.builder();
  // Zeros make the widths one that the library takes.
  const Size width = ceilDiv(max(query.dim(3), value.dim(3)), kAlignment) * kAlignment;
  llvm::SmallVector<mlir::Value> operands;
  for (const Tensor& x : {query, key, value})
    operands.push_back(pad(swapAxes(x, 1, 2), 3, 0, width).value());
  for (const Tensor& mask :
       {masks.bias, masks.spans, masks.querySegments, masks.keySegments, masks.streams}) {
    if (mask) operands.push_back(mask.value());
  }
  const mlir::Attribute dropout = masks.streams ? b.getF64FloatAttr(masks.dropout) : nullptr;
  auto fused = b.make<FusedAttentionOp>(operands,
                                        {{"scale", b.getF64FloatAttr(scale)},
                                         {"causal", b.flag(masks.causal)},
                                         {"spans", b.flag(bool(masks.spans))},
                                         {"segments", b.flag(bool(masks.querySegments))},
                                         {"dropout", dropout}},
                                        {query.type(), query.type()});
  return {swapAxes(slice(b(fused.getResult()), 3, 0, value.dim(3)), 1, 2),
          b(fused.getStatistics())};
}

void FusedAttentionOp::inferShapes(ShapeInference& s) {
  const Shape shape = inferOperands(s);
  inferMasks(s, *this);
  s.result(s.operand().getElement(), shape);
  s.result(mlir::Float32Type::get(getContext()), {shape[0], shape[2], shape[1]});
}

// The statistics have no gradient of their own.
llvm::SmallVector<Tensor> FusedAttentionOp::gradients(Builder& b, llvm::ArrayRef<Tensor> g,
                                                      llvm::ArrayRef<bool> wanted) {
  llvm::SmallVector<Tensor> parts(getNumOperands());
  if (!g[0]) return parts;
  expect(!llvm::is_contained(wanted.drop_front(3), true),
         "this attention's mask needs a gradient; compile with --attention generated");
  llvm::SmallVector<mlir::Value> operands = {getQuery(),  getKey(),        getValue(),
                                             getResult(), getStatistics(), g[0].value()};
  llvm::append_range(operands, getMasks());
  mlir::Operation* op = b.make(AttentionGradientOp::getOperationName(), operands,
                               (*this)->getAttrs(), getOperands().take_front(3).getTypes());
  for (auto [part, result] : llvm::zip(parts, op->getResults())) part = b(result);
  return parts;
}

bool FusedAttentionOp::staysWide(unsigned operand) { return operand > 2; }

bool FusedAttentionOp::requiresHalf(const Target& target) { return target.attentionInHalf; }

ShardingRule FusedAttentionOp::shardingRule() { return attentionRule(*this); }

Tensor FusedAttentionOp::divide(Builder& b, PlacedTypes placed) {
  return divideAttention(b, *this, placed);
}

bool FusedAttentionOp::acceptsStrides(unsigned operand, const Size& offset, Index strides) {
  return isAligned(*this, operand, offset, strides);
}

void AttentionGradientOp::inferShapes(ShapeInference& s) {
  const Shape shape = inferOperands(s);
  inferMasks(s, *this);
  auto reason = [] { return "the output, its statistics and its gradient must match the queries"; };
  for (unsigned output : {3, 5}) {
    s.expectSameElements(0, output);
    s.same(s.operand(output).getShape(), shape, reason);
  }
  s.same(s.operand(4).getShape(), Shape{shape[0], shape[2], shape[1]}, reason);
  if (getNumResults() == 1) {
    const Size places = s.same(shape[1], s.operand(1).dim(1),
                               [] { return "joined gradients need as many queries as keys"; });
    s.result(s.operand().getElement(),
             {shape[0], places, shape[2] + 2 * s.operand(1).dim(2), shape[3]});
    return;
  }
  for (unsigned operand = 0; operand < 3; ++operand) s.result(s.operand(operand));
}

bool AttentionGradientOp::staysWide(unsigned operand) { return operand == 4 || operand > 5; }

bool AttentionGradientOp::requiresHalf(const Target& target) { return target.attentionInHalf; }

ShardingRule AttentionGradientOp::shardingRule() { return attentionRule(*this); }

Tensor AttentionGradientOp::divide(Builder& b, PlacedTypes placed) {
  return divideAttention(b, *this, placed);
}

bool AttentionGradientOp::acceptsStrides(unsigned operand, const Size& offset, Index strides) {
  return isAligned(*this, operand, offset, strides);
}

}  // namespace lockstep
