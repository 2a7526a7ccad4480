// Turns each kernel.func into a function of the plan's calling convention: a loop over a range of
// work items, which the runtime divides among threads, with vector loops inside.
//
// The lanes run along whichever index most accesses are consecutive in. If that is a reduction's, a
// work item is one row, and the lanes are combined when it ends. If it is the grid's last, a work
// item is a stretch of that axis and each lane reduces its own column. No item depends on another,
// so results are the same on any number of threads.

#include "compiler/cpu/loop_nest.h"
#include "compiler/cpu/memory_access.h"
#include "compiler/cpu/stages.h"
#include "compiler/cpu/target.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "ops/core/scalars.h"
#include "ops/fusion.h"
#include "ops/kernel/kernel.h"

namespace lockstep::cpu {
namespace {

namespace arith = mlir::arith;
namespace LLVM = mlir::LLVM;
using mlir::Operation;
using mlir::Value;
using Values = LoopNest::Values;

// Elements in a work item of a kernel without loops.
constexpr int64_t kStretch = 2048;

enum class Lanes : uint8_t { None, Grid, Reduction };

struct Schedule {
  Lanes lanes = Lanes::None;
  int64_t stretch = 1;  // how much of the grid's last axis one work item takes
  Shape items;          // the grid, in work items
};

Schedule chooseSchedule(kernel::FuncOp kernel, const Target& target) {
  Schedule schedule{.items = kernel.getExtents()};
  const Shape grid = kernel.getIndices();
  int alongGrid = 0;
  int alongRow = 0;
  bool hasLoops = false;
  bool hasRows = false;
  bool ordered = false;
  // Lanes on the grid share their loops, so no loop's length may depend on the lane.
  bool gridFits = !grid.empty();
  kernel.walk([&](Operation* op) {
    ordered |= llvm::isa<kernel::LoopOp>(op);
    hasLoops |= llvm::isa<kernel::ReduceOp, kernel::LoopOp>(op);
    hasRows |= llvm::isa<kernel::ReduceOp>(op) && !kernel::indicesOf(op).empty();
    if (llvm::isa<kernel::ReduceOp, kernel::LoopOp>(op)) {
      for (const Size& extent : kernel::extentsOf(op)) {
        gridFits = gridFits && !extent.contains(grid.back().asSymbol());
      }
    }
    const auto at = op->getAttrOfType<SizeAttr>("at");
    if (!at || op->getParentOp() == kernel) return;
    auto isConsecutive = [&](const Shape& indices) {
      const auto parts =
          indices.empty() ? std::nullopt : at.getValue().linearIn(indices.back().asAtom());
      return parts && parts->first == 1 ? 1 : 0;
    };
    alongGrid += isConsecutive(grid);
    alongRow += isConsecutive(kernel::indicesOf(op->getParentOp()));
  });
  if (hasRows && (alongRow >= alongGrid || !gridFits)) {
    schedule.lanes = Lanes::Reduction;
  } else if (gridFits && (!ordered || alongGrid > 0)) {
    schedule.lanes = Lanes::Grid;
    schedule.stretch = hasLoops ? target.lanes : kStretch;
    schedule.items.back() = ceilDiv(schedule.items.back(), schedule.stretch);
  }
  return schedule;
}

class Vectorizer {
 public:
  Vectorizer(kernel::FuncOp kernel, const Target& target, const Schedule& schedule,
             mlir::Block* entry)
      : kernel_(kernel),
        target_(target),
        schedule_(schedule),
        entry_(entry),
        location_(kernel.getLoc()),
        nest_(entry, location_, target.lanes),
        facts_(kernel::factsIn(kernel)) {}

