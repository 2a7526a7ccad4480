#include "compiler/codegen/common/loop_nest.h"

#include <numeric>

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

namespace lockstep {

namespace arith = mlir::arith;
using mlir::Value;
using Predicate = arith::CmpIPredicate;

LoopNest::LoopNest(mlir::Block* entry, mlir::Location location, int64_t lanes)
    : entry_(entry), location_(location), lanes_(lanes) {}

mlir::OpBuilder LoopNest::at(size_t depth) const {
  if (depth < loops_.size()) return mlir::OpBuilder(loops_[depth]);
  mlir::OpBuilder b(location_.getContext());
  b.setInsertionPointToEnd(loops_.empty() ? entry_ : &loops_.back()->getRegion(0).front());
  return b;
}

Placed LoopNest::hoisted(llvm::ArrayRef<Placed> operands,
                         llvm::function_ref<Value(mlir::OpBuilder&, mlir::ValueRange)> emit) {
  const bool vector = llvm::any_of(operands, [](const Placed& x) { return x.isVector(); });
  Values values;
  size_t depth = 0;
  for (const Placed& x : operands) {
    values.push_back(vector ? splat(x).value : x.value);
    depth = std::max(depth, x.depth);
  }
  mlir::OpBuilder b = at(depth);
  return {emit(b, values), depth};
}

Placed LoopNest::constant(mlir::TypedAttr value) {
  Placed& known = constants_[value];
  if (!known) known.value = at(0).create<arith::ConstantOp>(location_, value);
  return known;
}

Placed LoopNest::integer(int64_t value) { return constant(here().getI64IntegerAttr(value)); }

Placed LoopNest::laneNumbers(mlir::Type type) {
  llvm::SmallVector<llvm::APInt> numbers;
  for (int64_t lane = 0; lane < lanes_; ++lane)
    numbers.emplace_back(type.getIntOrFloatBitWidth(), lane);
  return constant(mlir::DenseElementsAttr::get(mlir::VectorType::get(lanes_, type), numbers));
}

Placed LoopNest::splat(const Placed& x) {
  if (x.isVector()) return x;
  const auto type = mlir::VectorType::get(lanes_, x.value.getType());
  return {at(x.depth).create<mlir::vector::BroadcastOp>(location_, type, x.value), x.depth};
}

Placed LoopNest::both(const Placed& a, const Placed& b) {
  if (a && b) return make<arith::AndIOp>({a, b});
  return a ? a : b;
}

Placed LoopNest::zeroUnless(const Placed& valid, const Placed& value) {
  if (!valid) return value;
  const Placed zero = constant(here().getZeroAttr(mlir::getElementTypeOrSelf(value.value)));
  return hoisted({valid, value, zero}, [&](mlir::OpBuilder& b, mlir::ValueRange x) {
    return b.create<arith::SelectOp>(location_, x[0], x[1], x[2]);
  });
}

void LoopNest::define(const Size& symbol, const Placed& value) {
  symbols_[symbol.asSymbol()] = value;
  if (symbol == laneSymbol_) firstLane_ = {};
}

void LoopNest::defineLanes(const Size& symbol, const Placed& first) {
  define(symbol, make<arith::AddIOp>({first, laneNumbers(first.value.getType())}));
  laneSymbol_ = symbol;
  firstLane_ = first;
}

Placed LoopNest::evaluate(const Atom& atom, const Facts& facts) {
  if (atom.kind == Atom::Kind::Symbol) return symbols_.at(atom.name);
  const Placed a = evaluate(atom.lhs, facts);
  Placed b = evaluate(atom.rhs, facts);
  if (atom.kind == Atom::Kind::Min) return make<arith::MinSIOp>({a, b});
  if (atom.kind == Atom::Kind::Max) return make<arith::MaxSIOp>({a, b});
  // The division may be hoisted out of a loop that, the divisor being 0, never runs.
  if (!atom.rhs.isConstant()) b = make<arith::MaxSIOp>({b, integer(1)});
  if (facts.proves(lessEqual(0, atom.lhs))) return make<arith::DivUIOp>({a, b});
  // For a negative a, floor(a / b) is ~(~a / b).
  const Placed sign = make<arith::ShRSIOp>({a, integer(63)});
  return make<arith::XOrIOp>({make<arith::DivUIOp>({make<arith::XOrIOp>({a, sign}), b}), sign});
}

// Outer and scalar operands go first, so that as much as possible is done once.
Placed LoopNest::evaluate(const Size& size, const Facts& facts) {
  auto fold = [](llvm::SmallVector<Placed>& parts, auto combine) {
    llvm::stable_sort(parts, [](const Placed& a, const Placed& b) {
      return std::pair(a.isVector(), a.depth) < std::pair(b.isVector(), b.depth);
    });
    return std::accumulate(parts.begin() + 1, parts.end(), parts.front(), combine);
  };
  llvm::SmallVector<Placed> terms;
  if (size.offset() != 0 || size.isConstant()) terms.push_back(integer(size.offset()));
  for (const Term& term : size.terms()) {
    llvm::SmallVector<Placed> factors;
    if (term.coefficient != 1) factors.push_back(integer(term.coefficient));
    for (const AtomRef& atom : term.atoms) factors.push_back(evaluate(*atom, facts));
    terms.push_back(fold(factors, [&](Placed a, Placed b) { return make<arith::MulIOp>({a, b}); }));
  }
  return fold(terms, [&](Placed a, Placed b) { return make<arith::AddIOp>({a, b}); });
}

// A bound that falls between two vectors, as where tensors are joined, is tested once for all
// lanes.
Placed LoopNest::sharedByLanes(const Condition& condition, const Facts& facts) {
  if (condition.kind != Condition::Kind::LessEqual) return {};
  for (const Size& distance : {condition.rhs - condition.lhs, condition.lhs - condition.rhs - 1}) {
    const auto parts = firstLane_ ? distance.linearIn(laneSymbol_.asAtom()) : std::nullopt;
    if (!parts || !exactDiv(parts->second, lanes_)) continue;
    if (const Placed first = consecutiveFrom(distance, facts)) {
      const bool lower = distance == condition.rhs - condition.lhs;
      return make<arith::CmpIOp>({first, integer(0)}, lower ? Predicate::sge : Predicate::slt);
    }
  }
  return {};
}

Placed LoopNest::evaluate(const Condition& condition, const Facts& facts) {
  using Kind = Condition::Kind;
  if (const Placed shared = sharedByLanes(condition, facts)) return shared;
  if (condition.isComparison()) {
    const Predicate predicate = condition.kind == Kind::Equal      ? Predicate::eq
                                : condition.kind == Kind::NotEqual ? Predicate::ne
                                                                   : Predicate::sle;
    return make<arith::CmpIOp>({evaluate(condition.lhs, facts), evaluate(condition.rhs, facts)},
                               predicate);
  }
  const bool all = condition.kind == Kind::All;
  Placed result = constant(here().getBoolAttr(all));
  for (const Condition& part : condition.parts) {
    const Placed next = evaluate(part, facts);
    result = all ? make<arith::AndIOp>({result, next}) : make<arith::OrIOp>({result, next});
  }
  return result;
}

Placed LoopNest::consecutiveFrom(const Size& size, const Facts& facts) {
  const auto parts = firstLane_ ? size.linearIn(laneSymbol_.asAtom()) : std::nullopt;
  if (!parts || parts->first != 1) return {};
  auto varies = [&](const std::string& name) { return symbols_.at(name).isVector(); };
  if (llvm::any_of(parts->second.symbols(), varies)) return {};
  return make<arith::AddIOp>({evaluate(parts->second, facts), firstLane_});
}

LoopNest::Values LoopNest::loop(const Placed& begin, const Placed& end, int64_t step,
                                mlir::ValueRange initial,
                                llvm::function_ref<Values(const Placed&, mlir::ValueRange)> body) {
  const Value stride = integer(step).value;
  auto op = here().create<mlir::scf::ForOp>(location_, begin.value, end.value, stride, initial,
                                            [](auto&&...) {});
  loops_.push_back(op);
  const Values next = body({op.getInductionVar(), depth()}, op.getRegionIterArgs());
  here().create<mlir::scf::YieldOp>(location_, next);
  loops_.pop_back();
  return Values(op.getResults());
}

void LoopNest::when(const Placed& condition, llvm::function_ref<void()> body) {
  auto op = here().create<mlir::scf::IfOp>(location_, mlir::TypeRange(), condition.value,
                                           /*addThenBlock=*/true, /*addElseBlock=*/false);
  loops_.push_back(op);
  body();
  here().create<mlir::scf::YieldOp>(location_);
  loops_.pop_back();
}

}  // namespace lockstep
