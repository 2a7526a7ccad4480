// Turns each kernel.func into a function of the plan's calling convention: a loop over a range of
// work items, which the runtime divides among threads, with vector loops inside.
//
// The lanes run along whichever index most accesses are consecutive in. If that is a reduction's, a
// work item is one row, and the lanes are combined when it ends. If it is the grid's last, a work
// item is a stretch of that axis and each lane reduces its own column. No item depends on another,
// so results are the same on any number of threads.

#include "compiler/codegen/common/loop_nest.h"
#include "compiler/codegen/cpu/memory_access.h"
#include "compiler/codegen/cpu/stages.h"
#include "compiler/codegen/cpu/target.h"

#include "compiler/codegen/common/body_emitter.h"
#include "compiler/codegen/cpu/comparisons.h"
#include "compiler/codegen/cpu/half_floats.h"
#include "llvm/Support/SaveAndRestore.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "ops/core/scalars.h"
#include "ops/fusion.h"
#include "ops/kernel/kernel.h"

namespace lockstep::cpu {
namespace {

namespace arith = mlir::arith;
namespace LLVM = mlir::LLVM;
namespace math = mlir::math;

using mlir::Value;

// Elements in a work item of a kernel without loops.
constexpr int64_t kStretch = 2048;

// Reductions take several registers at a time where their extent allows. A column then uses whole
// cache lines, and a row's running totals do not wait for each other.
constexpr int64_t kWidest = 32;
// A column's rows are too many streams for the processor to foresee, so it asks this far ahead.
constexpr int64_t kItemsAhead = 2;
constexpr int64_t kShortBlock = 16 * 1024;  // elements
constexpr int64_t kLongRow = 512;
constexpr int64_t kFewColumns = 4;
constexpr int64_t kLineBytes = 64;

enum class Lanes : uint8_t { None, Grid, Reduction };

struct Schedule {
  Lanes lanes = Lanes::None;
  int64_t width = 1;  // how many lanes
  bool columns = false;
  int64_t stretch = 1;  // how much of the grid's last axis one work item takes
  Shape items;          // the grid, in work items
};

// A last axis as short as an image's colours would leave most lanes idle.
void putLongAxisLast(kernel::FuncOp kernel, const Target& target) {
  Shape indices = kernel.getIndices();
  Shape extents = kernel.getExtents();
  const size_t rank = extents.size();
  if (rank < 2 || AccessSurvey(kernel).hasLoops ||
      extents.back().constant().value_or(INT64_MAX) > kFewColumns ||
      extents[rank - 2].typical() < 2 * target.lanes)
    return;
  std::swap(indices[rank - 2], indices.back());
  std::swap(extents[rank - 2], extents.back());
  kernel.setIndicesAttr(ShapeAttr::get(kernel.getContext(), indices));
  kernel.setExtentsAttr(ShapeAttr::get(kernel.getContext(), extents));
}

// Each step of a polynomial waits for the one before, unless several vectors go through it at once.
bool hasLongChains(kernel::FuncOp kernel) {
  return kernel
      .walk([](mlir::Operation* op) {
        return llvm::isa<math::ExpOp, math::TanhOp, math::ErfOp, math::LogOp>(op)
                   ? mlir::WalkResult::interrupt()
                   : mlir::WalkResult::advance();
      })
      .wasInterrupted();
}

// As in a sum over a token's two experts.
bool hasOnlyShortRows(kernel::FuncOp kernel) {
  return llvm::all_of(kernel.getBody()->getOps<kernel::ReduceOp>(), [](kernel::ReduceOp op) {
    const Shape extents = op.getExtents();
    return extents.empty() || extents.back().constant().value_or(INT64_MAX) <= kFewColumns;
  });
}

Schedule chooseSchedule(kernel::FuncOp kernel, const Target& target) {
  Schedule schedule{.width = target.lanes, .items = kernel.getExtents()};
  const AccessSurvey survey(kernel);
  const int64_t widest = std::min(kWidest, 4 * target.lanes);
  const bool prefersRows = survey.alongRow > survey.alongGrid ||
                           (survey.alongRow == survey.alongGrid && !hasOnlyShortRows(kernel));
  if (survey.hasRows && (prefersRows || !survey.gridFits)) {
    schedule.lanes = Lanes::Reduction;
    const auto fitsTwice = [&](kernel::ReduceOp op) {
      const Shape extents = op.getExtents();
      if (extents.empty()) return true;
      // In a row as long as a vocabulary, the masked end does not count.
      return extents.back().constant().value_or(0) >= 4 * kLongRow ||
             (exactDiv(extents.back(), 2 * schedule.width) &&
              extents.back().typical() >= 8 * schedule.width);
    };
    while (schedule.width < (hasLongChains(kernel) ? widest : 2 * target.lanes) &&
           llvm::all_of(kernel.getBody()->getOps<kernel::ReduceOp>(), fitsTwice))
      schedule.width *= 2;
  } else if (survey.gridFits && (!survey.ordered || survey.alongGrid > 0)) {
    schedule.lanes = Lanes::Grid;
    schedule.columns = survey.hasRows && !survey.ordered;
    while (schedule.columns && schedule.width < widest &&
           exactDiv(schedule.items.back(), 2 * schedule.width))
      schedule.width *= 2;
    while (!survey.hasLoops && schedule.width < widest && hasLongChains(kernel) &&
           schedule.items.back().typical() >= 8 * schedule.width)
      schedule.width *= 2;

    schedule.stretch = survey.hasLoops ? schedule.width : kStretch;
    schedule.items.back() = ceilDiv(schedule.items.back(), schedule.stretch);
  }
  return schedule;
}

class Vectorizer final : BodyEmitter {
 public:
  Vectorizer(kernel::FuncOp kernel, const Target& target, const Schedule& schedule,
             mlir::Block* entry)
      : BodyEmitter(kernel, entry, schedule.width, schedule.lanes != Lanes::None),
        target_(target),
        schedule_(schedule),
        entry_(entry) {
    const auto sweeps = llvm::to_vector(kernel.getBody()->getOps<kernel::ReduceOp>());
    if (schedule.lanes == Lanes::Reduction && sweeps.size() > 1 && !kernel.getIndices().empty() &&
        product(kernel::extentsOf(sweeps[1])).typical() >= kLongRow)
      secondSweep_ = sweeps[1];
  }

