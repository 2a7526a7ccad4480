#include "ops/attention.h"

#include <limits>
#include "ops/attention_ops.h"
#include "ops/contractions.h"
#include "ops/generators.h"
#include "ops/normalization.h"
#include "ops/precision.h"
#include "ops/reductions.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/attention.cc.inc"

namespace lockstep {
namespace {

using Index = llvm::ArrayRef<Size>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Leaves a pair no weight, and is finite in float16.
constexpr double kExcluded = -60000;
// Widths, strides and offsets must be multiples of this.
constexpr int64_t kAlignment = 8;
constexpr int64_t kMostWidth = 128;

// The first three operands are query, key and value, whose places lie along `axis`. Returns the
// query's shape.
Shape inferOperands(ShapeInference& s, int64_t axis) {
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
  for (int64_t other = 0; other < 4; ++other) {
    if (other != axis) query[other] = s.same(query[other], keys[other], reason);
  }
  return query;
}

void inferBias(ShapeInference& s, mlir::Value bias) {
  if (!bias) return;
  const Index shape = typeOf(bias).getShape();
  const TensorType query = s.operand(0);
  expect(shape.size() == 4 && typeOf(bias).getElement() == query.getElement(),
         "a bias needs four axes and the queries' type");
  const Shape wanted = {shape[0] == 1 ? 1 : query.dim(0), shape[1] == 1 ? 1 : query.dim(2),
                        shape[2] == 1 && query.getElement().isF32() ? 1 : query.dim(1),
                        s.operand(1).dim(1)};
  s.same(shape, wanted, [&] { return "the mask " + str(shape) + " must match " + str(wanted); });
}

ShardingRule alongBatch(mlir::Operation* op, mlir::Value bias) {
  auto factors = [&](mlir::Value x) {
    Axes axes(typeOf(x).rank(), ShardingRule::kWhole);
    if (x != bias || typeOf(x).dim(0) != 1) axes[0] = 0;
    return axes;
  };
  return {.operands = llvm::map_to_vector<2>(op->getOperands(), factors),
          .results = llvm::map_to_vector<1>(op->getResults(), factors)};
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

// ------------------------------------------------------------------------------------ attention

void AttentionOp::inferShapes(ShapeInference& s) {
  s.result(s.operand().getElement(), inferOperands(s, 2));
}

void AttentionOp::configure(Builder& b, const RewriteOptions& options) {
  const Tensor query = b(getQuery());
  const Tensor key = b(getKey());
  const Tensor value = b(getValue());
  const Tensor mask = b(getMask());
  const double scale = getScale().convertToDouble();
  const bool half = options.target.attentionInHalf;
  const mlir::Type chosen = chosenPrecision(*this);
  const bool fuses =
      half && chosen ? isHalf(chosen) && options.mayFuseAttention : options.fusesAttention;
  if (fuses && !(mask && options.needsGradient(getMask()))) {
    const PrecisionScope scope(b, half ? chosen : nullptr);
    // A copy, because the model may rely on the result being row-major.
    replaceAllUsesWith(
        copy(fusedAttention(query, key, value, scale, getCausal(), mask, half)).value());
    return;
  }
  const PrecisionScope scope(b, chosen);
  replaceAllUsesWith(matmul(attentionWeights(query, key, scale, getCausal(), mask), value).value());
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

bool suitsLibrary(const Tensor& query, const Tensor& key, const Tensor& value) {
  if (query.rank() != 4 || key.rank() != 4 || value.rank() != 4 || !query.element().isF32())
    return false;
  const int64_t width = query.dim(3).constant().value_or(0);
  return width > 0 && width <= kMostWidth && width % kAlignment == 0 && value.dim(3) == width &&
         llvm::all_of(std::array{key, value}, [&](const Tensor& x) {
           return (x.dim(0) == 1) == (query.dim(0) == 1) && x.dim(1) == query.dim(1);
         });
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                 bool causal, const Tensor& mask) {
  if (!suitsLibrary(query, key, value) || (mask && (causal || mask.rank() > 4))) {
    return matmul(attentionWeights(query, key, scale, causal, mask), value);
  }
  Builder& b = query.builder();
  llvm::SmallVector<Tensor, 4> operands = {query, key, value};
  if (mask) operands.push_back(mask);
  return b.apply<AttentionOp>(operands,
                              {{"scale", b.getF64FloatAttr(scale)}, {"causal", b.flag(causal)}});
}

// ---------------------------------------------------------------------------------------- fused

Tensor fusedAttention(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                      bool causal, Tensor mask, bool half) {
  Builder& b = query.builder();
  llvm::SmallVector<mlir::Value, 4> operands;
  for (const Tensor& x : {query, key, value}) operands.push_back(swapAxes(x, 1, 2).value());
  Tensor seesAny;
  if (mask) {
    while (mask.rank() < 4) mask = unsqueeze(mask, 0);
    mask = broadcastTo(
        mask, {mask.dim(0), mask.dim(1), half || mask.dim(2) != 1 ? query.dim(2) : 1, key.dim(2)});
    const Tensor added = isBool(mask.element())
                             ? select(mask, scalar(b, query.element(), 0), -kInfinity)
                             : cast(mask, query.element());
    operands.push_back(added.value());
    if (half) {
      // Adding the same to a whole row changes nothing, and keeps what counts within half
      // precision.
      const Tensor top = unsqueeze(reduce(added, Reduction::Max, 3), 3);
      seesAny = notEqual(top, -kInfinity);
      operands.back() = maximum(added - select(seesAny, top, 0), kExcluded).value();
    }
  }
  auto fused = b.make<FusedAttentionOp>(
      operands, {{"scale", b.getF64FloatAttr(scale)}, {"causal", b.flag(causal)}},
      {query.type(), query.type()});
  const Tensor result = swapAxes(b(fused.getResult()), 1, 2);
  return seesAny ? select(seesAny, result, 0) : result;
}

void FusedAttentionOp::inferShapes(ShapeInference& s) {
  const Shape shape = inferOperands(s, 1);
  inferBias(s, getBias());
  s.result(s.operand().getElement(), shape);
  s.result(mlir::Float32Type::get(getContext()), {shape[0], shape[2], shape[1]});
}

// The statistics serve only the gradient, and have none of their own.
llvm::SmallVector<Tensor> FusedAttentionOp::gradients(Builder& b, llvm::ArrayRef<Tensor> g,
                                                      llvm::ArrayRef<bool> wanted) {
  llvm::SmallVector<Tensor> parts(getNumOperands());
  if (!g[0]) return parts;
  expect(!getBias() || !wanted.back(),
         "this attention's mask needs a gradient; compile with --attention generated");
  llvm::SmallVector<mlir::Value> operands = {getQuery(),  getKey(),        getValue(),
                                             getResult(), getStatistics(), g[0].value()};
  if (getBias()) operands.push_back(getBias());
  auto op = b.make<AttentionGradientOp>(operands,
                                        {{"scale", getScaleAttr()}, {"causal", getCausalAttr()}},
                                        getOperands().take_front(3).getTypes());
  for (auto [part, result] : llvm::zip(parts, op->getResults())) part = b(result);
  return parts;
}

bool FusedAttentionOp::requiresHalf(const Target& target) { return target.attentionInHalf; }

ShardingRule FusedAttentionOp::shardingRule() { return alongBatch(*this, getBias()); }

bool FusedAttentionOp::acceptsStrides(unsigned operand, const Size& offset, Index strides) {
  return isAligned(*this, operand, offset, strides);
}

void AttentionGradientOp::inferShapes(ShapeInference& s) {
  const Shape shape = inferOperands(s, 1);
  inferBias(s, getBias());
  auto reason = [] { return "the output, its statistics and its gradient must match the queries"; };
  for (unsigned output : {3, 5}) {
    s.expectSameElements(0, output);
    s.same(s.operand(output).getShape(), shape, reason);
  }
  s.same(s.operand(4).getShape(), Shape{shape[0], shape[2], shape[1]}, reason);
  for (unsigned operand = 0; operand < 3; ++operand) s.result(s.operand(operand));
}

bool AttentionGradientOp::requiresHalf(const Target& target) { return target.attentionInHalf; }

ShardingRule AttentionGradientOp::shardingRule() { return alongBatch(*this, getBias()); }

bool AttentionGradientOp::acceptsStrides(unsigned operand, const Size& offset, Index strides) {
  return isAligned(*this, operand, offset, strides);
}

}  // namespace lockstep
