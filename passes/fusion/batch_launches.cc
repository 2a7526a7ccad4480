// On a GPU, a launch costs more than a small parameter's update or its gradient's norm. So after
// the last library call, independent launches of one elementwise or reducing kernel become one
// launch of a kernel with a `batch`, unless something that may fail lies between them. Its operands
// are each member's in turn, and so are its results and its sizes.

#include "ops/collectives.h"
#include "ops/core/addressing.h"
#include "ops/fusion.h"
#include "ops/kernel/kernel.h"
#include "passes/analysis/failure.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// How many members fit in a kernel's parameter, beside the faults' address and their count. 0 if
// the kernel does not lend itself.
int64_t capacityOf(kernel::FuncOp kernel) {
  bool reduces = false;
  bool plain = true;
  kernel.getBody()->walk([&](Operation* op) {
    reduces |= llvm::isa<kernel::ReduceOp>(op);
    plain &= llvm::isa<kernel::ReduceOp>(op) ||
             (op->getNumRegions() == 0 && !llvm::isa<kernel::CheckOp>(op));
  });
  plain &= reduces || kernel.getIndices().size() == 1;
  return plain ? (kernel::kMostWords - 2) /
                     (1 + kernel.getParameters().size() + kernel.getBuffers().size())
               : 0;
}

// The runtime takes a constant that a launch names twice for one that it writes.
bool readsConstant(LaunchOp launch) {
  return llvm::any_of(launch.getInputs(), [](Value x) {
    auto state = baseOf(x).getDefiningOp<StateOp>();
    return state && state.getKind() == "constant";
  });
}

void merge(Builder& b, llvm::ArrayRef<LaunchOp> members, kernel::FuncOp batched) {
  b.moveBefore(members.front());
  llvm::SmallVector<Value> inputs;
  llvm::SmallVector<mlir::Type> results;
  Shape sizes;
  Size cost;
  Axes overwrites;
  for (LaunchOp member : members) {
    for (auto [place, index] : llvm::enumerate(member.getOverwrites())) {
      overwrites.push_back(index + (place % 2 == 0 ? results.size() : inputs.size()));
    }
    for (const Value input : member.getInputs())
      inputs.push_back(viewedLike(b, input, baseOf(input)));
    llvm::append_range(results, member.getResultTypes());
    sizes.append(member.getSizes());
    cost += member.getCost();
  }
  auto all = b.make<LaunchOp>(inputs,
                              {{"kernel", mlir::FlatSymbolRefAttr::get(batched.getSymNameAttr())},
                               {"sizes", sizes},
                               {"cost", cost},
                               {"overwrites", overwrites},
                               {"summary", LaunchOp(members.front()).getSummaryAttr()}},
                              results);
  mlir::ValueRange left = all.getResults();
  for (LaunchOp member : members) {
    member->replaceAllUsesWith(left.take_front(member.getNumResults()));
    left = left.drop_front(member.getNumResults());
    member.erase();
  }
}

}  // namespace

void batchLaunches(Pass& pass) {
  if (!pass.recipe.describeTarget().batchesLaunches) return;
  llvm::StringMap<kernel::FuncOp> kernels;
  for (auto kernel : pass.program->getBlock()->getOps<kernel::FuncOp>())
    kernels[kernel.getSymName()] = kernel;

  std::vector<llvm::SmallVector<LaunchOp>> batches;
  llvm::StringMap<size_t> open;
  for (Operation& op : pass.body()) {
    auto launch = llvm::dyn_cast<LaunchOp>(op);
    if (llvm::isa<LibraryCall>(op)) batches.clear();
    // Updated shards are gathered between the updates, which that must not keep apart.
    if (llvm::isa<LibraryCall, RequireOp>(op) || (mayFail(&op) && !llvm::isa<AllGatherOp>(op)))
      open.clear();
    if (!launch || !kernels.contains(launch.getKernel()) || launch.getChecks() ||
        readsConstant(launch))
      continue;
    auto fits = [&](llvm::ArrayRef<LaunchOp> batch) {
      return std::ssize(batch) < capacityOf(kernels.at(launch.getKernel())) &&
             llvm::all_of(
                 launch.getInputs(),
                 [&](Value x) {
                   return baseOf(x).getDefiningOp()->isBeforeInBlock(batch.front());
                 });
    };
    auto [entry, fresh] = open.try_emplace(launch.getKernel());
    if (fresh || !fits(batches[entry->second])) {
      entry->second = batches.size();
      batches.emplace_back();
    }
    batches[entry->second].push_back(launch);
  }

  for (llvm::SmallVector<LaunchOp>& members : batches) {
    if (members.size() < 2) continue;
    kernel::FuncOp single = kernels.at(members.front().getKernel());
    const std::string name = single.getSymName().str() + "_batch";
    kernel::FuncOp& batched = kernels[name];
    if (!batched) {
      pass.b.moveAfter(single);
      batched = llvm::cast<kernel::FuncOp>(pass.b.clone(*single));
      batched.setSymName(name);
      batched.setBatchAttr(pass.b.getI64IntegerAttr(capacityOf(single)));
    }
    merge(pass.b, members, batched);
  }
  removeDeadOps(pass.body());
  for (LaunchOp launch : opsIn<LaunchOp>(pass.body())) kernels.erase(launch.getKernel());
  for (auto& unused : kernels) unused.second.erase();
}

}  // namespace lockstep
