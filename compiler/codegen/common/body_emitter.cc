#include "compiler/codegen/common/body_emitter.h"

#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace lockstep {
namespace {

namespace arith = mlir::arith;
using mlir::Operation;
using mlir::Value;

// How many terms are added one after another before their sum is put aside.
constexpr int64_t kRun = 256;
// What an inner loop of unknown length counts as. If it is long, it has runs of its own.
constexpr int64_t kUsualTerms = 16;

Scalars scalarsFor(kernel::ReduceOp op, size_t result, mlir::OpBuilder& b) {
  return {b, op.getLoc(), llvm::cast<mlir::TypeAttr>(op.getElements()[result]).getValue()};
}

Reduction kindOf(kernel::ReduceOp op, size_t result) {
  return parseReduction(llvm::cast<mlir::StringAttr>(op.getKinds()[result]))
      .value_or(Reduction::Sum);
}

bool isFloatSum(kernel::ReduceOp op, size_t result) {
  return kindOf(op, result) == Reduction::Sum && isFloat(op.getResult(result).getType());
}

}  // namespace

bool isConsecutive(const Size& address, llvm::ArrayRef<Size> indices) {
  const auto parts = indices.empty() ? std::nullopt : address.linearIn(indices.back().asAtom());
  return parts && parts->first == 1;
}

AccessSurvey::AccessSurvey(kernel::FuncOp kernel) {
  const Shape grid = kernel.getIndices();
  gridFits = !grid.empty();
  kernel.walk([&](Operation* op) {
    ordered |= llvm::isa<kernel::LoopOp>(op);
    hasRows |= llvm::isa<kernel::ReduceOp>(op) && !kernel::indicesOf(op).empty();
    if (llvm::isa<kernel::ReduceOp, kernel::LoopOp>(op)) {
      hasLoops = true;
      for (const Size& extent : kernel::extentsOf(op))
        gridFits = gridFits && !extent.contains(grid.back().asSymbol());
    }
    const auto at = op->getAttrOfType<SizeAttr>("at");
    if (!at || op->getParentOp() == kernel) return;
    const Size address = at.getValue();
    const Shape row = kernel::indicesOf(op->getParentOp());
    // What stays the same along one of the two is as cheap to read either way.
    if (llvm::isa<kernel::ReduceOp>(op->getParentOp()) && !grid.empty() && !row.empty() &&
        !(address.contains(grid.back().asSymbol()) && address.contains(row.back().asSymbol())))
      return;
    alongGrid += isConsecutive(address, grid) ? 1 : 0;
    alongRow += isConsecutive(address, row) ? 1 : 0;
  });
}

Size atValues(const Size& size, llvm::ArrayRef<Size> parameters, llvm::ArrayRef<Size> values) {
  return size.rewrite([&](const AtomRef& atom) {
    const auto* parameter = llvm::find(parameters, Size(atom));
    return parameter == parameters.end() ? std::nullopt
                                         : std::optional(values[parameter - parameters.begin()]);
  });
}

BodyEmitter::BodyEmitter(kernel::FuncOp kernel, mlir::Block* entry, int64_t lanes, bool vectorized)
    : kernel_(kernel),
      location_(kernel.getLoc()),
      nest_(entry, location_, lanes),
      facts_(kernel::factsIn(kernel)),
      vectorized_(vectorized) {}

llvm::SmallVector<Placed> BodyEmitter::emitOps(llvm::iterator_range<mlir::Block::iterator> ops) {
  for (Operation& op : ops) {
    if (llvm::isa<kernel::YieldOp>(op)) return operandsOf(&op);
    llvm::TypeSwitch<Operation*>(&op)
        .Case([&](kernel::ReduceOp reduce) { emitReduce(reduce); })
        .Case([&](kernel::LoopOp loop) { emitLoop(loop); })
        .Case([&](kernel::CheckOp check) { emitCheck(check); })
        .Case([&](kernel::StoreOp store) { emitStore(store); })
        .Case(
            [&](kernel::BindOp bind) { nest_.define(bind.getName(), values_.at(bind.getValue())); })
        .Default([&](Operation* other) {
          const Placed value = emitValue(other);
          values_[other->getResult(0)] = value;
        });
  }
  return {};
}

BodyEmitter::Values BodyEmitter::emitLoops(Operation* op, size_t axis, size_t end,
                                           mlir::ValueRange initial,
                                           llvm::function_ref<Values(mlir::ValueRange)> body) {
  if (axis == end) return body(initial);
  const Shape extents = kernel::extentsOf(op);
  const Size inner = product(llvm::ArrayRef(extents).drop_front(axis + 1));
  const Range all{.begin = nest_.integer(0),
                  .end = evaluate(extents[axis]),
                  .extent = extents[axis],
                  .terms = inner.constant().value_or(kUsualTerms)};
  return inRuns(
      op, all, initial, [&](const Placed& from, const Placed& to, mlir::ValueRange start) {
        return nest_.loop(from, to, 1, start, [&](const Placed& index, mlir::ValueRange carried) {
          nest_.define(kernel::indicesOf(op)[axis], index);
          return emitLoops(op, axis + 1, end, carried, body);
        });
      });
}