  void run() {
    mlir::OpBuilder b = nest_.here();
    auto argument = [&](unsigned list, size_t index, mlir::Type type) {
      const Placed place = nest_.integer(static_cast<int64_t>(index));
      return emitLoad(nest_, {{entry_->getArgument(list)}, type, place}, 0);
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
  Placed evaluate(const Size& size) { return nest_.evaluate(size, facts_); }

  void emitWorkItem(Placed item) {
    const Shape indices = kernel_.getIndices();
    Placed last;
    for (auto axis = std::ssize(indices) - 1; axis >= 0; --axis) {
      Placed index = item;
      if (schedule_.items[axis] == 1) {
        index = nest_.integer(0);
      } else if (axis > 0) {
        const Placed count = evaluate(schedule_.items[axis]);
        index = nest_.make<arith::RemUIOp>({item, count});
        item = nest_.make<arith::DivUIOp>({item, count});
      }
      nest_.define(indices[axis], index);
      if (!last) last = index;
    }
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
          from, to, target_.lanes, start, [&](const Placed& first, mlir::ValueRange carried) {
            nest_.defineLanes(index, first);
            const llvm::SaveAndRestore outer(active_, masked ? lanesBefore(end, first) : Placed());
            return body(carried);
          });
    };
    if (exactDiv(extent, target_.lanes)) return emit(begin, end, false, initial);
    if (target_.cheapMasks) return emit(begin, end, true, initial);
    const Placed whole = nest_.make<arith::AndIOp>({end, nest_.integer(-target_.lanes)});
    return emit(whole, end, true, emit(begin, whole, false, initial));
  }

  Placed lanesBefore(const Placed& end, const Placed& first) {
    Placed left = nest_.make<arith::MinSIOp>(
        {nest_.make<arith::SubIOp>({end, first}), nest_.integer(target_.lanes)});
    const mlir::Type narrow = nest_.here().getI32Type();
    left.value = nest_.at(left.depth).create<arith::TruncIOp>(location_, narrow, left.value);
    return nest_.make<arith::CmpIOp>({nest_.laneNumbers(narrow), left}, arith::CmpIPredicate::slt);
  }

  // The loops of a kernel.reduce or kernel.loop, from its index number `axis` inwards.
  Values emitLoops(Operation* op, size_t axis, bool vectorizeLast, mlir::ValueRange initial,
                   llvm::function_ref<Values(mlir::ValueRange)> body) {
    const Shape indices = kernel::indicesOf(op);
    if (axis == indices.size()) {
      const llvm::SaveAndRestore outer(facts_, kernel::factsIn(op, facts_));
      return body(initial);
    }
    const Size extent = kernel::extentsOf(op)[axis];
    auto inner = [&](mlir::ValueRange carried) {
      return emitLoops(op, axis + 1, vectorizeLast, carried, body);
    };
    if (vectorizeLast && axis + 1 == indices.size()) {
      return vectorLoop(indices[axis], extent, nest_.integer(0), evaluate(extent), initial, inner);
    }
    return nest_.loop(nest_.integer(0), evaluate(extent), 1, initial,
                      [&](const Placed& index, mlir::ValueRange carried) {
                        nest_.define(indices[axis], index);
                        return inner(carried);
                      });
  }

  // What a loop carries is a vector whenever there are lanes.
  Value carry(const Placed& x) {
    return schedule_.lanes == Lanes::None ? x.value : nest_.splat(x).value;
  }

  void emitReduce(kernel::ReduceOp op) {
    auto combine = [&](size_t i, Value a, Value b) {
      mlir::OpBuilder builder = nest_.here();
      return scalarsFor(op, i, builder).combine(kindOf(op, i), a, b);
    };
    Values initial;
    for (size_t i = 0; i < op.getNumResults(); ++i) {
      mlir::OpBuilder top = nest_.at(0);
      initial.push_back(carry({scalarsFor(op, i, top).identity(kindOf(op, i))}));
    }
    const bool row = schedule_.lanes == Lanes::Reduction;
    const Values totals = emitLoops(op, 0, row, initial, [&](mlir::ValueRange before) {
      Values after;
      for (auto [i, term] : llvm::enumerate(emitBody(op))) {
        Value total = combine(i, before[i], carry(term));
        if (row && active_)
          total = nest_.here().create<arith::SelectOp>(location_, active_.value, total, before[i]);
        after.push_back(total);
      }
      return after;
    });
    for (size_t i = 0; i < totals.size(); ++i) {
      Value total = totals[i];
      for (int64_t half = row ? target_.lanes / 2 : 0; half > 0; half /= 2) {
        auto part = [&](int64_t from) -> Value {
          return nest_.here().create<mlir::vector::ShuffleOp>(
              location_, total, total, llvm::to_vector(llvm::seq(from, from + half)));
        };
        const Value low = part(0);
        total = combine(i, low, part(half));
      }
      if (row) total = nest_.here().create<mlir::vector::ExtractOp>(location_, total, 0);
      values_[op.getResult(i)] = {total, nest_.depth()};
    }
  }