  void run() {
    mlir::OpBuilder b = nest_.here();
    auto argument = [&](unsigned list, size_t index, mlir::Type type) {
      const Placed place = nest_.integer(static_cast<int64_t>(index));
      return cpu::emitLoad(nest_, {{entry_->getArgument(list)}, type, place}, 0);
    };
    for (size_t i = 0; i < kernel_.getBuffers().size(); ++i) {
      const Value address = argument(0, i, b.getI64Type()).value;
      buffers_.push_back({nest_.here().create<LLVM::IntToPtrOp>(
          location_, entry_->getArgument(0).getType(), address)});
    }
    const Shape parameters = kernel_.getParameters();
    for (auto [i, name] : llvm::enumerate(parameters))
      nest_.define(name, argument(1, i, b.getI64Type()));
    nest_.loop({entry_->getArgument(3)}, {entry_->getArgument(4)}, 1, {},
               [&](const Placed& item, mlir::ValueRange) {
                 emitWorkItem(item);
                 return Values();
               });
    nest_.here().create<LLVM::ReturnOp>(location_, mlir::ValueRange());
  }

 private:
  void emitWorkItem(const Placed& item) {
    const Shape indices = kernel_.getIndices();
    Placed last;
    defineIndices(indices, schedule_.items, item, [&](const Placed& index) { last = index; });
    auto body = [&](mlir::ValueRange) {
      emitBody(kernel_);
      return Values();
    };
    if (schedule_.lanes != Lanes::Grid) {
      body({});
      return;
    }
    const Size extent = kernel_.getExtents().back();
    const Placed stretch = nest_.integer(schedule_.stretch);
    const Placed begin = nest_.make<arith::MulIOp>({last, stretch});
    const Placed end =
        nest_.make<arith::MinSIOp>({nest_.make<arith::AddIOp>({begin, stretch}), evaluate(extent)});
    vectorLoop(indices.back(), extent, begin, end, {}, body);
  }

  // `begin` is a multiple of the lanes, and `end` is one too or else is `extent`.
  Values vectorLoop(const Size& index, const Size& extent, const Placed& begin, const Placed& end,
                    mlir::ValueRange initial, llvm::function_ref<Values(mlir::ValueRange)> body) {
    auto emit = [&](const Placed& from, const Placed& to, bool masked, mlir::ValueRange start) {
      return nest_.loop(
          from, to, schedule_.width, start, [&](const Placed& first, mlir::ValueRange carried) {
            nest_.defineLanes(index, first);
            const llvm::SaveAndRestore outer(active_, masked ? lanesBefore(end, first) : Placed());
            return body(carried);
          });
    };
    if (exactDiv(extent, schedule_.width)) return emit(begin, end, false, initial);
    if (target_.cheapMasks) return emit(begin, end, true, initial);
    const Placed whole = nest_.make<arith::AndIOp>({end, nest_.integer(-schedule_.width)});
    return emit(whole, end, true, emit(begin, whole, false, initial));
  }

