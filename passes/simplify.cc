// One walk forwards that applies each op's own identities and shares equal ops, and one backwards
// that drops what is no longer needed. An op is visited after its operands have settled, so one
// walk is enough.

#include "ops/core/location.h"
#include "ops/repetition.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::OperationEquivalence;

struct SameComputation : llvm::DenseMapInfo<Operation*> {
  static unsigned getHashValue(Operation* op) {
    return OperationEquivalence::computeHash(op, OperationEquivalence::directHashValue,
                                             OperationEquivalence::ignoreHashValue,
                                             OperationEquivalence::IgnoreLocations);
  }
  static bool isEqual(Operation* a, Operation* b) {
    auto real = [](Operation* op) { return op != getEmptyKey() && op != getTombstoneKey(); };
    return a == b ||
           (real(a) && real(b) &&
            OperationEquivalence::isEquivalentTo(a, b, OperationEquivalence::IgnoreLocations));
  }
};

// Two sizes that are read from one value in one way are one size. False if there were none.
bool mergeDataSizes(Pass& pass) {
  llvm::DenseMap<std::pair<mlir::OperationName, mlir::Value>, llvm::StringRef> first;
  llvm::StringMap<Size> renamed;
  for (Operation* op : pass.ops()) {
    if (llvm::isa<EndRepeatOp>(op)) first.clear();
    const llvm::StringRef symbol = definedSymbol(op);
    if (symbol.empty()) continue;
    const auto [earlier, fresh] = first.try_emplace({op->getName(), op->getOperand(0)}, symbol);
    if (fresh) continue;
    renamed[symbol] = Size::symbol(earlier->second);
    op->erase();
  }
  if (renamed.empty()) return false;
  rewriteSizes(pass.program, [&](const Size& size) {
    return size.rewrite([&](const AtomRef& atom) {
      return renamed.contains(atom->name) ? std::optional(renamed.at(atom->name)) : std::nullopt;
    });
  });
  return true;
}

void simplifyOps(Pass& pass) {
  mlir::Block& body = pass.body();
  llvm::DenseSet<Operation*, SameComputation> seen;
  llvm::DenseSet<Operation*, SameComputation> beforeRepeat;
  for (auto next = body.begin(); next != body.end();) {
    Operation* op = &*next++;
    // A repeat may not run at all, so nothing after it can share what it computes.
    if (llvm::isa<RepeatOp>(op)) beforeRepeat = seen;
    if (llvm::isa<EndRepeatOp>(op)) seen = beforeRepeat;
    if (op->getNumResults() == 0 || !mlir::isMemoryEffectFree(op)) continue;
    if (auto rule = llvm::dyn_cast<Simplifiable>(op)) {
      Operation* settled = op->getPrevNode();
      pass.b.moveBefore(op);
      const Tensor simpler = rule.simplify(pass.b);
      if (simpler && simpler.type() == op->getResult(0).getType()) {
        op->getResult(0).replaceAllUsesWith(simpler.value());
        op->erase();
        // The ops that the rule made get their turn.
        next = settled ? std::next(settled->getIterator()) : body.begin();
        continue;
      }
    }
    if (const auto [earlier, fresh] = seen.insert(op); !fresh) {
      if (keepsFloat32(op->getLoc())) (*earlier)->setLoc(keepingFloat32((*earlier)->getLoc()));
      op->replaceAllUsesWith(*earlier);
      op->erase();
    }
  }
}

}  // namespace

void simplify(Pass& pass) {
  do {
    simplifyOps(pass);
  } while (mergeDataSizes(pass));
  for (UpdateOp op : llvm::make_early_inc_range(pass.body().getOps<UpdateOp>())) {
    if (op.getState() == op.getValue()) op.erase();
  }
  removeDeadOps(pass.body());
}

}  // namespace lockstep