BodyEmitter::Values BodyEmitter::inRuns(Operation* op, const Range& range, mlir::ValueRange initial,
                                        RangeLoop loop) {
  auto reduce = llvm::dyn_cast<kernel::ReduceOp>(op);
  llvm::SmallVector<int64_t, 2> runs;
  if (reduce && llvm::any_of(llvm::seq(reduce.getNumResults()),
                             [&](size_t result) { return isFloatSum(reduce, result); })) {
    const int64_t shortest = range.stride * (kRun / std::clamp<int64_t>(range.terms, 1, kRun));
    for (const int64_t run : {shortest, shortest * kRun}) {
      if (!facts_.proves(lessEqual(range.extent, 2 * run))) runs.push_back(run);
    }
  }
  return inRuns(reduce, runs, range.begin, range.end, initial, loop);
}

BodyEmitter::Values BodyEmitter::inRuns(kernel::ReduceOp op, llvm::ArrayRef<int64_t> runs,
                                        const Placed& begin, const Placed& end,
                                        mlir::ValueRange initial, RangeLoop loop) {
  if (runs.empty()) return loop(begin, end, initial);
  return nest_.loop(begin, end, runs.back(), initial,
                    [&](const Placed& from, mlir::ValueRange before) {
                      const Placed to = nest_.make<arith::MinSIOp>(
                          {nest_.make<arith::AddIOp>({from, nest_.integer(runs.back())}), end});
                      Values after = inRuns(op, runs.drop_back(), from, to, identities(op), loop);
                      for (auto [i, total] : llvm::enumerate(after))
                        total = combine(op, i, before[i], total);
                      return after;
                    });
}

void BodyEmitter::emitLoop(kernel::LoopOp op) {
  auto carryAll = [&](auto&& values) {
    return llvm::map_to_vector<6>(values, [&](const Placed& x) { return carry(x); });
  };
  emitLoops(op, 0, op.getIndices().size(), carryAll(operandsOf(op)), [&](mlir::ValueRange before) {
    const llvm::SaveAndRestore outer(facts_, kernel::factsIn(op, facts_));
    for (auto [argument, value] : llvm::zip(op.getBody()->getArguments(), before))
      values_[argument] = {value, nest_.depth()};
    return Values(carryAll(emitBody(op)));
  });
}

void BodyEmitter::defineIndices(llvm::ArrayRef<Size> indices, llvm::ArrayRef<Size> extents,
                                Placed position,
                                llvm::function_ref<void(const Placed&)> defineLast) {
  for (auto axis = std::ssize(indices) - 1; axis >= 0; --axis) {
    Placed index = position;
    if (extents[axis] == 1) {
      index = nest_.integer(0);
    } else if (axis > 0) {
      const Placed count = evaluate(extents[axis]);
      index = nest_.make<arith::RemUIOp>({position, count});
      position = nest_.make<arith::DivUIOp>({position, count});
    }
    nest_.define(indices[axis], index);
    if (axis + 1 == std::ssize(indices)) defineLast(index);
  }
}

Placed BodyEmitter::validity(Operation* op) {
  const auto valid = op->getAttrOfType<ConditionAttr>("valid");
  return valid ? nest_.evaluate(valid.getValue(), facts_) : Placed();
}

BodyEmitter::Values BodyEmitter::identities(kernel::ReduceOp op) {
  Values initial;
  for (size_t i = 0; i < op.getNumResults(); ++i) {
    mlir::OpBuilder top = nest_.at(0);
    initial.push_back(carry({scalarsFor(op, i, top).identity(kindOf(op, i))}));
  }
  return initial;
}

Value BodyEmitter::combine(kernel::ReduceOp op, size_t result, Value a, Value b) {
  mlir::OpBuilder builder = nest_.here();
  return scalarsFor(op, result, builder).combine(kindOf(op, result), a, b);
}

Value BodyEmitter::combineLanes(kernel::ReduceOp op, size_t result, Value vector) {
  for (int64_t half = nest_.lanes() / 2; half > 0; half /= 2) {
    auto part = [&](int64_t from) -> Value {
      return nest_.here().create<mlir::vector::ShuffleOp>(
          location_, vector, vector, llvm::to_vector(llvm::seq(from, from + half)));
    };
    const Value low = part(0);
    vector = combine(op, result, low, part(half));
  }
  return nest_.here().create<mlir::vector::ExtractOp>(location_, vector, 0);
}

llvm::SmallVector<Placed> BodyEmitter::operandsOf(Operation* op) {
  llvm::SmallVector<Placed> operands;
  for (Value operand : op->getOperands()) operands.push_back(values_.at(operand));
  return operands;
}

Placed BodyEmitter::emitValue(Operation* op) {
  if (auto constant = llvm::dyn_cast<arith::ConstantOp>(op))
    return nest_.constant(constant.getValue());
  if (auto index = llvm::dyn_cast<kernel::IndexOp>(op)) return evaluate(index.getValue());
  if (auto load = llvm::dyn_cast<kernel::LoadOp>(op)) return emitLoad(load);
  if (auto guard = llvm::dyn_cast<kernel::GuardOp>(op)) {
    return nest_.zeroUnless(validity(op), values_.at(guard.getValue()));
  }
  expect(op->getNumOperands() > 0 && op->getNumResults() == 1 &&
             op->hasTrait<mlir::OpTrait::Elementwise>(),
         op->getName().getStringRef() + " cannot be part of a kernel");
  return nest_.hoisted(operandsOf(op), [&](mlir::OpBuilder& b, mlir::ValueRange operands) {
    Operation* made = b.clone(*op);
    made->setOperands(operands);
    if (auto vector = llvm::dyn_cast<mlir::VectorType>(operands[0].getType())) {
      made->getResult(0).setType(vector.clone(op->getResult(0).getType()));
    }
    return made->getResult(0);
  });
}

}  // namespace lockstep