  Scalars scalarsFor(kernel::ReduceOp op, size_t i, mlir::OpBuilder& b) {
    return {b, location_, llvm::cast<mlir::TypeAttr>(op.getElements()[i]).getValue()};
  }

  static Reduction kindOf(kernel::ReduceOp op, size_t i) {
    return parseReduction(llvm::cast<mlir::StringAttr>(op.getKinds()[i])).value_or(Reduction::Sum);
  }

  void emitLoop(kernel::LoopOp op) {
    auto carryAll = [&](auto&& values) {
      return llvm::map_to_vector<6>(values, [&](const Placed& x) { return carry(x); });
    };
    emitLoops(op, 0, false, carryAll(operandsOf(op)), [&](mlir::ValueRange before) {
      for (auto [argument, value] : llvm::zip(op.getBody()->getArguments(), before)) {
        values_[argument] = {value, nest_.depth()};
      }
      return Values(carryAll(emitBody(op)));
    });
  }

  llvm::SmallVector<Placed> operandsOf(Operation* op) {
    llvm::SmallVector<Placed> operands;
    for (Value operand : op->getOperands()) operands.push_back(values_.at(operand));
    return operands;
  }

  Placed validity(Operation* op) {
    const auto valid = op->getAttrOfType<ConditionAttr>("valid");
    return valid ? nest_.evaluate(valid.getValue(), facts_) : Placed();
  }

  template <typename Op>
  Access accessFor(Op op, mlir::Type element) {
    const Placed first = nest_.consecutiveFrom(op.getAt(), facts_);
    Access access{buffers_[op.getBuffer()], element, first ? first : evaluate(op.getAt()),
                  bool(first), validity(op)};
    if (access.consecutive || access.index.isVector())
      access.active = nest_.both(access.active, active_);
    return access;
  }

  // Of several faults, any one is kept.
  void emitCheck(kernel::CheckOp op) {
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
    // A loop that runs once or never is the branch around the rare case.
    Placed times = anyLane(nest_, failed);
    times.value =
        nest_.at(times.depth).create<arith::ExtUIOp>(location_, b.getI64Type(), times.value);
    nest_.loop(nest_.integer(0), times, 1, {}, [&](const Placed&, mlir::ValueRange) {
      emitStore(nest_, slot(0), nest_.integer(1));
      emitStore(nest_, slot(1), value);
      return Values();
    });
  }

  Placed emitArithmetic(Operation* op) {
    return nest_.hoisted(operandsOf(op), [&](mlir::OpBuilder& b, mlir::ValueRange operands) {
      Operation* made = b.clone(*op);
      made->setOperands(operands);
      if (auto vector = llvm::dyn_cast<mlir::VectorType>(operands[0].getType())) {
        made->getResult(0).setType(vector.clone(op->getResult(0).getType()));
      }
      return made->getResult(0);
    });
  }

  Placed emitValue(Operation* op) {
    if (auto constant = llvm::dyn_cast<arith::ConstantOp>(op))
      return nest_.constant(constant.getValue());
    if (auto index = llvm::dyn_cast<kernel::IndexOp>(op)) return evaluate(index.getValue());
    if (auto load = llvm::dyn_cast<kernel::LoadOp>(op)) {
      // What the kernel writes must be read in its place.
      const bool written = load.getBuffer() >= kernel_.getInputs();
      return emitLoad(nest_, accessFor(load, load.getType()), written ? nest_.depth() : 0);
    }
    auto guard = llvm::dyn_cast<kernel::GuardOp>(op);
    if (!guard) {
      expect(op->getNumOperands() > 0 && op->getNumResults() == 1 &&
                 op->hasTrait<mlir::OpTrait::Elementwise>(),
             op->getName().getStringRef() + " cannot be part of a kernel");
      return emitArithmetic(op);
    }
    const Placed valid = validity(op);
    const Placed value = values_.at(guard.getValue());
    if (!valid) return value;
    return nest_.hoisted({valid, value, nest_.constant(nest_.here().getZeroAttr(guard.getType()))},
                         [&](mlir::OpBuilder& b, mlir::ValueRange x) {
                           return b.create<arith::SelectOp>(location_, x[0], x[1], x[2]);
                         });
  }

