// Groups the computed tensors into ls.fusion ops, each of which will be one kernel.
//
// After storage.h has chosen what is stored, each stored tensor starts as a group of its own. Two
// groups merge when one reads the other, or both read the same tensor, and they can share an
// iteration space [a, r, b]: every read inside the group must be of the very element that the
// iteration computes, or of its own row's reduction. That is checked on the address polynomials, so
// reshapes and transposes in between do not matter. A tensor that only its group reads is never
// written to memory.
//
// On some targets, sums of columns in short blocks also merge with reductions of the same rows.

#include <deque>

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TinyPtrVector.h"
#include "mlir/IR/IRMapping.h"
#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "ops/fusion.h"
#include "ops/mesh.h"
#include "ops/size/facts.h"
#include "passes/fusion/storage.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

constexpr size_t kMostMembers = 24;
// Computing something much earlier than it is needed would keep it in memory all that time.
constexpr int64_t kFarthestHoist = 48;

// The row-major position in the elements that an op iterates over.
Size position() { return Size::symbol("$p"); }

struct Read {
  Value source;
  std::optional<Size> address;  // by position(); null where it depends on more
};

struct Member {
  Operation* op;
  Size domain;  // how many elements it iterates over
  std::vector<Read> reads;
};

struct Space {
  Size a, r = 1, b = 1;
  bool reduces = false;
  std::optional<int64_t> block;

  Size full() const { return a * r * b; }
  bool operator==(const Space&) const = default;
};

struct Group {
  std::vector<Member> members;
  std::optional<Space> space;  // null for what cannot merge
  int64_t time;                // the place in the schedule
  int64_t span;  // how many bodies have begun or ended before it; no group crosses those points
};

class Fuser {
 public:
  explicit Fuser(Pass& pass) : pass_(pass), stored_(chooseStorage(pass)) {}

  void run() {
    for (Operation* op : pass_.ops()) {
      const bool inlined = op->getNumResults() > 0 && !stored_.contains(op->getResult(0));
      if (!inlined) add(op);
    }
    groupOf_.shrink_and_clear();
    std::erase_if(groups_, [](const Group& group) { return group.members.empty(); });
    llvm::sort(groups_, [](const Group& x, const Group& y) { return x.time < y.time; });
    // In each block the new ops are built after the old ones, which then die.
    for (; !groups_.empty(); groups_.pop_front()) {
      const Group& group = groups_.front();
      Operation* first = group.members.front().op;
      pass_.b.setInsertionPointToEnd(first->getBlock());
      if (!isFusible(first)) {
        moveToEnd(first);
        continue;
      }
      outline(group);
      for (const Member& member : group.members) releaseOperands(member.op);
    }
    removeDeadOps(pass_.body());
  }

 private:
  // ------------------------------------------------------------------------------------ grouping

  void collectReads(Value value, const std::optional<Shape>& index, std::vector<Read>& reads) {
    if (stored_.contains(value)) {
      Read read{value};
      if (index) read.address = linearize(*index, typeOf(value).getShape());
      // Most reads have this address, and can share one copy of it.
      if (read.address == position_) read.address = position_;
      reads.push_back(read);
    } else {
      collectOperandReads(value.getDefiningOp(), index, reads);
    }
  }

  void collectOperandReads(Operation* op, std::optional<Shape> index, std::vector<Read>& reads) {
    if (auto view = llvm::dyn_cast<View>(op); view && index) {
      index = view.sourceIndex(*index);
    } else if (!op->hasTrait<Pointwise>() && !op->hasTrait<Identity>() && !llvm::isa<Reduces>(op)) {
      index.reset();
    }
    for (Value operand : llvm::SmallSetVector<Value, 4>(llvm::from_range, op->getOperands())) {
      collectReads(operand, index, reads);
    }
  }

  void add(Operation* op) {
    if (!bodiesOf(op).empty() || llvm::isa<YieldOp, TurnOp>(op)) ++span_;
    Group* group = &groups_.emplace_back(Group{.time = std::ssize(groups_), .span = span_});
    Member member{op};
    std::optional<Shape> index;
    if (llvm::isa<Elemental, Reduces>(op)) {
      auto reduce = llvm::dyn_cast<Reduces>(op);
      const TensorType domain = typeOf(reduce ? op->getOperand(0) : op->getResult(0));
      member.domain = domain.elements();
      index = delinearize(position(), domain.getShape());
      group->space = reduce ? spaceOf(reduce) : Space{member.domain};
    }
    collectOperandReads(op, index, member.reads);
    group->members.push_back(member);
    groupOf_[op] = group;
    auto keep = llvm::dyn_cast<KeepOp>(op);
    // Another stage waits for what is sent, so no later work comes before that.
    if (llvm::isa<DefinesSize, RequireOp, SendOp>(op) || (keep && keep.getBarrier()))
      barrier_ = group->time;

    llvm::SmallSetVector<Operation*, 8> partners;
    for (const Read& read : member.reads) partners.insert(producerOf(read.source));
    for (const Read& read : member.reads) {
      llvm::TinyPtrVector<Operation*>& readers = readers_[read.source];
      if (read.address && typeOf(read.source).elements() == member.domain) {
        partners.insert_range(llvm::reverse(llvm::ArrayRef<Operation*>(readers).take_back(4)));
      }
      if (readers.empty() || readers.back() != op) readers.push_back(op);
      // Reductions whose blocks share a kernel can also share the one that adds those up.
      if (auto blocks = read.source.getDefiningOp<Reduces>(); blocks && blocks.blockSize()) {
        if (Operation* other = std::exchange(blockReaders_[groupOf_.at(blocks)], op))
          partners.insert(other);
      }
    }
    // Where launches are dear, checks of single numbers share them, whatever they read.
    if (target_.batchesLaunches && llvm::isa<Checking>(op) && member.domain == 1) {
      if (Operation* other = std::exchange(lastCheck_, op)) partners.insert(other);
    }
    for (Operation* partner : partners) tryMerge(groupOf_.at(partner), groupOf_.at(op));
  }

