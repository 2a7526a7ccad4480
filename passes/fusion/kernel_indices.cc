#include "passes/fusion/kernel_indices.h"

#include "llvm/ADT/StringMap.h"

namespace lockstep {
namespace {

using mlir::Operation;

bool isLoop(Operation* op) {
  return llvm::isa<kernel::FuncOp, kernel::ReduceOp, kernel::LoopOp>(op);
}

void collectOpen(const Condition& condition, const Facts& facts, std::vector<Condition>& open) {
  if (condition.kind == Condition::Kind::All) {
    for (const Condition& part : condition.parts) collectOpen(part, facts, open);
    return;
  }
  const Condition simple = condition.map([&](const Size& size) { return facts.simplify(size); });
  if (!llvm::is_contained(open, simple) && !facts.proves(simple)) open.push_back(simple);
}

void simplifyBody(Operation* loop, const Facts& facts) {
  mlir::MLIRContext* context = loop->getContext();
  for (Operation& op : loop->getRegion(0).front()) {
    if (isLoop(&op)) simplifyBody(&op, kernel::factsIn(&op, facts));
    for (const char* name : {"at", "value"}) {
      if (auto size = op.getAttrOfType<SizeAttr>(name)) {
        op.setAttr(name, SizeAttr::get(context, facts.simplify(size.getValue())));
      }
    }
    if (auto valid = op.getAttrOfType<ConditionAttr>("valid")) {
      std::vector<Condition> open;
      collectOpen(valid.getValue(), facts, open);
      op.removeAttr("valid");
      if (!open.empty()) op.setAttr("valid", ConditionAttr::get(context, allOf(open)));
    }
  }
}

// Index number `place` of `loop` becomes outer*inner + a new index below `inner`.
struct Split {
  Operation* loop;
  size_t place;
  Size outer, inner;
};

std::optional<Split> findSplit(kernel::FuncOp kernel) {
  llvm::SmallVector<AtomRef> quotients;
  forEachSize(kernel, [&](const Size& size) {
    size.forEachAtom([&](const AtomRef& atom) {
      if (atom->kind == Atom::Kind::FloorDiv) quotients.push_back(atom);
    });
  });
  std::optional<Split> best;
  if (quotients.empty()) return best;
  kernel.walk([&](Operation* loop) {
    if (!isLoop(loop)) return;
    const Shape extents = kernel::extentsOf(loop);
    const Shape indices = kernel::indicesOf(loop);
    for (auto [place, index] : llvm::enumerate(indices)) {
      for (const AtomRef& quotient : quotients) {
        const auto parts = quotient->lhs.linearIn(index.asAtom());
        const std::optional<Size> inner =
            parts ? exactDiv(quotient->rhs, parts->first) : std::nullopt;
        if (!inner || *inner == 1 || inner->typical() < 1) continue;
        const std::optional<Size> outer = exactDiv(extents[place], *inner);
        if (!outer || *outer == 1 || *outer == 0) continue;
        if (!best || inner->typical() < best->inner.typical()) best = {loop, place, *outer, *inner};
      }
    }
  });
  return best;
}

void apply(const Split& split, int64_t serial) {
  Shape indices = kernel::indicesOf(split.loop);
  Shape extents = kernel::extentsOf(split.loop);
  const Size outer = indices[split.place];
  const Size inner = Size::symbol((outer.asSymbol() + "$" + llvm::Twine(serial)).str());
  rewriteSizes(split.loop, [&](const Size& size) {
    return size.substitute(outer.asSymbol(), outer * split.inner + inner);
  });
  extents[split.place] = split.outer;
  indices.insert(indices.begin() + split.place + 1, inner);
  extents.insert(extents.begin() + split.place + 1, split.inner);
  split.loop->setAttr("indices", ShapeAttr::get(split.loop->getContext(), indices));
  split.loop->setAttr("extents", ShapeAttr::get(split.loop->getContext(), extents));
}

// A name keeps its first letter.
void renameSymbols(kernel::FuncOp kernel) {
  llvm::StringMap<Size> names;
  llvm::DenseMap<char, int> counts;
  auto rename = [&](const Size& symbol) {
    const char letter = symbol.asSymbol().front();
    names[symbol.asSymbol()] = Size::symbol(letter + std::to_string(counts[letter]++));
  };
  llvm::for_each(kernel.getParameters(), rename);
  kernel.walk<mlir::WalkOrder::PreOrder>([&](Operation* op) {
    if (isLoop(op)) llvm::for_each(kernel::indicesOf(op), rename);
    if (auto bind = llvm::dyn_cast<kernel::BindOp>(op)) rename(bind.getName());
  });
  rewriteSizes(kernel, [&](const Size& size) {
    return size.rewrite([&](const AtomRef& atom) {
      return names.contains(atom->name) ? std::optional(names.at(atom->name)) : std::nullopt;
    });
  });
}

}  // namespace

void simplifyIndices(kernel::FuncOp kernel) {
  for (int64_t serial = 0;; ++serial) {
    simplifyBody(kernel, kernel::factsIn(kernel));
    const std::optional<Split> split = findSplit(kernel);
    if (!split) break;
    apply(*split, serial);
  }
  kernel.walk([](kernel::GuardOp guard) {
    if (guard.getValid()) return;
    guard.replaceAllUsesWith(guard.getValue());
    guard.erase();
  });
  renameSymbols(kernel);
}

}  // namespace lockstep
