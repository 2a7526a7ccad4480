// The ways in which an op can run on several ranks, worked out from its ShardingRule. Each function
// gives null if there is no such way.

#ifndef PASSES_SHARDING_SHARDING_CHOICES_H_
#define PASSES_SHARDING_SHARDING_CHOICES_H_

#include <optional>

#include "ops/core/interfaces.h"

namespace lockstep {

inline Placement placementOf(mlir::Value value) { return typeOf(value).getPlacement(); }
// Whether the value is split so that the ranks' parts follow each other along the axis.
bool isContiguous(mlir::Value value);

// How many rows the program's inputs have, or 1 if they have none.
Size batchOf(mlir::Block& body);
// A guess, before the data axis is placed, at whether it will split this axis. A batch of fixed
// size has no symbol to go by, but its rows mostly come first, or second after a length.
bool mayHoldRows(TensorType type, int64_t axis, const Size& batch);

struct Choice {
  llvm::SmallVector<Placement, 3> operands;
  llvm::SmallVector<Placement, 1> results;

  bool operator==(const Choice&) const = default;
};

// The op's rule as it holds along that axis, if it has one. Throws a ProgramError unless it covers
// every operand and result.
std::optional<ShardingRule> shardingRuleOf(mlir::Operation* op, MeshAxis over);

// The first op in the placed op's bodies that needs other ranks' rows, or null.
mlir::Operation* findMeetingOfRows(mlir::Operation* op);
// On whole tensors, which any op can do.
Choice unsplit(mlir::Operation* op);

// Split along `factor` by the rows of `like`.
std::optional<Choice> splitAlong(mlir::Operation* op, const ShardingRule& rule, int64_t factor,
                                 const Placement& like);
// Taking an operand in this placement, if that is a split.
std::optional<Choice> following(mlir::Operation* op, const ShardingRule& rule, unsigned operand,
                                const Placement& given);
// Giving one of the results a split.
std::optional<Choice> yielding(mlir::OpResult result, const ShardingRule& rule,
                               const Placement& wanted);
// On the partial sums that the `linear` operands are.
std::optional<Choice> keepingPartial(mlir::Operation* op, llvm::ArrayRef<unsigned> linear);

// The splits that divide a part of the rows of `split`, the one with the most rows first.
llvm::SmallVector<Placement> coarserThan(const Placement& split);

// What the choice would have to gather, at typical sizes.
int64_t bytesGathered(mlir::Operation* op, const Choice& choice);

}  // namespace lockstep

#endif  // PASSES_SHARDING_SHARDING_CHOICES_H_