  Space spaceOf(Reduces op) {
    const TensorType type = typeOf(op->getOperand(0));
    if (type.rank() != 3 || op.reducedAxes() != llvm::ArrayRef<int64_t>(1)) {
      pass_.fail(op, "to be fused, a reduction must be over the middle one of three axes",
                 "run assign-layouts first");
    }
    return {type.dim(0), type.dim(1), type.dim(2), true, op.blockSize()};
  }

  void tryMerge(Group* x, Group* y) {
    if (x == y || !x->space || !y->space || x->span != y->span) return;
    if (x->members.size() + y->members.size() > kMostMembers) return;
    if (streamsOf({x, y}) > kMostStreams * 3 / 2) return;
    if (x->time > y->time) std::swap(x, y);
    const Space space = x->space->reduces && !sumsColumnsOf(*x, *y->space) ? *x->space : *y->space;
    if (!fits(*x, space) || !fits(*y, space) || !readsInStep(*y, x, space)) return;

    if (canSink(*x, y)) {
      x->time = y->time;
    } else if (!canHoist(*y, x)) {
      return;
    }
    x->space = space;
    for (Member& member : std::exchange(y->members, {})) {
      groupOf_[member.op] = x;
      x->members.push_back(std::move(member));
    }
  }

  // How many whole tensors the groups read from others.
  size_t streamsOf(std::initializer_list<const Group*> groups) {
    llvm::SmallPtrSet<Value, 16> sources;
    for (const Group* group : groups) {
      for (const Member& member : group->members) {
        for (const Read& read : member.reads) {
          if (member.domain != 1 && typeOf(read.source).elements() == member.domain &&
              !llvm::is_contained(groups, groupOf_.at(producerOf(read.source))))
            sources.insert(read.source);
        }
      }
    }
    return sources.size();
  }

  bool sumsColumnsOf(const Group& group, const Space& rows) const {
    return rows.reduces && !rows.block && rows.b == 1 &&
           group.space == Space{1, rows.a, rows.r, true, target_.rowsWithColumnSums} &&
           llvm::all_of(group.members, [](const Member& member) {
             auto op = llvm::dyn_cast<Reduces>(member.op);
             return !op || op.reduction() == Reduction::Sum;
           });
  }

  bool fits(const Group& group, const Space& space) const {
    if (!group.space || group.space->reduces)
      return group.space == space || sumsColumnsOf(group, space);
    const Size elements = group.space->a;
    return elements == space.full() ||
           (space.reduces && !space.block && elements == space.a * space.b);
  }

  // Whether each element that `group` reads from `producers` belongs to the same iteration.
  bool readsInStep(const Group& group, const Group* producers, const Space& space) {
    Facts facts = Facts::insideLoops();
    auto index = [&](llvm::StringRef name, const Size& extent) {
      facts.addIndex(name, extent);
      facts.assume(lessEqual(1, extent));
      return extent == 1 ? Size(0) : Size::symbol(name);
    };
    const Size a = index("$a", space.a);
    const Size r = index("$r", space.r);
    const Size b = index("$b", space.b);
    auto here = [&](const Size& elements) {
      return elements == space.full() ? (a * space.r + r) * space.b + b : a * space.b + b;
    };
    for (const Member& member : group.members) {
      for (const Read& read : member.reads) {
        Operation* producer = producerOf(read.source);
        if (groupOf_.at(producer) != producers) continue;
        auto reduction = llvm::dyn_cast<Reduces>(producer);
        if (!read.address || (reduction && reduction.blockSize())) return false;
        if (facts.simplify(read.address->substitute(position().asSymbol(), here(member.domain))) !=
            here(typeOf(read.source).elements())) {
          return false;
        }
      }
    }
    return true;
  }

