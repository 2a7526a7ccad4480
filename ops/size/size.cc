#include "ops/size/size.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/MathExtras.h"

namespace lockstep {
namespace {

using Kind = Atom::Kind;
using Atoms = llvm::SmallVector<AtomRef, 2>;

// Hostile sizes wrap around; tensor types and the runtime refuse extents that large.
int64_t add(int64_t a, int64_t b) { return static_cast<int64_t>(uint64_t(a) + uint64_t(b)); }
int64_t multiply(int64_t a, int64_t b) { return static_cast<int64_t>(uint64_t(a) * uint64_t(b)); }
int64_t divide(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return multiply(a, b);
  return llvm::divideFloorSigned(a, b);
}

template <typename T>
int order(const T& a, const T& b) {
  return a < b ? -1 : static_cast<int>(b < a);
}

bool precedes(const AtomRef& a, const AtomRef& b) { return compare(a, b) < 0; }

// Graded lexicographic order, under which polynomial division terminates.
int compareProducts(const Atoms& a, const Atoms& b) {
  if (a.size() != b.size()) return order(b.size(), a.size());
  for (auto [x, y] : llvm::zip(a, b)) {
    if (int result = compare(x, y)) return result;
  }
  return 0;
}

Size makeAtom(Kind kind, const Size& lhs, const Size& rhs) {
  return Size(std::make_shared<Atom>(kind, "", lhs, rhs, llvm::hash_combine(kind, lhs, rhs)));
}

Term leadingTerm(const Size& size) {
  return size.isConstant() ? Term{size.offset(), {}} : size.terms().front();
}

std::optional<Term> divideTerm(const Term& a, const Term& b) {
  if (multiply(divide(a.coefficient, b.coefficient), b.coefficient) != a.coefficient ||
      !std::ranges::includes(a.atoms, b.atoms, precedes)) {
    return std::nullopt;
  }
  Term quotient{divide(a.coefficient, b.coefficient), {}};
  std::ranges::set_difference(a.atoms, b.atoms, std::back_inserter(quotient.atoms), precedes);
  return quotient;
}

// a = quotient*b + remainder, for b other than 0.
std::pair<Size, Size> dividePolynomials(Size a, const Size& b) {
  Size quotient;
  Size remainder;
  const Term divisor = leadingTerm(b);
  while (a != 0) {
    const Term lead = leadingTerm(a);
    if (std::optional<Term> part = divideTerm(lead, divisor)) {
      quotient += Size(*part);
      a = a - Size(*part) * b;
    } else {
      remainder += Size(lead);
      a = a - Size(lead);
    }
  }
  return {quotient, remainder};
}

Size extreme(Kind kind, const Size& a, const Size& b) {
  if (std::optional<int64_t> gap = (a - b).constant()) {
    return (*gap < 0) == (kind == Kind::Min) ? a : b;
  }
  // min(min(a, b), b) is min(a, b).
  for (auto [outer, other] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    const AtomRef atom = outer->asAtom();
    if (atom && atom->kind == kind && (atom->lhs == *other || atom->rhs == *other)) return *outer;
  }
  return compare(a, b) > 0 ? makeAtom(kind, a, b) : makeAtom(kind, b, a);
}

// A number in place of a share's ranks stands for the first of so many.
Size combine(Kind kind, const Size& a, const Size& b) {
  if (kind == Kind::Share) return b.isConstant() ? ceilDiv(a, b) : makeAtom(kind, a, b);
  return kind == Kind::FloorDiv ? floorDiv(a, b) : extreme(kind, a, b);
}

std::string spell(const Atom& atom, Spelling spelling) {
  if (atom.kind == Kind::Symbol) return atom.name;
  if (atom.kind != Kind::FloorDiv) {
    const char* name = atom.kind == Kind::Share ? "share("
                       : atom.kind == Kind::Min ? "min("
                                                : "max(";
    return name + atom.lhs.str(spelling) + ", " + atom.rhs.str(spelling) + ")";
  }
  auto operand = [&](const Size& size) {
    const bool bare = size.isConstant() || !size.asSymbol().empty();
    return bare ? size.str(spelling) : "(" + size.str(spelling) + ")";
  };
  return operand(atom.lhs) + (spelling == Spelling::Mlir ? " floordiv " : " // ") +
         operand(atom.rhs);
}

bool isOfModelAxis(llvm::StringRef symbol) {
  symbol.consume_back(kRankSuffix);
  return symbol == kTensorRanks || symbol == kContextRanks;
}

// The term without its sign. `negated` says that a unary minus stands before it.
std::string spell(const Term& term, bool negated, Spelling spelling) {
  const uint64_t magnitude = llvm::AbsoluteValue(term.coefficient);
  std::string text = magnitude == 1 ? "" : std::to_string(magnitude);
  const bool alone = magnitude == 1 && term.atoms.size() == 1 && !negated;
  for (const AtomRef& atom : term.atoms) {
    if (!text.empty()) text += "*";
    const std::string factor = spell(*atom, spelling);
    text += atom->kind == Kind::FloorDiv && !alone ? "(" + factor + ")" : factor;
  }
  return text;
}

}  // namespace

Size::Size(std::vector<Term> terms, int64_t offset) : offset_(offset) {
  if (!terms.empty()) terms_ = std::make_shared<const std::vector<Term>>(std::move(terms));
}

Size::Size(const Term& term) : offset_(term.atoms.empty() ? term.coefficient : 0) {
  if (!term.atoms.empty() && term.coefficient != 0) {
    terms_ = std::make_shared<const std::vector<Term>>(1, term);
  }
}

Size Size::symbol(llvm::StringRef name) {
  return Size(std::make_shared<Atom>(Kind::Symbol, name.str(), 0, 0, llvm::hash_value(name)));
}

std::optional<int64_t> Size::constant() const {
  return isConstant() ? std::optional(offset_) : std::nullopt;
}

bool Size::isFixed() const { return llvm::all_of(symbols(), isOfModelAxis); }

AtomRef Size::asAtom() const {
  if (offset_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms().front();
  return term.coefficient == 1 && term.atoms.size() == 1 ? term.atoms.front() : nullptr;
}

llvm::StringRef Size::asSymbol() const {
  return asAtom() ? llvm::StringRef(terms().front().atoms.front()->name) : llvm::StringRef();
}

void Size::forEachAtom(llvm::function_ref<void(const AtomRef&)> visit) const {
  for (const Term& term : terms()) {
    for (const AtomRef& atom : term.atoms) {
      atom->lhs.forEachAtom(visit);
      atom->rhs.forEachAtom(visit);
      visit(atom);
    }
  }
}

bool Size::contains(llvm::StringRef symbol) const {
  bool found = false;
  forEachAtom([&](const AtomRef& atom) { found |= atom->name == symbol; });
  return found;
}

std::vector<std::string> Size::symbols() const {
  std::vector<std::string> names;
  forEachAtom([&](const AtomRef& atom) {
    if (atom->kind == Kind::Symbol && !llvm::is_contained(names, atom->name)) {
      names.push_back(atom->name);
    }
  });
  return names;
}

Size Size::rewrite(llvm::function_ref<std::optional<Size>(const AtomRef&)> replace) const {
  auto rewriteAtom = [&](const AtomRef& atom) -> std::optional<Size> {
    if (atom->kind == Kind::Symbol) return replace(atom);
    const Size lhs = atom->lhs.rewrite(replace);
    const Size rhs = atom->rhs.rewrite(replace);
    if (lhs == atom->lhs && rhs == atom->rhs) return replace(atom);
    // Canonicalising may leave any polynomial; its new atoms get their turn too.
    const Size rebuilt = combine(atom->kind, lhs, rhs);
    Size result = rebuilt.offset();
    for (const Term& term : rebuilt.terms()) {
      Size part = term.coefficient;
      for (const AtomRef& factor : term.atoms) {
        const bool fresh = factor->kind == atom->kind;
        part *= (fresh ? replace(factor) : std::nullopt).value_or(Size(factor));
      }
      result += part;
    }
    return result;
  };

  Size changes;
  for (const Term& term : terms()) {
    Term kept{term.coefficient, {}};
    Size replaced = 1;
    for (const AtomRef& atom : term.atoms) {
      if (std::optional<Size> value = rewriteAtom(atom)) {
        replaced *= *value;
      } else {
        kept.atoms.push_back(atom);
      }
    }
    if (kept.atoms.size() != term.atoms.size()) changes += Size(kept) * replaced - Size(term);
  }
  return *this + changes;
}

Size Size::substitute(llvm::StringRef symbol, const Size& value) const {
  return rewrite([&](const AtomRef& atom) {
    return atom->name == symbol ? std::optional(value) : std::nullopt;
  });
}

int64_t Size::evaluate(llvm::function_ref<int64_t(llvm::StringRef)> valueOf) const {
  int64_t sum = offset_;
  for (const Term& term : terms()) {
    int64_t value = term.coefficient;
    for (const AtomRef& atom : term.atoms) {
      value = multiply(
          value, atom->kind == Kind::Symbol
                     ? valueOf(atom->name)
                     : combine(atom->kind, atom->lhs.evaluate(valueOf), atom->rhs.evaluate(valueOf))
                           .offset());
    }
    sum = add(sum, value);
  }
  return sum;
}

int64_t Size::typical() const {
  return evaluate([](llvm::StringRef symbol) {
    return !isOfModelAxis(symbol) ? 192 : symbol.ends_with(kRankSuffix) ? 0 : 1;
  });
}

std::optional<std::pair<Size, Size>> Size::linearIn(const AtomRef& atom) const {
  auto parts = dividePolynomials(*this, Size(atom));
  bool mentioned = false;
  auto look = [&](const AtomRef& other) { mentioned |= compare(atom, other) == 0; };
  parts.first.forEachAtom(look);
  parts.second.forEachAtom(look);
  return mentioned ? std::nullopt : std::optional(parts);
}

std::string Size::str(Spelling spelling) const {
  std::string text;
  for (const Term& term : terms()) {
    const bool negative = term.coefficient < 0;
    const bool first = text.empty();
    if (!first) text += negative ? " - " : " + ";
    if (first && negative) text += "-";
    text += spell(term, first && negative, spelling);
  }
  if (text.empty()) return std::to_string(offset_);
  if (offset_ == 0) return text;
  return text + (offset_ < 0 ? " - " : " + ") + std::to_string(llvm::AbsoluteValue(offset_));
}

Size operator+(const Size& a, const Size& b) {
  if (a.isConstant() || b.isConstant()) {
    Size sum = a.isConstant() ? b : a;
    sum.offset_ = add(a.offset_, b.offset_);
    return sum;
  }
  std::vector<Term> terms;
  llvm::ArrayRef<Term> left = a.terms();
  llvm::ArrayRef<Term> right = b.terms();
  while (!left.empty() && !right.empty()) {
    const int side = compareProducts(left.front().atoms, right.front().atoms);
    Term term = side <= 0 ? left.consume_front() : right.consume_front();
    if (side == 0) term.coefficient = add(term.coefficient, right.consume_front().coefficient);
    if (term.coefficient != 0) terms.push_back(std::move(term));
  }
  llvm::append_range(terms, left);
  llvm::append_range(terms, right);
  return {std::move(terms), add(a.offset_, b.offset_)};
}

Size operator*(const Size& a, const Size& b) {
  if (a == 1) return b;
  if (b == 1) return a;
  // Multiplying by one term keeps the order of the others.
  auto scale = [&](const Term& by) {
    std::vector<Term> terms;
    for (const Term& term : a.terms()) {
      Term result{multiply(term.coefficient, by.coefficient), {}};
      if (result.coefficient == 0) continue;
      std::ranges::merge(term.atoms, by.atoms, std::back_inserter(result.atoms), precedes);
      terms.push_back(std::move(result));
    }
    return Size(std::move(terms), 0) + Size(Term{multiply(a.offset_, by.coefficient), by.atoms});
  };
  Size result = scale({b.offset_, {}});
  for (const Term& term : b.terms()) result += scale(term);
  return result;
}

int compare(const AtomRef& a, const AtomRef& b) {
  if (a == b) return 0;
  if (a->kind != b->kind) return order(a->kind, b->kind);
  if (a->kind == Kind::Symbol) return a->name.compare(b->name);
  const int result = compare(a->lhs, b->lhs);
  return result != 0 ? result : compare(a->rhs, b->rhs);
}

int compare(const Size& a, const Size& b) {
  if (a.terms_ != b.terms_) {
    if (a.terms().size() != b.terms().size()) return order(a.terms().size(), b.terms().size());
    for (auto [x, y] : llvm::zip(a.terms(), b.terms())) {
      if (int result = compareProducts(x.atoms, y.atoms)) return result;
      if (int result = order(x.coefficient, y.coefficient)) return result;
    }
  }
  return order(a.offset_, b.offset_);
}

llvm::hash_code hash_value(const Size& size) {
  llvm::hash_code hash = llvm::hash_value(size.offset_);
  for (const Term& term : size.terms()) {
    hash = llvm::hash_combine(hash, term.coefficient);
    for (const AtomRef& atom : term.atoms) hash = llvm::hash_combine(hash, atom->hash);
  }
  return hash;
}

Size floorDiv(const Size& a, const Size& b) {
  if (a.isConstant() && b.isConstant()) return divide(a.offset(), b.offset());
  if (b == 0 || b == 1) return a * b;
  if (b.isConstant() && b.offset() < 0 && b.offset() != INT64_MIN) return floorDiv(-a, -b);

  auto [quotient, rest] = dividePolynomials(a, b);
  if (rest == 0) return quotient;
  if (const Size shared = commonFactor(rest, b); !shared.isConstant()) {
    return quotient + floorDiv(floorDiv(rest, shared), floorDiv(b, shared));
  }
  Size divisor = b;
  if (std::optional<int64_t> constant = b.constant()) {
    // Keep the offset in [0, b), and cancel what the coefficients share with b.
    const int64_t whole = divide(rest.offset(), *constant);
    quotient += whole;
    rest = rest - multiply(whole, *constant);
    if (rest.isConstant()) return quotient;
    const Size terms = rest - rest.offset();
    const Size shared = commonFactor(terms, b);
    rest = dividePolynomials(terms, shared).first + divide(rest.offset(), shared.offset());
    divisor = divide(*constant, shared.offset());
  }
  // (x // c + k) // d is (x + k*c) // (c*d), for the positive divisors that sizes have.
  const AtomRef inner = (rest - rest.offset()).asAtom();
  if (inner && inner->kind == Kind::FloorDiv) {
    return quotient + floorDiv(inner->lhs + inner->rhs * rest.offset(), inner->rhs * divisor);
  }
  return quotient + makeAtom(Kind::FloorDiv, rest, divisor);
}

Size min(const Size& a, const Size& b) { return extreme(Kind::Min, a, b); }
Size max(const Size& a, const Size& b) { return extreme(Kind::Max, a, b); }

Size share(const Size& count, const Size& ranks) { return combine(Kind::Share, count, ranks); }

Size shareStart(const Size& count, const Size& ranks) {
  return min(count,
             Size::symbol(ranks.asSymbol().str() + kRankSuffix.str()) * ceilDiv(count, ranks));
}

std::optional<Size> exactDiv(const Size& a, const Size& b) {
  if (b == 0) return std::nullopt;
  auto [quotient, remainder] = dividePolynomials(a, b);
  return remainder == 0 ? std::optional(quotient) : std::nullopt;
}

Size commonFactor(const Size& a, const Size& b) {
  uint64_t coefficient = 0;
  std::optional<Atoms> atoms;
  auto meet = [&](const Term& term) {
    if (term.coefficient == 0) return;
    coefficient = std::gcd(coefficient, llvm::AbsoluteValue(term.coefficient));
    Atoms shared;
    std::ranges::set_intersection(atoms.value_or(term.atoms), term.atoms,
                                  std::back_inserter(shared), precedes);
    atoms = shared;
  };
  for (const Size* size : {&a, &b}) {
    llvm::for_each(size->terms(), meet);
    meet({size->offset(), {}});
  }
  return atoms ? Size(Term{static_cast<int64_t>(coefficient), *atoms}) : 1;
}

Size product(llvm::ArrayRef<Size> sizes) {
  Size result = 1;
  for (const Size& size : sizes) result *= size;
  return result;
}

Size linearize(llvm::ArrayRef<Size> index, llvm::ArrayRef<Size> shape) {
  Size position;
  for (auto [i, extent] : llvm::zip_equal(index, shape)) position = position * extent + i;
  return position;
}

Shape delinearize(Size position, llvm::ArrayRef<Size> shape) {
  Shape index(shape.size());
  const auto* outermost = llvm::find_if(shape, [](const Size& extent) { return extent != 1; });
  for (auto axis = std::ssize(shape) - 1; axis > outermost - shape.begin(); --axis) {
    const Size above = floorDiv(position, shape[axis]);
    index[axis] = position - above * shape[axis];
    position = above;
  }
  if (outermost != shape.end()) index[outermost - shape.begin()] = position;
  return index;
}

std::string str(llvm::ArrayRef<Size> shape, Spelling spelling) {
  std::string text;
  for (const Size& size : shape) text += (text.empty() ? "" : ", ") + size.str(spelling);
  return "[" + text + "]";
}

}  // namespace lockstep