  // Returns what the body yields.
  llvm::SmallVector<Placed> emitBody(Operation* parent) {
    for (Operation& op : parent->getRegion(0).front()) {
      if (llvm::isa<kernel::YieldOp>(op)) return operandsOf(&op);
      llvm::TypeSwitch<Operation*>(&op)
          .Case([&](kernel::ReduceOp reduce) { emitReduce(reduce); })
          .Case([&](kernel::LoopOp loop) { emitLoop(loop); })
          .Case([&](kernel::CheckOp check) { emitCheck(check); })
          .Case([&](kernel::BindOp bind) {
            nest_.define(bind.getName(), values_.at(bind.getValue()));
          })
          .Case([&](kernel::StoreOp store) {
            emitStore(nest_, accessFor(store, store.getValue().getType()),
                      values_.at(store.getValue()));
          })
          .Default([&](Operation* other) {
            const Placed value = emitValue(other);
            values_[other->getResult(0)] = value;
          });
    }
    return {};
  }

  kernel::FuncOp kernel_;
  const Target& target_;
  const Schedule& schedule_;
  mlir::Block* entry_;
  mlir::Location location_;
  LoopNest nest_;
  Facts facts_;
  llvm::SmallVector<Placed> buffers_;
  llvm::DenseMap<Value, Placed> values_;
  Placed active_;  // the lanes that are within the vector loop's bounds; null if all are
};

}  // namespace

void vectorize(Pass& pass) {
  const Target target = targetNamed(pass.recipe.cpu);
  Builder& b = pass.b;
  const mlir::Type pointer = LLVM::LLVMPointerType::get(b.getContext());
  const auto signature =
      LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(b.getContext()),
                                  {pointer, pointer, pointer, b.getI64Type(), b.getI64Type()});

  // By kernel: its parameters, and its number of work items in terms of them.
  llvm::StringMap<std::pair<Shape, Size>> work;
  for (auto kernel :
       llvm::make_early_inc_range(pass.program->getBlock()->getOps<kernel::FuncOp>())) {
    b.moveBefore(kernel);
    const Schedule schedule = chooseSchedule(kernel, target);
    work[kernel.getSymName()] = {kernel.getParameters(), product(schedule.items)};
    auto function = b.create<LLVM::LLVMFuncOp>(kernel.getLoc(), kernel.getSymName(), signature);
    Vectorizer(kernel, target, schedule, function.addEntryBlock(b)).run();
    kernel.erase();
  }

  for (LaunchOp launch : pass.body().getOps<LaunchOp>()) {
    const Shape values = launch.getSizes();
    const auto found = work.find(launch.getKernel());
    if (found == work.end() || found->second.first.size() != values.size()) {
      pass.fail(launch, "there is no kernel '" + launch.getKernel() + "' with these parameters");
    }
    const auto& [parameters, items] = found->second;
    launch.setWorkItemsAttr(SizeAttr::get(b.getContext(), items.rewrite([&](const AtomRef& atom) {
      const auto* parameter = llvm::find(parameters, Size(atom));
      return parameter == parameters.end() ? std::nullopt
                                           : std::optional(values[parameter - parameters.begin()]);
    })));
  }
}

void registerDialects(mlir::DialectRegistry& registry) {
  kernel::registerDialects(registry);
  registry.insert<LLVM::LLVMDialect, mlir::scf::SCFDialect, mlir::vector::VectorDialect,
                  mlir::cf::ControlFlowDialect>();
}

}  // namespace lockstep::cpu
