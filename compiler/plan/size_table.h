// The plan's table of size expressions, in which each distinct part is computed once.

#ifndef COMPILER_PLAN_SIZE_TABLE_H_
#define COMPILER_PLAN_SIZE_TABLE_H_

#include <map>
#include <tuple>

#include "llvm/ADT/StringMap.h"
#include "ops/size/condition.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep {

class SizeTable {
 public:
  explicit SizeTable(plan::ProgramT& program) : program_(program) {}

  // Returns the symbol's index. One that is already declared stays as it is.
  uint32_t declare(llvm::StringRef name, plan::SymbolKind kind, uint32_t input = 0,
                   uint32_t axis = 0);

  // The symbols for the number of ranks along an axis, and for this rank's place.
  void declareRanks(llvm::StringRef ranks, llvm::StringRef rank, plan::MeshAxis over);

  // These throw a ProgramError for a symbol that was not declared.
  uint32_t operator()(const Size& size);
  std::vector<uint32_t> operator()(llvm::ArrayRef<Size> sizes);
  uint32_t operator()(const Condition& condition);

 private:
  uint32_t node(plan::SizeOp op, int64_t a, int64_t b = 0);
  uint32_t atom(const Atom& atom);

  plan::ProgramT& program_;
  llvm::StringMap<uint32_t> symbols_;
  std::map<std::tuple<plan::SizeOp, int64_t, int64_t>, uint32_t> nodes_;
};

}  // namespace lockstep

#endif  // COMPILER_PLAN_SIZE_TABLE_H_
