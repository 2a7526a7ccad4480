// A concatenation is a sum of pads, and each element of it asks every piece. For the hundreds of
// pieces that a recurrent layer stacks, that takes quadratic time. So neighbouring pieces are first
// joined among themselves, a few at a time. `fuse` then stores each such join.

#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/pointwise_ops.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

constexpr size_t kManyPieces = 12;
constexpr size_t kPiecesAJoin = 8;

struct Piece {
  Tensor tensor;
  int64_t start, end;
};

bool isInnerSum(Value value) {
  return value.getDefiningOp<AddOp>() && value.hasOneUse() && llvm::isa<AddOp>(*value.user_begin());
}

llvm::SmallVector<Value> termsOf(Operation* sum) {
  llvm::SmallVector<Value> terms;
  for (llvm::SmallVector<Value> left(sum->getOperands()); !left.empty();) {
    const Value next = left.pop_back_val();
    isInnerSum(next) ? llvm::append_range(left, next.getDefiningOp()->getOperands())
                     : terms.push_back(next);
  }
  return terms;
}

Tensor sumOfPads(llvm::ArrayRef<Piece> pieces, int64_t axis, int64_t first, const Size& extent) {
  Tensor total;
  for (const Piece& piece : pieces) {
    const Tensor placed = pad(piece.tensor, axis, piece.start - first, extent);
    total = total ? total + placed : placed;
  }
  return total;
}

// As soon as the last of the pieces is there, so that none of them waits in memory.
Piece join(Builder& b, llvm::ArrayRef<Piece> pieces, int64_t axis) {
  Operation* last = nullptr;
  int64_t end = 0;
  for (const Piece& piece : pieces) {
    Operation* op = piece.tensor.value().getDefiningOp();
    if (!last || last->isBeforeInBlock(op)) last = op;
    end = std::max(end, piece.end);
  }
  b.moveAfter(last);
  const int64_t start = pieces.front().start;
  return {sumOfPads(pieces, axis, start, end - start), start, end};
}

void nest(Builder& b, Operation* sum) {
  std::vector<Piece> pieces;
  llvm::SmallVector<Value> others;
  int64_t axis = 0;
  for (const Value term : termsOf(sum)) {
    const std::optional<Padded> padded = asPadded(b(term));
    const bool fixed = padded && padded->start.isConstant() &&
                       padded->piece.dim(padded->axis).isConstant() &&
                       (pieces.empty() || padded->axis == axis) &&
                       llvm::isa<mlir::OpResult>(padded->piece.value()) &&
                       padded->piece.value().getParentBlock() == sum->getBlock();
    if (!fixed) {
      others.push_back(term);
      continue;
    }
    axis = padded->axis;
    const int64_t start = padded->start.offset();
    pieces.push_back({padded->piece, start, start + padded->piece.dim(axis).offset()});
  }
  if (pieces.size() < kManyPieces) return;

  std::ranges::stable_sort(pieces, {}, &Piece::start);
  while (pieces.size() > kPiecesAJoin) {
    const size_t joins = llvm::divideCeil(pieces.size(), kPiecesAJoin);
    std::vector<Piece> joined;
    for (llvm::ArrayRef<Piece> left = pieces; !left.empty();) {
      const size_t count = llvm::divideCeil(left.size(), joins - joined.size());
      joined.push_back(join(b, left.take_front(count), axis));
      left = left.drop_front(count);
    }
    pieces = std::move(joined);
  }
  b.moveBefore(sum);
  Tensor total = sumOfPads(pieces, axis, 0, typeOf(sum->getResult(0)).dim(axis));
  for (const Value other : others) total = total + b(other);
  sum->getResult(0).replaceAllUsesWith(total.value());
}

}  // namespace

void AddOp::tune(Builder& b, const RewriteOptions&) {
  if (!isInnerSum(getResult())) nest(b, *this);
}

}  // namespace lockstep
