#include "ops/contractions.h"

#include "ops/contraction_ops.h"
#include "ops/mesh.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "ops/size/facts.h"
#include "ops/view_ops.h"
#include "ops/views.h"

#define GET_OP_CLASSES
#include "ops/contractions.cc.inc"

namespace lockstep {
namespace {

using Index = llvm::ArrayRef<Size>;

bool isLibraryType(mlir::Type element) { return element.isF32() || isHalf(element); }

Tensor transposed(const Tensor& x) { return swapAxes(x, -1, -2); }

bool isTransposed(mlir::Value value) {
  auto op = value.getDefiningOp<TransposeOp>();
  return op && op.getOrder().back() < op.getOrder().drop_back().back();
}

enum Role : uint8_t { kInput, kFilter, kOutput };
constexpr std::array<llvm::StringLiteral, 3> kRoles = {"input", "filter", "output"};

size_t madeRole(ConvolutionOp op) { return llvm::find(kRoles, op.getMakes()) - kRoles.begin(); }

// `tensors` are the input, the filter and the output; that of `role` is ignored.
Tensor convolve(std::array<Tensor, 3> tensors, size_t role, TensorType type,
                const ConvolutionWindow& window) {
  std::shift_left(tensors.begin() + role, tensors.end(), 1);
  return tensors[0].builder().apply<ConvolutionOp>({tensors[0], tensors[1]},
                                                   {{"makes", kRoles[role]},
                                                    {"strides", window.strides},
                                                    {"padding", window.padding},
                                                    {"dilations", window.dilations},
                                                    {"groups", window.groups}},
                                                   type);
}

}  // namespace

void addContractionOps(GraphDialect& dialect) {
  dialect.addOperations<
#define GET_OP_LIST
#include "ops/contractions.cc.inc"
      >();
}

// --------------------------------------------------------------------------------------- matmul

void MatMulOp::inferShapes(ShapeInference& s) {
  const Index a = s.operand(0).getShape();
  const Index b = s.operand(1).getShape();
  s.expectSameElements(0, 1);
  expect(isLibraryType(s.operand().getElement()), "ls.matmul takes float32 or half precision");
  expect(a.size() >= 2 && a.size() == b.size(), "matrices need one rank of at least 2");
  auto reason = [&] { return "the matrices " + str(a) + " and " + str(b) + " must fit together"; };
  Shape shape = s.same(a.drop_back(2), b.drop_back(2), reason);
  s.same(a.back(), b[b.size() - 2], reason);
  shape.append({a[a.size() - 2], b.back()});
  expect(getBias() ? s.operand(2) == s.operand().with(b.take_back()) : !getRelu(),
         "a bias needs an element for each column, and `relu` needs a bias");
  s.result(s.operand().getElement(), shape);
}

// The gradient of a transposed operand is computed transposed, so that it lies in memory as the
// tensor under it does.
Tensor MatMulOp::gradient(Builder& b, unsigned operand, Tensor g) {
  expect(!getBias(), "a product with a bias has no gradient");
  const Tensor left = operand == 0 ? g : transposed(b(getLhs()));
  const Tensor right = operand == 0 ? transposed(b(getRhs())) : g;
  if (!isTransposed(getOperand(operand))) return matmul(left, right);
  return transposed(matmul(transposed(right), transposed(left)));
}

ShardingRule MatMulOp::shardingRule() {
  const int64_t rank = getType().rank();
  ShardingRule rule = ShardingRule::alike(2, rank);
  rule.operands[0][rank - 1] = rule.operands[1][rank - 2] = rank;
  rule.linearIn = {{0}, {1}};
  if (!getBias()) return rule;
  rule.operands[0][rank - 1] = rule.operands[1][rank - 2] = ShardingRule::kWhole;
  rule.operands.push_back({rank - 1});
  rule.linearIn.clear();
  return rule;
}

// Rows or columns must be contiguous, and must not overlap.
static bool suitsProduct(mlir::Operation* op, unsigned operand, Index strides) {
  if (operand > 1) return false;
  const Index shape = typeOf(op->getOperand(operand)).getShape().take_back(2);
  const Facts nonEmpty = Facts().withSymbolsAtLeast(1);
  auto spans = [&](int inner) {
    const Size step = strides.take_back(2)[inner];
    const Size leading = strides.take_back(2)[1 - inner];
    return (step == 1 || shape[inner] == 1) &&
           (shape[1 - inner] == 1 || nonEmpty.proves(lessEqual(shape[inner], leading)));
  };
  return (spans(0) || spans(1)) &&
         llvm::all_of(strides, [&](const Size& stride) { return stride.typical() >= 0; });
}

bool MatMulOp::acceptsStrides(unsigned operand, const Size&, Index strides) {
  return suitsProduct(*this, operand, strides);
}

void FusedMatMulOp::inferShapes(ShapeInference& s) {
  const TensorType lhs = s.operand(0);
  const TensorType rhs = s.operand(1);
  s.expectSameElements(0, 1);
  expect(isHalf(lhs.getElement()) && lhs.rank() == 2 && rhs.rank() == 2,
         "ls.fused_matmul takes two matrices in half precision");
  s.same(lhs.dim(1), rhs.dim(0), [] { return "the matrices must fit together"; });
  const llvm::StringRef epilogue = getEpilogue();
  const mlir::Type element = getWide() ? mlir::Float32Type::get(getContext()) : lhs.getElement();
  const TensorType product = TensorType::of(element, {lhs.dim(0), rhs.dim(1)});
  const TensorType row = TensorType::of(element, rhs.dim(1));
  llvm::SmallVector<mlir::Type, 2> more;
  if (epilogue == "add" || epilogue == "gelu_gradient") more.push_back(product);
  if (epilogue == "gelu" || (epilogue == "add" && getMore().size() == 2)) more.push_back(row);
  expect(llvm::equal(getMore().getTypes(), more), "these operands do not suit the epilogue");
  s.result(product);
  if (epilogue == "gelu") s.result(product);
  if (epilogue == "sums_of_lhs") s.result(TensorType::of(element, lhs.dim(0)));
  if (epilogue == "sums_of_rhs") s.result(row);
}

bool FusedMatMulOp::acceptsStrides(unsigned operand, const Size&, Index strides) {
  return suitsProduct(*this, operand, strides);
}

void PackedMatMulOp::inferShapes(ShapeInference& s) {
  const TensorType lhs = s.operand(0);
  const TensorType rhs = s.operand(1);
  s.expectSameElements(0, 1);
  expect(lhs.getElement().isF32() && lhs.rank() == 2 && rhs.rank() == 3 && s.declared().rank() == 2,
         "ls.packed_matmul takes a float32 matrix and the strips of another");
  const Size columns = s.declared().dim(1);
  auto reason = [] { return "the matrices must fit together"; };
  s.same(rhs.getShape().take_front(2), {ceilDiv(columns, rhs.dim(2)), lhs.dim(1)}, reason);
  if (getBias()) s.same(s.operand(2).getShape(), llvm::ArrayRef(columns), reason);
  s.result(lhs.getElement(), {lhs.dim(0), columns});
}

bool PackedMatMulOp::acceptsStrides(unsigned operand, const Size&, Index strides) {
  return operand == 0 && suitsProduct(*this, operand, strides);
}

ResultOperandPairs FusedMatMulOp::mayShare() {
  return getEpilogue() == "add" ? ResultOperandPairs{{0, 2}} : ResultOperandPairs();
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  expect(a.rank() >= 2 && b.rank() >= 2, "a matrix needs two axes");
  if (b.rank() == 2 && a.rank() > 2) {
    Shape shape(a.shape());
    shape.back() = b.dim(1);
    return reshape(matmul(flatten(a, 0, -2), b), shape);
  }
  Shape batch((a.rank() >= b.rank() ? a : b).shape().drop_back(2));
  const Index shorter = (a.rank() >= b.rank() ? b : a).shape().drop_back(2);
  for (auto [size, other] : llvm::zip(llvm::reverse(batch), llvm::reverse(shorter))) {
    if (size == 1) size = other;
  }
  auto batched = [&](const Tensor& x, Index last) {
    Shape shape = batch;
    llvm::append_range(shape, last);
    return broadcastTo(x, shape);
  };
  const Tensor left = batched(a, a.shape().take_back(2));
  const Tensor right = batched(b, b.shape().take_back(2));
  if (isLibraryType(a.element())) return a.builder().apply<MatMulOp>({left, right});
  // The libraries have no other types.
  Shape terms(left.shape());
  terms.push_back(b.dim(-1));
  const int64_t rank = left.rank();
  return sum(broadcast(left, terms, rank) * broadcast(right, terms, rank - 2), rank - 1);
}

// ---------------------------------------------------------------------------------- convolution

std::array<mlir::Value, 3> ConvolutionOp::tensors() {
  std::array<mlir::Value, 3> all = {getFirst(), getSecond(), getResult()};
  std::rotate(all.begin() + madeRole(*this), all.end() - 1, all.end());
  return all;
}

Shape ConvolutionOp::filterShape() {
  Shape shape(typeOf(tensors()[kFilter]).getShape());
  if (getChannelsLast()) std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  return shape;
}

bool ConvolutionOp::acceptsStrides(unsigned, const Size&, Index) { return false; }

void ConvolutionOp::inferShapes(ShapeInference& s) {
  const size_t places = getStrides().size();
  s.expectSameElements(0, 1);
  if (!isLibraryType(s.operand().getElement())) {
    throw ProgramError("convolutions take float32, not " + nameOf(s.operand().getElement()));
  }
  expect(places >= 1 && places <= 3 && getPadding().size() == places &&
             getDilations().size() == places && getGroups() >= 0 &&
             llvm::none_of(getPadding(), [](int64_t padding) { return padding < 0; }),
         "a convolution needs a stride, a padding and a dilation for each of 1 to 3 axes");
  const size_t made = madeRole(*this);
  std::array<Shape, 3> shapes;
  for (auto [role, tensor] : llvm::enumerate(tensors())) {
    if (role == kOutput && made == kOutput) continue;
    shapes[role] = Shape(typeOf(tensor).getShape());
    expect(
        shapes[role].size() == places + 2,
        "the " + kRoles[role] + " of this convolution needs " + llvm::Twine(places + 2) + " axes");
  }
  const Shape &input = shapes[kInput], filter = filterShape(), &output = shapes[kOutput];
  const Size groups = getGroups() > 0 ? getGroups() : floorDiv(input.back(), filter[1]);
  expect(product(filter).isFixed() && product(Index(filter).drop_front(2)).isConstant() &&
             mod(filter[0], groups) == 0,
         "a filter needs a fixed shape, with output channels that the groups divide");
  s.same(input.back(), filter[1] * groups, [&] {
    return "the filter " + str(filter) + " must match the input's " + input.back().str() +
           " channels";
  });

  Shape expected = {input[0]};
  for (size_t i = 0; i < places; ++i) {
    expected.push_back(countWindows(s, input[i + 1] + 2 * getPadding()[i], filter[i + 2].offset(),
                                    getStrides()[i], getDilations()[i]));
  }
  expected.push_back(filter[0]);
  if (made != kOutput) {
    s.same(output, expected, [&] {
      return "the output " + str(output) + " of this convolution must be " + str(expected);
    });
  }
  s.result(s.operand().getElement(), made == kOutput ? expected : shapes[made]);
}

// The sum of input * filter * output is linear in each of the three, and the op is its derivative
// by one. So the gradient by another is the same op, with g in the result's place.
Tensor ConvolutionOp::gradient(Builder& b, unsigned operand, Tensor g) {
  expect(!getChannelsLast(), "a convolution with `channels_last` has no gradient");
  const size_t made = madeRole(*this);
  const std::array<mlir::Value, 3> values = tensors();
  std::array<Tensor, 3> all = {b(values[0]), b(values[1]), b(values[2])};
  all[made] = g;
  return convolve(all, operand < made ? operand : operand + 1, typeOf(getOperand(operand)),
                  {Axes(getStrides()), Axes(getPadding()), Axes(getDilations()), getGroups()});
}

// The factors are the input's axes, and then the output's channels. With groups, both tensors'
// channels are one factor.
ShardingRule ConvolutionOp::shardingRule() {
  using Kind = ShardingRule::Limit::Kind;
  const int64_t rank = getType().rank();
  const bool grouped = getGroups() != 1;
  const int64_t in = rank - 1;
  const int64_t out = grouped ? in : rank;
  std::array<Axes, 3> factors = {ShardingRule::sequence(rank), Axes(rank, ShardingRule::kWhole),
                                 ShardingRule::sequence(rank)};
  factors[kFilter][0] = factors[kOutput].back() = out;
  if (!grouped) factors[kFilter][getChannelsLast() ? rank - 1 : 1] = in;
  ShardingRule rule{.linearIn = {{0}, {1}}, .limits = {{in}, {out}}};
  const Size groups = floorDiv(typeOf(tensors()[kInput]).dim(in), filterShape()[1]);
  if (grouped) rule.limits = {{in, Kind::Grouped, groups}};
  for (auto [role, own] : llvm::enumerate(factors))
    role == madeRole(*this) ? rule.results.push_back(own) : rule.operands.push_back(own);
  for (int64_t axis = 1; axis < in; ++axis) {
    rule.limits.push_back({axis, Kind::Shifted});
    // The outputs that reach a share of the input would begin at no regular place.
    if (madeRole(*this) == kInput && getStrides()[axis - 1] > 1) rule.keepWhole(axis);
  }
  return rule;
}

// Along a spatial axis every rank works on as many places as the fullest, and drops what is beyond
// its share.
Tensor ConvolutionOp::divide(Builder& b, PlacedTypes placed) {
  const std::array<mlir::Value, 3> values = tensors();
  const Placement input = placed(values[kInput]).getPlacement();
  const Placement output = placed(values[kOutput]).getPlacement();
  const int64_t axis = input.axis;
  if (!input.isSplit() || axis == 0) return {};
  if (axis == getType().rank() - 1) {
    if (getGroups() != 1) setGroupsAttr(b.getI64IntegerAttr(0));
    return {};
  }
  ConvolutionWindow window{Axes(getStrides()), Axes(getPadding()), Axes(getDilations()),
                           getGroups()};
  const int64_t reach = (filterShape()[axis + 1].offset() - 1) * window.dilations[axis - 1];
  const int64_t stride = window.strides[axis - 1];
  const int64_t padding = window.padding[axis - 1];
  const size_t made = madeRole(*this);
  std::array<Tensor, 3> all = {b(values[0]), b(values[1]), b(values[2])};
  if (made == kInput) {
    all[kOutput] = halo(all[kOutput], output, padding - reach, input.most(), input.most() + reach);
    window.padding[axis - 1] = reach;
    Shape shape(getType().getShape());
    shape[axis] = input.most();
    return slice(convolve(all, made, getType().with(shape), window), axis, 0, input.local());
  }
  all[kInput] = halo(all[kInput], input, -padding, output.most() * stride,
                     (output.most() - 1) * stride + reach + 1);
  window.padding[axis - 1] = 0;
  if (made == kOutput) return slice(convolve(all, made, {}, window), axis, 0, output.local());
  all[kOutput] = pad(all[kOutput], axis, 0, output.most());
  return convolve(all, made, getType(), window);
}

Tensor convolution(const Tensor& input, const Tensor& filter, const ConvolutionWindow& window) {
  Tensor x = moveAxis(input, 1, -1);
  ConvolutionWindow rest = window;
  // A window of one place only skips inputs. Without those, all three directions are products.
  const size_t places = window.strides.size();
  if (x.rank() == filter.rank() && x.rank() == static_cast<int64_t>(places) + 2 &&
      product(filter.shape().drop_front(2)) == 1 && window.padding == Axes(places, 0)) {
    for (auto [axis, stride] : llvm::enumerate(rest.strides)) {
      const auto along = static_cast<int64_t>(axis) + 1;
      if (stride > 1) x = slice(x, along, 0, ceilDiv(x.dim(along), stride), stride);
      stride = std::min<int64_t>(stride, 1);
    }
  }
  return moveAxis(convolve({x, filter}, kOutput, {}, rest), -1, 1);
}

Tensor transposedConvolution(const Tensor& x, const Tensor& filter, Index places,
                             const ConvolutionWindow& window) {
  Shape shape = {x.dim(0)};
  llvm::append_range(shape, places);
  shape.push_back(filter.dim(1) * window.groups);
  return moveAxis(convolve({Tensor(), filter, moveAxis(x, 1, -1)}, kInput,
                           checkedType(x.element(), shape), window),
                  -1, 1);
}

}  // namespace lockstep
