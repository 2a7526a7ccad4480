#include "passes/known_sizes.h"
#include "ops/repetition.h"

namespace lockstep {

KnownSizes::KnownSizes(ProgramOp program) : program_(program) {
  for (InputOp input : program.getBody()->getOps<InputOp>()) {
    const Shape shape = input.getWhole().value_or(Shape(input.getType().getShape()));
    for (int64_t axis : input.getRagged().value_or(llvm::ArrayRef<int64_t>())) {
      // Every rank has its own number of rows as it is.
      if (axis != input.getBatchAxis()) raggedSymbols_.insert_range(shape[axis].symbols());
    }
  }
  for (mlir::Operation& op : *program.getBody()) {
    if (const llvm::StringRef symbol = definedSymbol(&op); !symbol.empty())
      dataSymbols_.insert(symbol);
    if (auto repeat = llvm::dyn_cast<RepeatOp>(op))
      dataSymbols_.insert_range(std::array{repeat.getOffset(), repeat.getCount()});
  }
}

bool KnownSizes::isRagged(const Size& size) const {
  return !raggedSymbols_.empty() && llvm::any_of(size.symbols(), [&](const std::string& name) {
    return raggedSymbols_.contains(name);
  });
}

bool KnownSizes::isRagged(llvm::ArrayRef<Size> shape) const {
  return llvm::any_of(shape, [&](const Size& size) { return isRagged(size); });
}

bool KnownSizes::dependsOnData(const Size& size) const {
  return llvm::any_of(size.symbols(),
                      [&](const std::string& name) { return dataSymbols_.contains(name); });
}

bool KnownSizes::dependsOnData(const Condition& condition) const {
  bool depends = false;
  condition.forEachSize([&](const Size& size) { depends |= dependsOnData(size); });
  return depends;
}

Facts KnownSizes::signs() const {
  Facts facts;
  for (ReadSizeOp read : ProgramOp(program_).getBody()->getOps<ReadSizeOp>()) {
    if (!read.getBound()) facts.addSigned(read.getSymbol());
  }
  return facts;
}

Facts KnownSizes::factsBeforeStep() const {
  Facts facts = signs();
  for (RequireOp require : ProgramOp(program_).getBody()->getOps<RequireOp>()) {
    if (!dependsOnData(require.getCondition())) facts.assume(require.getCondition());
  }
  return facts;
}

}  // namespace lockstep
