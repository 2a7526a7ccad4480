// What a program's ls.require ops and size-defining ops say about its symbols.

#ifndef PASSES_ANALYSIS_KNOWN_SIZES_H_
#define PASSES_ANALYSIS_KNOWN_SIZES_H_

#include "llvm/ADT/StringSet.h"
#include "ops/program.h"
#include "ops/size/facts.h"

namespace lockstep {

class KnownSizes {
 public:
  explicit KnownSizes(ProgramOp program);

  // Whether only running the step can tell the value.
  bool dependsOnData(const Size& size) const;
  bool dependsOnData(const Condition& condition) const;
  // Whether the value may differ among ranks that read their own data.
  bool isRagged(const Size& size) const;
  bool isRagged(llvm::ArrayRef<Size> shape) const;
  void ignoreRaggedness() { raggedSymbols_.clear(); }
  // Whether the value is certainly one that all ranks of the data axis have in common.
  bool isSameOnAllRanks(const Size& size) const;
  // Only that a number read from the data may be negative, unlike an extent or a count.
  Facts signs() const;
  // The most that a size from the data can be in a step that does not fail, if that is known.
  std::optional<Size> boundOf(ReadSizeOp read) const;
  // What is checked before the step begins.
  Facts factsBeforeStep() const;

 private:
  ProgramOp program_;
  llvm::StringSet<> dataSymbols_;
  llvm::StringSet<> raggedSymbols_;
  llvm::StringSet<> commonSymbols_ = {kRanks, kTensorRanks, kContextRanks};
};

}  // namespace lockstep

#endif  // PASSES_ANALYSIS_KNOWN_SIZES_H_
