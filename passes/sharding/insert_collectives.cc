// Turns each ls.reshard into the collective that makes that change of placement.
//
// Partial to replicated is an all-reduce: this one rule reduces gradients, makes means global and
// synchronises batch norm. All-reduces are put into buckets in program order, the same on every
// rank. A bucket closes when it is full or when one of its results is needed, so gradients are
// reduced while the backward pass is still running. Before it closes early, small reductions that
// follow shortly and do not depend on it are brought forward to share it. The all-reduces of the
// other axes of the mesh have buckets of their own.

#include "llvm/ADT/SetVector.h"
#include "ops/collectives.h"
#include "ops/mesh.h"
#include "passes/passes.h"
#include "passes/sharding/sharding_choices.h"

namespace lockstep {
namespace {

constexpr int64_t kBucketBytes = int64_t{16} << 20;
// A reduction this small costs little but its latency, and is looked for this many ops ahead.
constexpr int64_t kSmallBytes = int64_t{64} << 10;
constexpr int kLookAhead = 48;

class Bucket {
 public:
  Bucket(Builder& b, MeshAxis over) : b_(b), over_(over) {}

  bool isNeededBy(mlir::Operation* op) const {
    return llvm::any_of(inputsOf(op),
                        [&](mlir::Value x) { return members_.contains(x.getDefiningOp()); });
  }

  // An ls.reshard along the data axis, and otherwise an ls.mesh_all_reduce.
  void add(mlir::Operation* op) {
    members_.insert(op);
    bytes_ += typeOf(op->getResult(0)).bytes().typical();
    if (bytes_ >= kBucketBytes) close();
  }

  void close() {
    if (members_.empty()) return;
    llvm::SmallVector<mlir::Value> parts;
    llvm::SmallVector<mlir::Type> types;
    llvm::SmallVector<llvm::StringRef> kinds;
    for (mlir::Operation* member : members_) {
      parts.push_back(member->getOperand(0));
      types.push_back(member->getResult(0).getType());
      auto own = llvm::dyn_cast<MeshAllReduceOp>(member);
      kinds.push_back(own ? own.getKind() : nameOf(placementOf(parts.back()).reduction));
    }
    b_.moveAfter(members_.back());
    const mlir::Attribute over =
        over_ == MeshAxis::Data ? nullptr : b_.getStringAttr(nameOf(over_));
    auto op =
        b_.make<AllReduceOp>(parts, {{"kinds", b_.getStrArrayAttr(kinds)}, {"over", over}}, types);
    for (auto [member, total] : llvm::zip(members_.takeVector(), op.getTotals())) {
      member->getResult(0).replaceAllUsesWith(total);
      member->erase();
    }
    bytes_ = 0;
  }

