#include "ops/size/facts.h"

#include <algorithm>

#include <numeric>
#include "llvm/ADT/STLExtras.h"

namespace lockstep {

// Proves a Size non-negative by eliminating one atom at a time: where the Size rises with the atom
// it puts in a lower bound, and where it falls an upper bound.
class Prover {
 public:
  explicit Prover(const Facts& facts) : facts_(facts) {}

  bool nonNegative(const Size& size) {
    if (size.isConstant()) return size.offset() >= 0;
    if (--fuel_ < 0) return false;
    if (size.offset() >= 0 && llvm::all_of(size.terms(), [&](const Term& term) {
          return term.coefficient > 0 &&
                 llvm::all_of(term.atoms, [&](const AtomRef& atom) { return isPlain(atom); });
        })) {
      return true;
    }
    for (const AtomRef& atom : eliminationOrder(size)) {
      auto parts = size.linearIn(atom);
      if (!parts) continue;
      const auto& [slope, rest] = *parts;
      const bool rising = nonNegative(slope);
      if (rising || nonNegative(-slope)) return eliminate(atom, slope, rest, rising);
    }
    return false;
  }

 private:
  using Kind = Atom::Kind;

  Facts::Bounds boundsOf(const AtomRef& symbol) const {
    Facts::Bounds bounds = facts_.bounds_.lookup(symbol->name);
    if (bounds.lower) bounds.lower = std::max(*bounds.lower, facts_.leastSymbol_);
    return bounds;
  }

  // Non-negative at a glance.
  bool isPlain(const AtomRef& atom) {
    if (atom->kind == Kind::Symbol) return boundsOf(atom).lower.value_or(-1) >= 0;
    if (atom->kind == Kind::Share) return true;
    if (atom->kind == Kind::Max) return nonNegative(atom->lhs) || nonNegative(atom->rhs);
    return nonNegative(atom->lhs) &&
           (atom->kind == Kind::FloorDiv && facts_.positiveDivisors_ ? true
                                                                     : nonNegative(atom->rhs));
  }

  // An atom's bounds are made of simpler atoms, which may cancel; so the most involved go first.
  llvm::SmallVector<AtomRef> eliminationOrder(const Size& size) const {
    llvm::SmallVector<std::pair<int, AtomRef>> ranked;
    for (const Term& term : size.terms()) {
      for (const AtomRef& atom : term.atoms) {
        int weight = 0;
        Size(atom).forEachAtom([&](const AtomRef& part) {
          const std::optional<Size> upper = boundsOf(part).upper;
          weight += 1 + (upper ? 8 + static_cast<int>(upper->symbols().size()) : 0);
        });
        ranked.emplace_back(-weight, atom);
      }
    }
    llvm::stable_sort(ranked, llvm::less_first());
    return llvm::to_vector(llvm::make_second_range(ranked));
  }

  // Whether slope*atom + rest is non-negative.
  bool eliminate(const AtomRef& atom, const Size& slope, const Size& rest, bool rising) {
    auto holdsAt = [&](const Size& bound) { return nonNegative(slope * bound + rest); };
    if (atom->kind == Kind::Symbol) {
      const Facts::Bounds bounds = boundsOf(atom);
      return rising ? bounds.lower && holdsAt(*bounds.lower)
                    : bounds.upper && holdsAt(*bounds.upper);
    }
    if (atom->kind == Kind::Share) return holdsAt(rising ? Size(0) : atom->lhs);
    if (atom->kind != Kind::FloorDiv) {
      const bool either = rising == (atom->kind == Kind::Max);
      return either ? holdsAt(atom->lhs) || holdsAt(atom->rhs)
                    : holdsAt(atom->lhs) && holdsAt(atom->rhs);
    }
    if (rising && isPlain(atom) && holdsAt(0)) return true;
    const Size& divisor = atom->rhs;
    if (!facts_.positiveDivisors_ && !nonNegative(divisor - 1)) return false;
    // For q = x // d:  x - d + 1 <= d*q <= x.
    const Size bound = rising ? atom->lhs - divisor + 1 : atom->lhs;
    if (std::optional<Size> times = exactDiv(slope, divisor)) {
      return nonNegative(*times * bound + rest);
    }
    // An integer e is non-negative if d*e > -d.
    return nonNegative(slope * bound + divisor * rest + divisor - 1);
  }