  // Whether `group` can wait for `later`: nothing in between reads it.
  bool canSink(const Group& group, const Group* later) {
    return llvm::all_of(group.members, [&](const Member& member) {
      return llvm::all_of(readers_[member.op->getResult(0)], [&](Operation* reader) {
        const Group* other = groupOf_.at(reader);
        return other == &group || other->time >= later->time;
      });
    });
  }

  // Whether `group` can run with `earlier`: all that it reads is there by then.
  bool canHoist(const Group& group, const Group* earlier) {
    if (earlier->time < barrier_ || group.time - earlier->time > kFarthestHoist) return false;
    return llvm::all_of(group.members, [&](const Member& member) {
      return llvm::all_of(member.reads, [&](const Read& read) {
        const Group* other = groupOf_.at(producerOf(read.source));
        return other == &group || other->time <= earlier->time;
      });
    });
  }

  // ----------------------------------------------------------------------------------- rewriting

  // The value for an op outside fusions to read, with its views repeated just before that op.
  Value outside(Value value) {
    return viewedLike(pass_.b, value, fused_.lookupOrDefault(baseOf(value)));
  }

  void moveToEnd(Operation* op) {
    for (mlir::OpOperand& operand : op->getOpOperands()) operand.set(outside(operand.get()));
    op->moveBefore(op->getBlock(), op->getBlock()->end());
  }

  // Erases the inlined ops that only `op` still needed, so that the old program shrinks as the new
  // one grows. Stored tensors stay until the end, since they name their replacements.
  void releaseOperands(Operation* op) {
    for (mlir::OpOperand& operand : op->getOpOperands()) {
      const Value value = operand.get();
      operand.drop();
      if (stored_.contains(value) || !value.use_empty()) continue;
      releaseOperands(value.getDefiningOp());
      value.getDefiningOp()->erase();
    }
  }

  void outline(const Group& group) {
    auto body = std::make_unique<mlir::Block>();
    mlir::OpBuilder inner(pass_.b.getContext());
    inner.setInsertionPointToEnd(body.get());
    mlir::IRMapping mapping;
    llvm::SmallVector<Value> inputs;
    auto isMember = [&](Operation* op) {
      return llvm::any_of(group.members, [&](const Member& member) { return member.op == op; });
    };
    auto bring = [&](auto& self, Value value) -> Value {
      if (mapping.contains(value)) return mapping.lookup(value);
      Operation* op = producerOf(value);
      if (stored_.contains(value) && !isMember(op)) {
        inputs.push_back(fused_.lookupOrDefault(value));
        mapping.map(value, body->addArgument(value.getType(), value.getLoc()));
        return mapping.lookup(value);
      }
      for (Value operand : op->getOperands()) self(self, operand);
      return inner.clone(*op, mapping)->getResult(0);
    };

    llvm::SmallVector<Value> results;
    llvm::SmallVector<Value> yielded;
    for (const Member& member : group.members) {
      const Value result = member.op->getResult(0);
      if (llvm::all_of(readers_[result], isMember)) continue;
      results.push_back(result);
      yielded.push_back(bring(bring, result));
    }
    if (results.empty()) return;
    const mlir::Location location = results.back().getLoc();
    inner.create<YieldOp>(location, mlir::TypeRange(), yielded,
                          llvm::ArrayRef<mlir::NamedAttribute>());

    mlir::OperationState state(location, FusionOp::getOperationName(), inputs,
                               mlir::ValueRange(results).getTypes());
    if (const std::optional<Space>& space = group.space) {
      state.addAttribute("space",
                         ShapeAttr::get(inner.getContext(), {space->a, space->r, space->b}));
    }
    state.addRegion()->push_back(body.release());
    fused_.map(results, pass_.b.create(state)->getResults());
  }

  Pass& pass_;
  const Target target_ = pass_.recipe.describeTarget();
  const Size position_ = position();
  Operation* lastCheck_ = nullptr;
  const llvm::DenseSet<Value> stored_;
  std::deque<Group> groups_;
  llvm::DenseMap<Operation*, Group*> groupOf_;  // until the groups are sorted
  llvm::DenseMap<Value, llvm::TinyPtrVector<Operation*>> readers_;
  llvm::DenseMap<Group*, Operation*> blockReaders_;  // the latest of each
  int64_t barrier_ = -1;  // nothing moves above a size's definition, or certain checks
  int64_t span_ = 0;
  mlir::IRMapping fused_;
};

}  // namespace

void fuse(Pass& pass) {
  // Nothing is shared from here on, so the barriers against that can go.
  for (View view : opsIn<View>(pass.body())) {
    if (view->hasTrait<Identity>()) view->replaceAllUsesWith(view->getOperands());
  }
  // States change last, and until then hold nothing back.
  for (UpdateOp op : llvm::to_vector(pass.body().getOps<UpdateOp>())) {
    op->moveBefore(&pass.body(), pass.body().end());
  }
  removeDeadOps(pass.body());
  Fuser(pass).run();
}

}  // namespace lockstep
