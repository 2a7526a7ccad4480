// Work that is done more than once; see repetition.td.

#ifndef OPS_REPETITION_H_
#define OPS_REPETITION_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/repetition.h.inc"

namespace lockstep {

void addRepetitionOps(GraphDialect& dialect);

// Builds one ls.repeat, at the Builder's place.
class Repetition {
 public:
  // Its symbols begin with `name`.
  Repetition(Builder& b, llvm::StringRef name, const Size& rows, int64_t step);

  const Size& offset() const { return offset_; }
  const Size& count() const { return count_; }

  // What the terms of all the rounds combine to. It may be used once the repeat has ended. A small
  // sum of floats comes in double precision.
  Tensor accumulate(const Tensor& term, Reduction reduction);

  EndRepeatOp end();

 private:
  Builder& b_;
  Size offset_, count_;
  RepeatOp start_;
  int64_t accumulators_;  // in the whole program
};

}  // namespace lockstep

#endif  // OPS_REPETITION_H_
