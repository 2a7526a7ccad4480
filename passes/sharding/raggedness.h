// What ragged axes mean for placements.
//
// Along a ragged axis each rank has its own extent, and each row is computed at its own rank's. So
// a tensor that is not split, such as a table of positions cut to length, may still differ by rank;
// and a tensor with a ragged shape can be neither gathered nor reduced over the ranks. Where a
// program would need either, or would store what differs, it has no one-device meaning and is
// refused.

#ifndef PASSES_SHARDING_RAGGEDNESS_H_
#define PASSES_SHARDING_RAGGEDNESS_H_

#include "passes/analysis/known_sizes.h"
#include "passes/stage.h"

namespace lockstep {

class Raggedness {
 public:
  // The ranks of one replica have the same batch, so along the other axes nothing is ragged.
  Raggedness(Pass& pass, MeshAxis over) : pass_(pass), known_(pass.program) {
    if (over != MeshAxis::Data) known_.ignoreRaggedness();
  }

  // To be called for each op in order, once it is placed.
  void follow(mlir::Operation* op);
  bool differs(mlir::Value value) const { return differing_.contains(value); }

  // In place of `follow`, for a loop or a branch whose bodies are placed.
  void followControl(mlir::Operation* op);

  // For a value that stands for `source` in another placement.
  void inherit(mlir::Value value, mlir::Value source) {
    if (differing_.contains(source)) differing_.insert(value);
  }

  // Fails at `user` unless `value` can take part in a collective.
  void expectSameShape(mlir::Value value, mlir::Operation* user);

  // Whether reducing a partial operand first is impossible, or would mix up the ranks' own values.
  bool mustStayPartial(mlir::Operation* op) const;
  // If no operand is split: one with a ragged shape and all the batch's rows, and the rows' axis.
  std::optional<std::pair<unsigned, int64_t>> wholeRowsOperand(mlir::Operation* op,
                                                               const Size& batch) const;
  // If `op` gives a size such as batch*length, which counts the elements of all rows: new ops after
  // it that count each row at its own length. Otherwise null.
  Tensor countOverRanks(mlir::Operation* op, const Size& batch);

 private:
  Tensor count(const Size& size, const Size& batch);

  Pass& pass_;
  KnownSizes known_;
  llvm::DenseSet<mlir::Value> differing_;  // replicated in name only
};

}  // namespace lockstep

#endif  // PASSES_SHARDING_RAGGEDNESS_H_
