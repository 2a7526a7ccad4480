// What is known about symbols, and what follows from it.
//
// Every symbol is at least 0 unless it is declared otherwise. Questions are answered yes, no or
// unknown; the reasoning is sound and incomplete, so "unknown" must never be read as "no".

#ifndef OPS_SIZE_FACTS_H_
#define OPS_SIZE_FACTS_H_

#include <optional>
#include <vector>

#include "llvm/ADT/StringMap.h"
#include "ops/size/condition.h"
#include "ops/size/size.h"

namespace lockstep {

enum class Answer : uint8_t { No, Yes, Unknown };

class Facts {
 public:
  // Facts for the body of a loop nest. It runs only over tensors with elements, so whatever an
  // index is divided by is positive.
  static Facts insideLoops();
  // Facts under which every symbol is at least `lower`.
  Facts withSymbolsAtLeast(int64_t lower) const;

  void assume(const Condition& condition);
  // Declares a loop index in [0, extent).
  void addIndex(llvm::StringRef symbol, const Size& extent);
  // Declares a symbol that may be negative.
  void addSigned(llvm::StringRef symbol);

  Answer decide(const Condition& condition) const;
  bool proves(const Condition& condition) const { return decide(condition) == Answer::Yes; }

  // Drops the quotients, minima and maxima that the facts settle.
  Size simplify(const Size& size) const;
  Shape simplify(llvm::ArrayRef<Size> sizes) const;

 private:
  friend class Prover;

  struct Bounds {
    std::optional<int64_t> lower = 0;
    std::optional<Size> upper;
  };

  bool nonNegative(const Size& size) const;
  bool within(const Size& size, const Size& extent) const;
  std::optional<Size> simplifyQuotient(const Size& dividend, const Size& divisor) const;
  void assumeNonNegative(const Size& size);

  llvm::StringMap<Bounds> bounds_;
  std::vector<Size> nonNegatives_;  // what bounds on one symbol cannot say
  std::vector<Condition> others_;   // what only answers the very same question
  int64_t leastSymbol_ = 0;
  bool positiveDivisors_ = false;
};

}  // namespace lockstep

#endif  // OPS_SIZE_FACTS_H_
