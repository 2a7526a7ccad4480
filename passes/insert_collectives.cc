// Turns each ls.reshard into the collective that makes that change of placement.
//
// Partial to replicated is an all-reduce: this one rule reduces gradients, makes means global and
// synchronises batch norm. All-reduces are put into buckets in program order, the same on every
// rank. A bucket closes when it is full or when one of its results is needed, so gradients are
// reduced while the backward pass is still running.

#include "llvm/ADT/SetVector.h"
#include "ops/collectives.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

constexpr int64_t kBucketBytes = int64_t{16} << 20;

class Bucket {
 public:
  explicit Bucket(Builder& b) : b_(b) {}

  bool holds(mlir::Value value) const { return members_.contains(value.getDefiningOp()); }

  void add(ReshardOp op) {
    members_.insert(op);
    bytes_ += op.getType().bytes().typical();
    if (bytes_ >= kBucketBytes) close();
  }

  void close() {
    if (members_.empty()) return;
    llvm::SmallVector<mlir::Value> parts;
    llvm::SmallVector<llvm::StringRef> kinds;
    for (mlir::Operation* member : members_) {
      parts.push_back(member->getOperand(0));
      kinds.push_back(nameOf(typeOf(parts.back()).getPlacement().reduction));
    }
    b_.moveAfter(members_.back());
    auto op = b_.make<AllReduceOp>(parts, {{"kinds", b_.getStrArrayAttr(kinds)}},
                                   mlir::ValueRange(parts).getTypes());
    for (auto [member, total] : llvm::zip(members_.takeVector(), op.getTotals())) {
      member->getResult(0).replaceAllUsesWith(total);
      member->erase();
    }
    bytes_ = 0;
  }

 private:
  Builder& b_;
  llvm::SetVector<mlir::Operation*> members_;
  int64_t bytes_ = 0;
};

// Small work that only leads to an update or an output, such as a running average, would close a
// bucket early. It can wait until the end.
void postponeBookkeeping(Pass& pass) {
  auto isSmall = [](mlir::Value x) {
    return typeOf(x).getPlacement().isReplicated() && typeOf(x).elements().isConstant();
  };
  llvm::SetVector<mlir::Operation*> late;
  for (mlir::Operation& op : llvm::reverse(pass.body())) {
    const bool light =
        (op.hasTrait<Pointwise>() && !op.hasTrait<ComputedOnce>()) || llvm::isa<View>(op);
    const bool waits =
        light && isSmall(op.getResult(0)) &&
        llvm::all_of(op.getUsers(), [&](mlir::Operation* user) { return late.contains(user); });
    if (waits || llvm::isa<UpdateOp, OutputOp>(op)) late.insert(&op);
  }
  for (mlir::Operation* op : llvm::reverse(late)) op->moveBefore(&pass.body(), pass.body().end());
}

// Where only each rank's own rows of a total are needed, as for the gradient of what was gathered.
bool tryReduceScatter(Builder& b, ReshardOp reduction) {
  auto shard =
      reduction->hasOneUse() ? llvm::dyn_cast<ReshardOp>(*reduction->user_begin()) : nullptr;
  if (!shard || !shard.getType().getPlacement().isSplit()) return false;
  const Tensor x = b(reduction.getOperand());
  const llvm::StringRef kind = nameOf(x.type().getPlacement().reduction);
  shard.replaceAllUsesWith(
      b.apply<ReduceScatterOp>({x}, {{"kind", kind}}, shard.getType()).value());
  return true;
}

}  // namespace

void insertCollectives(Pass& pass) {
  postponeBookkeeping(pass);
  Builder& b = pass.b;
  Bucket bucket(b);
  for (mlir::Operation* op : pass.ops()) {
    if (llvm::any_of(op->getOperands(), [&](mlir::Value x) { return bucket.holds(x); })) {
      bucket.close();
    }
    auto reshard = llvm::dyn_cast<ReshardOp>(op);
    if (!reshard || reshard->use_empty()) continue;
    const Tensor x = b(reshard.getOperand());
    const Placement from = x.type().getPlacement();
    const Placement to = reshard.getType().getPlacement();
    if (from.isReplicated() == to.isReplicated() || to.isPartial()) {
      pass.fail(op, "a reshard must lead to a replicated tensor, or from one to a split one");
    }
    b.moveBefore(op);
    if (from.isPartial()) {
      if (!tryReduceScatter(b, reshard)) bucket.add(reshard);
      continue;
    }
    const Tensor moved = from.isSplit() ? b.apply<AllGatherOp>({x}, {}, reshard.getType())
                                        : b.apply<ShardOp>({x}, {}, reshard.getType());
    reshard.replaceAllUsesWith(moved.value());
  }
  bucket.close();
  removeDeadOps(pass.body());
}

}  // namespace lockstep