  Placed lanesBefore(const Placed& end, const Placed& first) {
    Placed left = nest_.make<arith::MinSIOp>(
        {nest_.make<arith::SubIOp>({end, first}), nest_.integer(schedule_.width)});
    const mlir::Type narrow = nest_.here().getI32Type();
    left.value = nest_.at(left.depth).create<arith::TruncIOp>(location_, narrow, left.value);
    return nest_.make<arith::CmpIOp>({nest_.laneNumbers(narrow), left}, arith::CmpIPredicate::slt);
  }

  void emitReduce(kernel::ReduceOp op) override {
    const bool row = schedule_.lanes == Lanes::Reduction;
    auto body = [&](mlir::ValueRange before) {
      const llvm::SaveAndRestore outer(facts_, kernel::factsIn(op, facts_));
      Values after;
      for (auto [i, term] : llvm::enumerate(emitBody(op))) {
        Value total = combine(op, i, before[i], carry(term));
        if (row && active_)
          total = nest_.here().create<arith::SelectOp>(location_, active_.value, total, before[i]);
        after.push_back(total);
      }
      return after;
    };
    const Shape indices = op.getIndices();
    const bool lanes = row && !indices.empty();
    auto alongRow = [&](mlir::ValueRange carried) {
      if (!lanes) return body(carried);
      const Size extent = op.getExtents().back();
      return inRuns(op, {nest_.integer(0), evaluate(extent), extent, schedule_.width}, carried,
                    [&](const Placed& from, const Placed& to, mlir::ValueRange start) {
                      return vectorLoop(indices.back(), extent, from, to, start, body);
                    });
    };
    const Values totals =
        emitLoops(op, 0, indices.size() - (lanes ? 1 : 0), identities(op), alongRow);
    for (auto [i, total] : llvm::enumerate(totals)) {
      values_[op.getResult(i)] = {row ? combineLanes(op, i, total) : total, nest_.depth()};
    }
  }

  template <typename Op>
  Access accessFor(Op op, mlir::Type element) {
    const Placed first = nest_.consecutiveFrom(op.getAt(), facts_);
    Access access{buffers_[op.getBuffer()], element, first ? first : evaluate(op.getAt()),
                  bool(first), validity(op)};
    if (access.consecutive || access.index.isVector())
      access.active = nest_.both(access.active, active_);
    if (access.consecutive && access.index.depth == nest_.depth()) {
      if (schedule_.columns) prefetch(access, placeAhead(access, op.getAt(), op->getParentOp()));
      if (op->getParentOp() == secondSweep_) prefetchNextRow(access, op.getAt());
    }
    return access;
  }

  // Where a block of rows is one short stretch of memory, its items between them ask for the whole
  // of the next block, in order. Otherwise each asks further along its own rows.
  Placed placeAhead(const Access& access, const Size& at, mlir::Operation* loop) {
    const Shape rows = llvm::isa<kernel::ReduceOp>(loop) ? kernel::indicesOf(loop) : Shape();
    const int64_t length = kernel_.getExtents().back().constant().value_or(0);
    const auto along = rows.size() == 1 ? at.linearIn(rows[0].asAtom()) : std::nullopt;
    const int64_t count = along ? kernel::extentsOf(loop)[0].typical() : 0;
    Placed distance = nest_.integer(kItemsAhead * schedule_.width);
    if (along && along->first == length && count * length <= kShortBlock) {
      const Placed column = nest_.consecutiveFrom(kernel_.getIndices().back(), facts_);
      distance = nest_.make<arith::AddIOp>(
          {nest_.make<arith::MulIOp>({column, nest_.integer(count - 1)}),
           evaluate(rows[0] * (schedule_.width - length) + count * length)});
    }
    return nest_.make<arith::AddIOp>({access.index, distance});
  }

  // Memory would otherwise stand idle while a row is swept again in the cache.
  void prefetchNextRow(const Access& access, const Size& at) {
    const auto parts = at.linearIn(kernel_.getIndices().back().asAtom());
    if (parts && parts->first != 0)
      prefetch(access, nest_.make<arith::AddIOp>({access.index, evaluate(parts->first)}));
  }