  const Facts& facts_;
  int fuel_ = 400;
};

Facts Facts::insideLoops() {
  Facts facts;
  facts.positiveDivisors_ = true;
  return facts;
}

Facts Facts::withSymbolsAtLeast(int64_t lower) const {
  Facts facts = *this;
  facts.leastSymbol_ = lower;
  return facts;
}

void Facts::addIndex(llvm::StringRef symbol, const Size& extent) {
  bounds_[symbol] = {.upper = extent - 1};
}

void Facts::addSigned(llvm::StringRef symbol) { bounds_[symbol] = {.lower = std::nullopt}; }

void Facts::assumeNonNegative(const Size& size) {
  if (size.isConstant()) return;
  const Size variable = size - size.offset();
  if (llvm::StringRef name = variable.asSymbol(); !name.empty()) {
    std::optional<int64_t>& lower = bounds_[name].lower;
    lower = std::max(lower.value_or(INT64_MIN), -size.offset());
  } else if (const Size negated = -variable; !negated.asSymbol().empty()) {
    std::optional<Size>& upper = bounds_[negated.asSymbol()].upper;
    upper = min(upper.value_or(size.offset()), size.offset());
  } else if (!llvm::is_contained(nonNegatives_, size)) {
    nonNegatives_.push_back(size);
  }
}

void Facts::assume(const Condition& condition) {
  using Kind = Condition::Kind;
  if (condition.kind == Kind::All) {
    for (const Condition& part : condition.parts) assume(part);
  } else if (condition.kind == Kind::LessEqual || condition.kind == Kind::Equal) {
    assumeNonNegative(condition.rhs - condition.lhs);
    if (condition.kind == Kind::Equal) assumeNonNegative(condition.lhs - condition.rhs);
  } else {
    others_.push_back(condition);
  }
}

bool Facts::nonNegative(const Size& size) const {
  if (size.isConstant()) return size.offset() >= 0;
  return Prover(*this).nonNegative(size) || llvm::any_of(nonNegatives_, [&](const Size& known) {
           return Prover(*this).nonNegative(size - known);
         });
}

bool Facts::within(const Size& size, const Size& extent) const {
  return nonNegative(size) && nonNegative(extent - 1 - size);
}

Answer Facts::decide(const Condition& condition) const {
  using Kind = Condition::Kind;
  if (llvm::is_contained(others_, condition)) return Answer::Yes;
  if (!condition.isComparison()) {
    const Answer decisive = condition.kind == Kind::All ? Answer::No : Answer::Yes;
    Answer answer = condition.kind == Kind::All ? Answer::Yes : Answer::No;
    for (const Condition& part : condition.parts) {
      const Answer own = decide(part);
      if (own == decisive) return own;
      if (own == Answer::Unknown) answer = own;
    }
    return answer;
  }
  const Size gap = condition.rhs - condition.lhs;
  if (condition.kind == Kind::LessEqual) {
    if (nonNegative(gap)) return Answer::Yes;
    return nonNegative(-gap - 1) ? Answer::No : Answer::Unknown;
  }
  const bool same = nonNegative(gap) && nonNegative(-gap);
  // No multiple of 4 is 1, say.
  int64_t step = 0;
  for (const Term& term : gap.terms()) step = std::gcd(step, term.coefficient);
  const bool misses = step != 0 && gap.offset() % step != 0;
  if (!same && !misses && !nonNegative(gap - 1) && !nonNegative(-gap - 1)) return Answer::Unknown;
  return same == (condition.kind == Kind::Equal) ? Answer::Yes : Answer::No;
}

std::optional<Size> Facts::simplifyQuotient(const Size& dividend, const Size& divisor) const {
  if (within(dividend, divisor)) return 0;
  if (within(dividend + divisor, divisor)) return -1;
  // (g*high + low) // (g*d) is high // d when low lies in [0, g).
  for (const Term& candidate : dividend.terms()) {
    const Size factor = commonFactor(Size(candidate), divisor);
    if (factor == 1 || (!positiveDivisors_ && !nonNegative(factor - 1))) continue;
    Size high;
    for (const Term& term : dividend.terms()) high += exactDiv(Size(term), factor).value_or(0);
    if (within(dividend - high * factor, factor)) {
      return simplify(floorDiv(high, floorDiv(divisor, factor)));
    }
  }
  return std::nullopt;
}

Size Facts::simplify(const Size& size) const {
  return size.rewrite([&](const AtomRef& atom) -> std::optional<Size> {
    if (atom->kind == Atom::Kind::Symbol || atom->kind == Atom::Kind::Share) return std::nullopt;
    if (atom->kind == Atom::Kind::FloorDiv) return simplifyQuotient(atom->lhs, atom->rhs);
    const bool least = atom->kind == Atom::Kind::Min;
    if (nonNegative(atom->lhs - atom->rhs)) return least ? atom->rhs : atom->lhs;
    if (nonNegative(atom->rhs - atom->lhs)) return least ? atom->lhs : atom->rhs;
    return std::nullopt;
  });
}

Shape Facts::simplify(llvm::ArrayRef<Size> sizes) const {
  Shape result;
  for (const Size& size : sizes) result.push_back(simplify(size));
  return result;
}

}  // namespace lockstep
