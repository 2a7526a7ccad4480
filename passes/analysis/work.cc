#include "passes/analysis/work.h"

#include <map>

namespace lockstep {

// An op does one multiply-add for each combination of its factors. An axis that must stay whole has
// no factor, so those of the tensor with the most such elements count too: a filter's window, or
// attention's keys and their width.
double libraryWork(mlir::Operation* op, SizeValues valueOf) {
  auto shardable = llvm::dyn_cast<Shardable>(op);
  if (!shardable || !llvm::isa<LibraryCall>(op)) return 0;
  const ShardingRule rule = shardable.shardingRule();
  std::map<int64_t, double> extents;
  double mostWhole = 1;
  const auto visit = [&](mlir::Value value, llvm::ArrayRef<int64_t> factors) {
    double whole = 1;
    for (auto [extent, factor] : llvm::zip(typeOf(value).getShape(), factors)) {
      if (factor < 0) {
        whole *= valueOf(extent);
      } else {
        extents.try_emplace(factor, valueOf(extent));
      }
    }
    mostWhole = std::max(mostWhole, whole);
  };
  for (auto [result, factors] : llvm::zip(op->getResults(), rule.results)) visit(result, factors);
  for (auto [operand, factors] : llvm::zip(op->getOperands(), rule.operands))
    visit(operand, factors);
  double work = mostWhole;
  for (const double extent : llvm::make_second_range(extents)) work *= extent;
  return work;
}

}  // namespace lockstep
