// Cuts the forward pass into a pipeline's stages of about equal work, at places where little is
// live.
//
// The stage goes into each op's location, from where its gradient and its recomputation inherit it.
// A weight belongs to the first stage that uses it. Any assignment gives the right result, since
// cut-stages sends whatever crosses; this one only decides how fast that is.

#include <numeric>

#include "ops/core/location.h"
#include "passes/analysis/parameters.h"
#include "passes/analysis/work.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// Sending as much again as the least that could be sent nearby is as bad as this share of a stage's
// work.
constexpr double kTrafficWeight = 0.25;

bool isWeight(StateOp state) { return isParameter(state) || state.getKind() == "buffer"; }

// The ops that need both a weight and the batch. Every stage can compute the others for itself, or
// they go with their first user.
std::vector<Operation*> findActivations(Pass& pass) {
  Dependence weighted(isWeight);
  llvm::DenseSet<Operation*> ofBatch;
  std::vector<Operation*> ops;
  for (Operation& op : pass.body()) {
    const auto inputs = inputsOf(&op);
    const bool sized =
        llvm::any_of(op.getResults(), [](Value x) { return !typeOf(x).elements().isFixed(); });
    if (!llvm::isa<InputOp>(op) && !sized &&
        llvm::none_of(inputs, [&](Value x) { return ofBatch.contains(producerOf(x)); }))
      continue;
    ofBatch.insert(&op);
    if (op.getNumResults() > 0 && weighted(op.getResult(0))) ops.push_back(&op);
  }
  return ops;
}

// Only products count for much, so a model is cut in the same places with dropout and without.
double workOf(Operation* op) {
  double work = 0;
  for (Operation* each : withInnerOps(op)) {
    double own = libraryWork(each);
    for (Operation* loop = each; loop != op; loop = loop->getParentOp()) {
      if (const auto length = loop->getParentOp()->getAttrOfType<SizeAttr>("length"))
        own *= typicalValue(length.getValue());
    }
    work += own;
  }
  return work;
}

// Returns how many of the ops come before each stage but the first.
std::vector<size_t> chooseCuts(Pass& pass, llvm::ArrayRef<Operation*> ops) {
  // Both are for a cut before each op, and after the last.
  std::vector<double> done(ops.size() + 1), live(ops.size() + 2);
  llvm::DenseMap<Operation*, size_t> places;
  for (auto [place, op] : llvm::enumerate(ops)) places[op] = place;
  const bool hasProducts = llvm::any_of(ops, workOf);
  for (auto [place, op] : llvm::enumerate(ops)) {
    done[place + 1] = done[place] + (hasProducts ? workOf(op) : 1);
    for (const Value result : op->getResults()) {
      size_t last = place;
      for (Operation* user : result.getUsers())
        last = std::max(last, places.lookup(pass.body().findAncestorOpInBlock(*user)));
      live[place + 1] += typicalBytes(result);
      live[last + 1] -= typicalBytes(result);
    }
  }
  std::partial_sum(live.begin(), live.end(), live.begin());

  std::vector<size_t> cuts;
  size_t first = 0;
  for (int64_t left = pass.recipe.mesh.pipeline; left > 1; --left) {
    const double each = std::max(1.0, (done.back() - done[first]) / static_cast<double>(left));
    const auto miss = [&](size_t cut) { return std::abs(done[cut] - done[first] - each) / each; };
    // Every stage gets some of the work, while there is any.
    auto candidates = llvm::filter_to_vector(llvm::seq(first, ops.size()), [&](size_t cut) {
      return done[cut] > done[first] && done[cut] < done.back();
    });
    if (!candidates.empty()) {
      const double nearest = miss(*std::ranges::min_element(candidates, {}, miss));
      llvm::erase_if(candidates, [&](size_t cut) { return miss(cut) > nearest + 0.5; });
      const double least =
          1 +
          live[*std::ranges::min_element(candidates, {}, [&](size_t cut) { return live[cut]; })];
      first = *std::ranges::min_element(candidates, {}, [&](size_t cut) {
        return miss(cut) + kTrafficWeight * live[cut] / least;
      });
    }
    cuts.push_back(first);
  }
  return cuts;
}

void mark(Operation* op, int64_t stage) {
  for (Operation* each : withInnerOps(op)) {
    SourceLine source = sourceOf(each->getLoc());
    source.stage = stage;
    each->setLoc(makeLocation(op->getContext(), source));
  }
}

}  // namespace

void assignStages(Pass& pass) {
  const std::vector<Operation*> activations = findActivations(pass);
  const std::vector<size_t> cuts = chooseCuts(pass, activations);
  llvm::DenseMap<Operation*, int64_t> stages;
  for (auto [place, op] : llvm::enumerate(activations))
    stages[op] = llvm::upper_bound(cuts, place) - cuts.begin();

  const int64_t last = pass.recipe.mesh.pipeline - 1;
  for (Operation& op : llvm::reverse(pass.body())) {
    // Those go with what they take.
    if (op.getNumResults() == 0 && bodiesOf(&op).empty()) continue;
    auto state = llvm::dyn_cast<StateOp>(op);
    if (state && !isWeight(state)) continue;
    if (!stages.contains(&op)) {
      int64_t first = last;
      for (Operation* user : op.getUsers())
        first = std::min(first, stages.lookup_or(pass.body().findAncestorOpInBlock(*user), last));
      stages[&op] = first;
    }
    mark(&op, stages.at(&op));
    if (state) state.setStageAttr(pass.b.getI64IntegerAttr(stages.at(&op)));
  }
  if (pass.recipe.microBatch > 0) return;
  pass.b.setInsertionPointToStart(&pass.body());
  addNote(pass.b, "without --micro-batch, the stages take the whole batch one after another");
}

}  // namespace lockstep
