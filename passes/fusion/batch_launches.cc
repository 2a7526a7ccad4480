// On a GPU, a launch costs more than a small parameter's update or its gradient's norm. So after
// the last library call, independent launches of one elementwise or reducing kernel become one
// launch of a kernel with a `batch`, unless something that may fail lies between them. Its operands
// are each member's in turn, and so are its results and its sizes.
//
// The parameters' casts to half precision are batched too, at the first of them. The backward pass
// needs them anyway, so that takes no more memory.

#include "ops/collectives.h"
#include "ops/core/addressing.h"
#include "ops/fusion.h"
#include "ops/kernel/kernel.h"
#include "passes/analysis/failure.h"
#include "passes/analysis/parameters.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// How many members fit in a kernel's parameter, beside the faults' address and their count.
int64_t capacityOf(kernel::FuncOp kernel) {
  return (kernel::kMostWords - 2) /
         (1 + kernel.getParameters().size() + kernel.getBuffers().size());
}

// A kernel that goes in order or has checks cannot be batched, and one with several axes had better
// stay free to take them in squares.
bool lendsItself(kernel::FuncOp kernel) {
  bool reduces = false;
  bool plain = true;
  kernel.getBody()->walk([&](Operation* op) {
    reduces |= llvm::isa<kernel::ReduceOp>(op);
    plain &= llvm::isa<kernel::ReduceOp>(op) ||
             (op->getNumRegions() == 0 && !llvm::isa<kernel::CheckOp>(op));
  });
  return plain && (reduces || kernel.getIndices().size() == 1);
}

// The launches that only make the one half-precision copy of a parameter. One that has a second is
// being recomputed, to save just that memory.
llvm::DenseSet<Operation*> findCasts(Pass& pass) {
  llvm::DenseSet<Operation*> casts;
  for (StateOp state : pass.body().getOps<StateOp>()) {
    if (!isParameter(state) || !state.getType().getElement().isF32() || !pass.recipe.trains())
      continue;
    const auto own = llvm::filter_to_vector(state->getUsers(), [](Operation* user) {
      auto launch = llvm::dyn_cast<LaunchOp>(user);
      return launch && launch.getNumOperands() == 1 && launch.getNumResults() == 1 &&
             !launch.getChecks() && isHalf(typeOf(launch.getResult(0)).getElement()) &&
             product(launch.getSizes()).isFixed();
    });
    if (own.size() == 1) casts.insert(own[0]);
  }
  return casts;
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
  Size bytes;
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
    bytes += member.getBytes().value_or(0);
  }
  auto all = b.make<LaunchOp>(inputs,
                              {{"kernel", mlir::FlatSymbolRefAttr::get(batched.getSymNameAttr())},
                               {"sizes", sizes},
                               {"cost", cost},
                               {"bytes", bytes},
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

void batchProgram(Pass& pass, llvm::StringMap<kernel::FuncOp>& kernels) {
  // Each kernel's latest batch is open to further members.
  struct Batches {
    void add(LaunchOp launch, int64_t capacity) {
      auto isReady = [&](Value x) {
        return baseOf(x).getDefiningOp()->isBeforeInBlock(all[open.at(launch.getKernel())].front());
      };
      auto [entry, fresh] = open.try_emplace(launch.getKernel());
      if (fresh || std::ssize(all[entry->second]) >= capacity ||
          !llvm::all_of(launch.getInputs(), isReady)) {
        entry->second = all.size();
        all.emplace_back();
      }
      all[entry->second].push_back(launch);
    }

    std::vector<llvm::SmallVector<LaunchOp>> all;
    llvm::StringMap<size_t> open;
  };
  Batches early, late;
  const llvm::DenseSet<Operation*> casts = findCasts(pass);
  for (Operation& op : pass.body()) {
    auto launch = llvm::dyn_cast<LaunchOp>(op);
    if (llvm::isa<LibraryCall>(op)) late.all.clear();
    // Updated shards are gathered between the updates, which that must not keep apart.
    if (llvm::isa<LibraryCall, RequireOp>(op) || (mayFail(&op) && !llvm::isa<AllGatherOp>(op)))
      late.open.clear();
    if (!launch || !kernels.contains(launch.getKernel())) continue;
    const kernel::FuncOp kernel = kernels.at(launch.getKernel());
    if (casts.contains(&op)) {
      early.add(launch, capacityOf(kernel));
    } else if (lendsItself(kernel) && !launch.getChecks() && !readsConstant(launch)) {
      late.add(launch, capacityOf(kernel));
    }
  }

  for (llvm::SmallVector<LaunchOp>& members :
       llvm::concat<llvm::SmallVector<LaunchOp>>(early.all, late.all)) {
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
}

}  // namespace

void batchLaunches(Pass& pass) {
  if (!pass.recipe.describeTarget().batchesLaunches) return;
  llvm::StringMap<kernel::FuncOp> kernels;
  for (auto kernel : pass.program->getBlock()->getOps<kernel::FuncOp>())
    kernels[kernel.getSymName()] = kernel;
  for (ProgramOp program : pass.programs()) {
    pass.program = program;
    batchProgram(pass, kernels);
  }
  for (LaunchOp launch : pass.opsOfAllStages<LaunchOp>()) kernels.erase(launch.getKernel());
  for (auto& unused : kernels) unused.second.erase();
}

}  // namespace lockstep