  void prefetch(const Access& access, const Placed& ahead) {
    mlir::OpBuilder b = nest_.here();
    const int64_t step = kLineBytes / byteWidth(access.element);
    const mlir::Type element = b.getIntegerType(8 * byteWidth(access.element));
    for (int64_t lane = 0; lane < schedule_.width; lane += step) {
      const Placed index = nest_.make<arith::AddIOp>({ahead, nest_.integer(lane)});
      const Value address = nest_.here().create<LLVM::GEPOp>(
          location_, access.buffer.value.getType(), element, access.buffer.value, index.value);
      nest_.here().create<LLVM::Prefetch>(location_, address, /*rw=*/0, /*hint=*/2, /*cache=*/1);
    }
  }

  // Of several faults, any one is kept.
  void emitCheck(kernel::CheckOp op) override {
    const Placed valid = validity(op);
    if (!valid) return;
    mlir::OpBuilder b = nest_.here();
    const Placed failed = nest_.both(
        nest_.make<arith::XOrIOp>({valid, nest_.constant(b.getBoolAttr(true))}), active_);
    const Placed value = values_.at(op.getValue());
    const Placed faults = {entry_->getArgument(2)};
    auto slot = [&](int64_t offset) {
      const Placed index = nest_.integer(2 * op.getSlot() + offset);
      return Access{faults, b.getI64Type(), failed.isVector() ? nest_.splat(index) : index, false,
                    failed};
    };
    nest_.when(anyLane(nest_, failed), [&] {
      cpu::emitStore(nest_, slot(0), nest_.integer(1));
      cpu::emitStore(nest_, slot(1), value);
    });
  }

  Placed emitLoad(kernel::LoadOp op) override {
    // What the kernel writes must be read in its place.
    const bool written = op.getBuffer() >= kernel_.getInputs();
    return cpu::emitLoad(nest_, accessFor(op, op.getType()), written ? nest_.depth() : 0);
  }

  void emitStore(kernel::StoreOp op) override {
    cpu::emitStore(nest_, accessFor(op, op.getValue().getType()), values_.at(op.getValue()));
  }

  const Target& target_;
  const Schedule& schedule_;
  mlir::Block* entry_;

  mlir::Operation* secondSweep_ = nullptr;  // of a long row

  llvm::SmallVector<Placed> buffers_;

  Placed active_;  // the lanes that are within the vector loop's bounds; null if all are
};

}  // namespace

void vectorizeKernels(Pass& pass, mlir::Block& kernels, WorkItems& work) {
  const Target target = targetNamed(pass.recipe.cpu);
  Builder& b = pass.b;
  const mlir::Type pointer = LLVM::LLVMPointerType::get(b.getContext());
  const auto signature =
      LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(b.getContext()),
                                  {pointer, pointer, pointer, b.getI64Type(), b.getI64Type()});

  for (auto kernel : llvm::make_early_inc_range(kernels.getOps<kernel::FuncOp>())) {
    b.moveBefore(kernel);
    if (kernel.getBatch()) pass.fail(kernel, "only a GPU runs a kernel for a batch");
    expandHalfFloats(kernel);
    putLongAxisLast(kernel, target);
    const Schedule schedule = chooseSchedule(kernel, target);
    work[kernel.getSymName()] = {kernel.getParameters(), product(schedule.items)};
    auto function = b.create<LLVM::LLVMFuncOp>(kernel.getLoc(), kernel.getSymName(), signature);
    Vectorizer(kernel, target, schedule, function.addEntryBlock(b)).run();
    narrowComparisons(function);
    kernel.erase();
  }
}

void setWorkItems(Pass& pass, const WorkItems& work) {
  for (LaunchOp launch : pass.opsOfAllStages<LaunchOp>()) {
    const Shape values = launch.getSizes();
    const auto found = work.find(launch.getKernel());
    if (found == work.end() || found->second.first.size() != values.size()) {
      pass.fail(launch, "there is no kernel '" + launch.getKernel() + "' with these parameters");
    }
    const auto& [parameters, items] = found->second;
    launch.setWorkItemsAttr(
        SizeAttr::get(launch.getContext(), atValues(items, parameters, values)));
  }
}

void vectorize(Pass& pass) {
  WorkItems work;
  vectorizeKernels(pass, *pass.program->getBlock(), work);
  setWorkItems(pass, work);
}

void registerDialects(mlir::DialectRegistry& registry) {
  kernel::registerDialects(registry);
  registry.insert<LLVM::LLVMDialect, mlir::scf::SCFDialect, mlir::vector::VectorDialect,
                  mlir::cf::ControlFlowDialect>();
}

}  // namespace lockstep::cpu
