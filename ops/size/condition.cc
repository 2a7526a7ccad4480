#include "ops/size/condition.h"

#include "llvm/ADT/STLExtras.h"

namespace lockstep {
namespace {

Condition join(Condition::Kind kind, std::vector<Condition> parts) {
  if (parts.size() == 1) return parts.front();
  return {.kind = kind, .parts = std::move(parts)};
}

}  // namespace

Condition allOf(std::vector<Condition> parts) {
  return join(Condition::Kind::All, std::move(parts));
}

Condition anyOf(std::vector<Condition> parts) {
  return join(Condition::Kind::Any, std::move(parts));
}

Condition Condition::negated() const {
  if (kind == Kind::Equal) return notEqual(lhs, rhs);
  if (kind == Kind::NotEqual) return equal(lhs, rhs);
  if (kind == Kind::LessEqual) return less(rhs, lhs);
  Condition result{.kind = kind == Kind::All ? Kind::Any : Kind::All};
  for (const Condition& part : parts) result.parts.push_back(part.negated());
  return result;
}

Condition Condition::map(llvm::function_ref<Size(const Size&)> change) const {
  if (isComparison()) return {kind, change(lhs), change(rhs)};
  Condition result{.kind = kind};
  for (const Condition& part : parts) result.parts.push_back(part.map(change));
  return result;
}

void Condition::forEachSize(llvm::function_ref<void(const Size&)> visit) const {
  if (isComparison()) {
    visit(lhs);
    visit(rhs);
  }
  for (const Condition& part : parts) part.forEachSize(visit);
}

bool Condition::evaluate(llvm::function_ref<int64_t(llvm::StringRef)> valueOf) const {
  auto holds = [&](const Condition& part) { return part.evaluate(valueOf); };
  if (kind == Kind::All) return llvm::all_of(parts, holds);
  if (kind == Kind::Any) return llvm::any_of(parts, holds);
  const int64_t a = lhs.evaluate(valueOf);
  const int64_t b = rhs.evaluate(valueOf);
  return kind == Kind::LessEqual ? a <= b : (a == b) == (kind == Kind::Equal);
}

std::string Condition::str(Spelling spelling) const {
  if (isComparison()) {
    // MLIR has no token for `!`, nor could it tell `<=` from an opening bracket.
    const bool mlir = spelling == Spelling::Mlir;
    const char* sign = mlir ? " le " : " <= ";
    if (kind == Kind::Equal) sign = mlir ? " eq " : " == ";
    if (kind == Kind::NotEqual) sign = mlir ? " ne " : " != ";
    return lhs.str(spelling) + sign + rhs.str(spelling);
  }
  std::string text;
  for (const Condition& part : parts) text += (text.empty() ? "" : ", ") + part.str(spelling);
  return (kind == Kind::All ? "all(" : "any(") + text + ")";
}

llvm::hash_code hash_value(const Condition& condition) {
  return llvm::hash_combine(condition.kind, condition.lhs, condition.rhs,
                            llvm::hash_combine_range(condition.parts));
}

}  // namespace lockstep
