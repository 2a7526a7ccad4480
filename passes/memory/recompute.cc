// Lets the backward pass compute the activations of the recipe's modules and of the model's own
// checkpoints again, in place of keeping them. What such a region hands on, and its small
// reductions, are kept: so no statistic is taken twice and no collective is repeated. Updates
// belong to the forward pass, and random numbers depend only on their place, so neither needs care.
//
// A value is computed again just before the first backward op that needs it.

#include "llvm/ADT/StringSet.h"
#include "mlir/IR/IRMapping.h"
#include "ops/core/addressing.h"
#include "ops/core/location.h"
#include "ops/views.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// A reduction that shrinks its operand this much costs more to repeat than to keep.
constexpr int64_t kSmallReduction = 16;

bool isWorthKeeping(Operation* op) {
  if (llvm::isa<Reduces>(op)) {
    return typeOf(op->getResult(0)).elements().typical() <=
           typeOf(op->getOperand(0)).elements().typical() / kSmallReduction;
  }
  return op->getNumOperands() == 0 || !mlir::isMemoryEffectFree(op) ||
         op->hasTrait<ComputedOnce>() || op->hasTrait<MayFail>();
}

class Recomputer {
 public:
  explicit Recomputer(Pass& pass) : pass_(pass), b_(pass.b) {}

  void run() {
    const std::vector<Operation*> ops = pass_.ops();
    const size_t forward = llvm::find_if(ops, llvm::IsaPred<OutputOp>) - ops.begin();
    findRegions(llvm::ArrayRef(ops).take_front(forward));
    for (Operation* op : llvm::reverse(llvm::ArrayRef(ops).take_front(forward))) {
      if (!regions_.at(op).empty() && !isWorthKeeping(op) && !isHandedOn(op)) dropped_.insert(op);
    }
    for (Operation* op : llvm::ArrayRef(ops).drop_front(forward)) {
      if (llvm::isa<OutputOp, UpdateOp>(op)) continue;
      b_.moveBefore(op);
      for (mlir::OpOperand& operand : op->getOpOperands()) {
        if (dropped_.contains(operand.get().getDefiningOp()))
          operand.set(recomputed(operand.get()));
      }
    }
  }

 private:
  void findRegions(llvm::ArrayRef<Operation*> forward) {
    for (Operation* op : forward) {
      const SourceLine source = sourceOf(op->getLoc());
      std::string& region = regions_[op];
      for (const std::string& glob : pass_.recipe.recompute) {
        const std::optional<llvm::StringRef> match = matchPath(glob, source.module);
        if (match && (region.empty() || match->size() < region.size())) region = match->str();
      }
      if (region.empty() && source.checkpoint != 0)
        region = "checkpoint " + std::to_string(source.checkpoint);
    }
  }

  // Whether the forward pass uses the result outside its region, itself or through a view.
  bool isHandedOn(Operation* op) {
    return llvm::any_of(op->getUsers(), [&](Operation* user) {
      const auto region = regions_.find(user);
      if (region == regions_.end()) return false;
      return region->second != regions_.at(op) ||
             (llvm::isa<View>(user) && !dropped_.contains(user));
    });
  }

  Value recomputed(Value value) {
    if (const Value known = recomputed_.lookupOrNull(value)) return known;
    Operation* op = value.getDefiningOp();
    if (!dropped_.contains(op)) {
      const bool generated = llvm::isa<Elemental>(op) && op->getNumOperands() == 0;
      recomputed_.map(value, generated ? value : optimizationBarrier(b_(value)).value());
    } else {
      for (const Value operand : op->getOperands()) recomputed(operand);
      b_.clone(*op, recomputed_);
    }
    return recomputed_.lookup(value);
  }

  Pass& pass_;
  Builder& b_;
  llvm::DenseMap<Operation*, std::string> regions_;  // of forward ops; empty for none
  llvm::DenseSet<Operation*> dropped_;
  mlir::IRMapping recomputed_;
};

void expectMatches(Pass& pass) {
  std::set<std::string> paths;
  for (Operation& op : pass.body()) paths.insert(sourceOf(op.getLoc()).module);
  paths.erase("");
  for (const std::string& glob : pass.recipe.recompute) {
    if (llvm::any_of(paths,
                     [&](const std::string& path) { return matchPath(glob, path).has_value(); }))
      continue;
    const auto nearest = std::ranges::min_element(
        paths, {}, [&](llvm::StringRef path) { return path.edit_distance(glob); });
    pass.fail(pass.program,
              "recompute names '" + glob + "', which matches no module that computes anything",
              paths.empty() ? "the model has no submodules"
                            : "the nearest module path is '" + *nearest + "'");
  }
}

}  // namespace

void recompute(Pass& pass) {
  const bool checkpoints = llvm::any_of(
      pass.body(), [](Operation& op) { return sourceOf(op.getLoc()).checkpoint != 0; });
  if ((pass.recipe.recompute.empty() && !checkpoints) || !pass.recipe.trains()) return;
  pass.refuseLoops("recompute");
  expectMatches(pass);
  simplify(pass);
  Recomputer(pass).run();
}

}  // namespace lockstep
