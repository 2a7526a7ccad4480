#include "passes/sharding/raggedness.h"

#include "ops/control_flow.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "ops/views.h"
#include "passes/sharding/sharding_choices.h"

namespace lockstep {

using mlir::Operation;
using mlir::Value;

constexpr llvm::StringLiteral kRemedy =
    "pad all ranks' data to one length, and compile without --ragged";

void Raggedness::follow(Operation* op) {
  bool differs = llvm::any_of(inputsOf(op), [&](Value x) { return differing_.contains(x); });
  if (differs && op->getNumResults() == 0 && bodiesOf(op).empty()) {
    pass_.fail(producerOf(op->getOperands().back()),
               "this belongs to no row of the batch, yet depends on a ragged axis, so the ranks "
               "would disagree on it",
               kRemedy);
  }
  forEachSize(op, [&](const Size& size) { differs |= known_.isRagged(size); });
  for (Value result : op->getResults()) {
    if (differs && (placementOf(result).isReplicated() || placementOf(result).even))
      differing_.insert(result);
  }
}

void Raggedness::followControl(Operation* op) {
  auto scan = llvm::dyn_cast<ScanOp>(op);
  const bool ownTrips = scan && known_.isRagged(scan.getLength());
  if (Operation* meeting = ownTrips ? findMeetingOfRows(op) : nullptr) {
    pass_.fail(meeting, "this combines rows from different ranks, in a loop whose length is ragged",
               kRemedy);
  }
  const auto bodies = bodiesOf(op);
  if (!scan && (differs(op->getOperand(0)) ||
                (llvm::isa<WhileOp>(op) && differs(bodies[0]->back().getOperand(0))))) {
    pass_.fail(op, "this predicate depends on a ragged axis, so the ranks would disagree on it",
               kRemedy);
  }
  for (const mlir::OpResult result : op->getResults()) {
    const unsigned number = result.getResultNumber();
    auto yieldsOwn = [&](mlir::Block* body) { return differs(body->back().getOperand(number)); };
    if (placementOf(result).isReplicated() &&
        (ownTrips || llvm::any_of(bodies, yieldsOwn) ||
         (number < carriesOf(op) && differs(op->getOperand(number)))))
      differing_.insert(result);
  }
}

void Raggedness::expectSameShape(Value value, Operation* user) {
  const llvm::ArrayRef<Size> shape = typeOf(value).getShape();
  if (!known_.isRagged(shape)) return;
  pass_.fail(
      llvm::isa<OutputOp, YieldOp>(user) ? producerOf(value) : user,
      "this combines rows from different ranks, but their shape " + str(shape) + " is ragged",
      kRemedy);
}

bool Raggedness::mustStayPartial(Operation* op) const {
  return llvm::any_of(op->getOperands(), [&](Value x) {
    return placementOf(x).isPartial() ? known_.isRagged(typeOf(x).getShape())
                                      : differing_.contains(x);
  });
}

std::optional<std::pair<unsigned, int64_t>> Raggedness::wholeRowsOperand(Operation* op,
                                                                         const Size& batch) const {
  if (llvm::any_of(op->getOperands(), [](Value x) { return placementOf(x).isSplit(); }))
    return std::nullopt;
  for (auto [index, operand] : llvm::enumerate(op->getOperands())) {
    const llvm::ArrayRef<Size> shape = typeOf(operand).getShape();
    const auto* rows = llvm::find(shape, batch);
    if (!batch.isConstant() && rows != shape.end() && differing_.contains(operand)) {
      return std::pair(index, rows - shape.begin());
    }
  }
  return std::nullopt;
}

Tensor Raggedness::countOverRanks(Operation* op, const Size& batch) {
  Builder& b = pass_.b;
  if (op->getNumResults() != 1 || batch.isConstant()) return {};
  const Tensor x = b(op->getResult(0));
  const std::optional<Size> size = symbolicValue(x);
  if (!size || !size->contains(batch.asSymbol()) || !known_.isRagged(*size)) return {};
  b.moveAfter(op);
  return broadcastTo(cast(count(*size, batch), x.element()), x.shape());
}

Tensor Raggedness::count(const Size& size, const Size& batch) {
  Builder& b = pass_.b;
  auto number = [&](const Size& value, llvm::ArrayRef<Size> shape = {}) {
    return sizeValue(b, TensorType::of(b.getI64Type(), shape), value);
  };
  auto ofAtom = [&](const AtomRef& atom) {
    if (atom->kind == Atom::Kind::Symbol || atom->kind == Atom::Kind::Share)
      return number(Size(atom));
    const Tensor lhs = count(atom->lhs, batch);
    const Tensor rhs = count(atom->rhs, batch);
    if (atom->kind == Atom::Kind::FloorDiv) return (lhs - (lhs % rhs + rhs) % rhs) / rhs;
    return atom->kind == Atom::Kind::Min ? minimum(lhs, rhs) : maximum(lhs, rhs);
  };
  Tensor total = number(size.offset());
  for (const Term& term : size.terms()) {
    const std::optional<Size> perRow = exactDiv(Size(term), batch);
    Tensor part;
    if (perRow && known_.isRagged(*perRow)) {
      part = sum(number(*perRow, batch), 0);
    } else {
      part = number(term.coefficient);
      for (const AtomRef& atom : term.atoms) part = part * ofAtom(atom);
    }
    total = total + part;
  }
  return total;
}

}  // namespace lockstep