 private:
  Builder& b_;
  const MeshAxis over_;
  llvm::SetVector<mlir::Operation*> members_;
  int64_t bytes_ = 0;
};

// The last op that works on the batch's rows or on their partial sums, or null. After it comes the
// optimiser, which sees only whole tensors and their even shards.
mlir::Operation* lastOnRows(mlir::Block& body) {
  mlir::Operation* last = nullptr;
  llvm::DenseSet<mlir::Value> ofShards;
  auto isShard = [&](mlir::Value x) { return placementOf(x).even || ofShards.contains(x); };
  for (mlir::Operation& op : body) {
    if (llvm::isa<OutputOp>(op)) continue;
    for (const mlir::Value operand : inputsOf(&op)) {
      if (placementOf(operand).isReplicated()) continue;
      isShard(operand) ? ofShards.insert_range(op.getResults()) : void(last = &op);
    }
  }
  return last;
}

// The gradient of a small weight may be partial along another axis too. Reduced at once, it would
// close the data axis's bucket and have one to itself. So it waits until the rows are done with, as
// does what follows from it.
void postponeSmallReductions(mlir::Block& body) {
  constexpr int64_t kMostBytes = int64_t{1} << 20;
  mlir::Operation* const boundary = lastOnRows(body);
  if (!boundary) return;
  std::vector<mlir::Operation*> ops = ownOps(body);
  ops.erase(std::next(llvm::find(ops, boundary)), ops.end());
  const auto isOfWeights = [](mlir::Value x) {
    return typeOf(x).elements().isFixed() && (placementOf(x).isReplicated() || placementOf(x).even);
  };
  llvm::DenseSet<mlir::Operation*> needed;
  for (mlir::Operation* op : llvm::reverse(ops)) {
    const bool waits =
        llvm::isa<UpdateOp>(op) || (mlir::isMemoryEffectFree(op) && bodiesOf(op).empty() &&
                                    llvm::all_of(op->getResults(), isOfWeights));
    if (waits && !needed.contains(op)) continue;
    needed.insert(op);
    for (const mlir::Value input : inputsOf(op)) needed.insert(input.getDefiningOp());
  }
  // Each round of reductions comes before what reads any of them.
  llvm::MapVector<mlir::Operation*, int> rounds;
  for (mlir::Operation* op : ops) {
    if (needed.contains(op)) continue;
    int round = 0;
    for (const mlir::Value operand : op->getOperands()) {
      mlir::Operation* source = operand.getDefiningOp();
      if (rounds.contains(source)) round = std::max(round, (rounds.lookup(source) + 1) / 2 * 2);
    }
    const bool reduces =
        llvm::isa<MeshAllReduceOp>(op) && typeOf(op->getResult(0)).bytes().typical() <= kMostBytes;
    if (reduces || round > 0) rounds[op] = round + (reduces ? 1 : 0);
  }
  auto moved = rounds.takeVector();
  llvm::stable_sort(moved, llvm::less_second());
  for (mlir::Operation* op : llvm::make_first_range(llvm::reverse(moved))) op->moveAfter(boundary);
}

// Small work that only leads to an update or an output, such as a running average, would close a
// bucket early. It can wait until the end, or until the optimiser checks it.
void postponeBookkeeping(Pass& pass) {
  auto isSmall = [](mlir::Value x) {
    return typeOf(x).getPlacement().isReplicated() && typeOf(x).elements().isFixed();
  };
  llvm::SetVector<mlir::Operation*> late;
  llvm::DenseSet<mlir::Operation*> closing;  // the optimiser's other ops, and what waits for them
  mlir::Operation* const boundary = lastOnRows(pass.body());
  bool inOptimizer = true;
  for (const auto ops = llvm::to_vector(llvm::make_pointer_range(pass.body()));
       mlir::Operation* op : llvm::reverse(ops)) {
    inOptimizer &= op != boundary;
    const bool light =
        (op->hasTrait<Pointwise>() && !op->hasTrait<ComputedOnce>()) || llvm::isa<View>(op);
    const bool movable = light && isSmall(op->getResult(0));
    const auto sooner = llvm::filter_to_vector(
        op->getUsers(), [&](mlir::Operation* user) { return !late.contains(user); });
    if ((movable && sooner.empty()) || llvm::isa<UpdateOp, OutputOp>(op)) {
      late.insert(op);
    } else if (inOptimizer) {
      closing.insert(op);
    } else if (movable && llvm::all_of(sooner, [&](mlir::Operation* user) {
                 return closing.contains(user);
               })) {
      op->moveBefore(*llvm::min_element(sooner, std::mem_fn(&mlir::Operation::isBeforeInBlock)));
      closing.insert(op);
    }
  }
  for (mlir::Operation* op : llvm::reverse(late)) op->moveBefore(&pass.body(), pass.body().end());
}

// Moves the small reductions shortly after `waiting` that do not need the bucket, and the ops that
// lead to them, to just before it.
llvm::SmallVector<ReshardOp> bringForward(mlir::Operation* waiting, const Bucket& bucket) {
  llvm::SmallVector<mlir::Operation*> movable;
  llvm::DenseSet<mlir::Operation*> stuck;
  llvm::SmallVector<ReshardOp> reductions;
  mlir::Operation* op = waiting;
  // Nothing passes an op with an effect, such as the definition of a size.
  for (int ahead = 0; op && ahead < kLookAhead && mlir::isMemoryEffectFree(op);
       ++ahead, op = op->getNextNode()) {
    const bool free = !bucket.isNeededBy(op) && bodiesOf(op).empty() &&
                      llvm::none_of(op->getOperands(), [&](mlir::Value x) {
                        return stuck.contains(x.getDefiningOp());
                      });
    auto reshard = llvm::dyn_cast<ReshardOp>(op);
    const bool small = reshard && reshard.getOperand().getType().getPlacement().isPartial() &&
                       reshard.getType().getPlacement().isReplicated() &&
                       reshard.getType().bytes().isFixed() &&
                       reshard.getType().bytes().typical() <= kSmallBytes;
    if (!free || reshard) stuck.insert(op);
    if (free && (small || !reshard)) movable.push_back(op);
    if (free && small) reductions.push_back(reshard);
  }
  llvm::DenseSet<mlir::Operation*> needed(reductions.begin(), reductions.end());
  for (mlir::Operation* candidate : llvm::reverse(movable)) {
    if (!needed.contains(candidate)) continue;
    for (mlir::Value x : candidate->getOperands()) needed.insert(x.getDefiningOp());
  }
  for (mlir::Operation* candidate : movable) {
    if (needed.contains(candidate)) candidate->moveBefore(waiting);
  }
  return reductions;
}

// Where only each rank's own rows of a total are needed, as for the gradient of what was gathered.
bool tryReduceScatter(Pass& pass, ReshardOp reduction) {
  Builder& b = pass.b;
  auto shard =
      reduction->hasOneUse() ? llvm::dyn_cast<ReshardOp>(*reduction->user_begin()) : nullptr;
  if (!shard || shard->getBlock() != reduction->getBlock() ||
      !shard.getType().getPlacement().isSplit())
    return false;
  // ZeRO stage 1 leaves gradients whole, so that they share buckets.
  if (shard.getType().getPlacement().even && pass.recipe.zero < 2) return false;
  const Tensor x = b(reduction.getOperand());
  const llvm::StringRef kind = nameOf(x.type().getPlacement().reduction);
  shard.replaceAllUsesWith(
      b.apply<ReduceScatterOp>({x}, {{"kind", kind}}, shard.getType()).value());
  return true;
}

void insertInto(Pass& pass, mlir::Block& block) {
  Builder& b = pass.b;
  Bucket bucket(b, MeshAxis::Data);
  // Ops are made and moved only behind this point.
  for (auto next = block.begin(); next != block.end();) {
    mlir::Operation* op = &*next;
    if (bucket.isNeededBy(op)) {
      for (ReshardOp reduction : bringForward(op, bucket)) bucket.add(reduction);
      bucket.close();
    }
    ++next;
    for (mlir::Block* body : bodiesOf(op)) insertInto(pass, *body);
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
      if (!tryReduceScatter(pass, reshard)) bucket.add(reshard);
      continue;
    }
    const Tensor moved = from.isSplit() ? b.apply<AllGatherOp>({x}, {}, reshard.getType())
                                        : b.apply<ShardOp>({x}, {}, reshard.getType());
    reshard.replaceAllUsesWith(moved.value());
  }
  bucket.close();
}

void fillBuckets(Builder& b, mlir::Block& block, MeshAxis over) {
  Bucket bucket(b, over);
  for (mlir::Operation* op : ownOps(block)) {
    if (bucket.isNeededBy(op) || llvm::isa<TurnOp>(op)) bucket.close();
    for (mlir::Block* body : bodiesOf(op)) fillBuckets(b, *body, over);
    if (llvm::isa<MeshAllReduceOp>(op) && meshAxisOf(op) == over) bucket.add(op);
  }
  bucket.close();
}

}  // namespace

void insertCollectives(Pass& pass) {
  postponeSmallReductions(pass.body());
  postponeBookkeeping(pass);
  insertInto(pass, pass.body());
  for (const MeshAxis over : {MeshAxis::Tensor, MeshAxis::Context})
    fillBuckets(pass.b, pass.body(), over);
  removeDeadOps(pass.body());
}

}  // namespace lockstep
