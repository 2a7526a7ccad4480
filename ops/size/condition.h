// Statements about Sizes.

#ifndef OPS_SIZE_CONDITION_H_
#define OPS_SIZE_CONDITION_H_

#include <string>
#include <vector>

#include "ops/size/size.h"

namespace lockstep {

// A comparison, or a conjunction or disjunction of Conditions. Negation is pushed to the leaves.
struct Condition {
  enum class Kind : uint8_t { Equal, NotEqual, LessEqual, All, Any };
  Kind kind = Kind::All;
  Size lhs, rhs;                 // of a comparison
  std::vector<Condition> parts;  // of All and Any

  bool isComparison() const { return kind != Kind::All && kind != Kind::Any; }
  Condition negated() const;
  Condition map(llvm::function_ref<Size(const Size&)> change) const;
  void forEachSize(llvm::function_ref<void(const Size&)> visit) const;
  bool evaluate(llvm::function_ref<int64_t(llvm::StringRef)> valueOf) const;
  std::string str(Spelling spelling = Spelling::Python) const;

  bool operator==(const Condition&) const = default;
  friend llvm::hash_code hash_value(const Condition& condition);
};

inline Condition equal(const Size& a, const Size& b) { return {Condition::Kind::Equal, a, b}; }
inline Condition notEqual(const Size& a, const Size& b) {
  return {Condition::Kind::NotEqual, a, b};
}
inline Condition lessEqual(const Size& a, const Size& b) {
  return {Condition::Kind::LessEqual, a, b};
}
inline Condition less(const Size& a, const Size& b) {
  return b.isConstant() ? lessEqual(a, b - 1) : lessEqual(a + 1, b);
}
Condition allOf(std::vector<Condition> parts);
Condition anyOf(std::vector<Condition> parts);

}  // namespace lockstep

#endif  // OPS_SIZE_CONDITION_H_
