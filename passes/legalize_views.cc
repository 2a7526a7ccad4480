// Removes memory from the program's meaning.
//
// The user's program has PyTorch's semantics: views share memory, and writes show through them.
// This pass follows each tensor's strides symbolically. A reshape shares memory where the strides
// allow; otherwise it is a copy, or an error if it was written as `view`. A write then becomes a
// new value of the tensor that owns the memory, from which later uses take their views afresh. A
// state that was written gets an ls.update. Afterwards nothing aliases, and layout is ours to
// choose.
//
// One plan serves all sizes, but PyTorch decides at each size whether a reshape copies. A copy that
// PyTorch might not make is therefore watched: if the program writes to one side and then reads the
// other, the sizes at which PyTorch shares memory are ruled out.

#include "ops/view_ops.h"
#include "ops/views.h"
#include "passes/known_sizes.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Value;

// Strides of a tensor whose axes lie in `order`.
Shape denseStrides(llvm::ArrayRef<Size> shape, llvm::ArrayRef<int64_t> order) {
  Shape strides(shape.size());
  Size step = 1;
  for (int64_t axis : llvm::reverse(order)) {
    strides[axis] = step;
    step *= shape[axis];
  }
  return strides;
}

// Whether a run of axes, the outermost first, can be merged without a copy. Axes of extent 1 do
// not count, so any two may turn out to be neighbours.
Condition canMerge(llvm::ArrayRef<Size> shape, llvm::ArrayRef<Size> strides) {
  std::vector<Condition> pairs;
  for (size_t outer = 0; outer < shape.size(); ++outer) {
    std::vector<Condition> apart = {lessEqual(shape[outer], 1)};
    for (size_t inner = outer + 1; inner < shape.size(); ++inner) {
      pairs.push_back(anyOf({anyOf(apart), lessEqual(shape[inner], 1),
                             equal(strides[outer], strides[inner] * shape[inner])}));
      apart.push_back(lessEqual(2, shape[inner]));
    }
  }
  return allOf(pairs);
}

class ViewLegalizer {
 public:
  explicit ViewLegalizer(Pass& pass)
      : pass_(pass), b_(pass.b), facts_(KnownSizes(pass.program).factsBeforeStep()) {}

  void run() {
    for (mlir::Operation* op : pass_.ops()) {
      b_.moveBefore(op);
      if (auto write = llvm::dyn_cast<WriteOp>(op)) {
        store(write.getTarget(), b_(read(write.getValue())));
        noteWrite(aliases_.at(write.getTarget()).owner);
        write.erase();
        continue;
      }
      describe(op);
      for (mlir::OpOperand& operand :
           op->getOpOperands().drop_front(llvm::isa<UpdateOp>(op) ? 1 : 0)) {
        operand.set(read(operand.get()));
      }
    }
    updateStates();
    for (CopyOp copy : pass_.body().getOps<CopyOp>()) copy.replaceAllUsesWith(copy.getOperand());
    removeDeadOps(pass_.body());
  }

 private:
  // One of the user's tensors.
  struct Alias {
    Value owner;   // the tensor whose memory it shows
    Value parent;  // what it is a view of; null for an owner
    Shape strides;
    Value contents;   // a pure value for it ...
    int64_t version;  // ... as of this many writes to the owner
  };

  // A copy of ours where PyTorch may share memory.
  struct PossibleAlias {
    Value source, copy;  // both owners
    Condition shared;    // when it does, unless the source's layout is unsure
    mlir::Operation* op;
    bool unsure;
  };

  void describe(mlir::Operation* op) {
    auto copy = llvm::dyn_cast<CopyOp>(op);
    const bool keepsLayout = copy ? !copy.getIfNeeded() : op->hasTrait<Pointwise>();
    for (const Value result : op->getResults()) {
      const llvm::ArrayRef<Size> shape = typeOf(result).getShape();
      std::optional<Shape> strides;
      if (auto reshape = llvm::dyn_cast<ReshapeOp>(op)) {
        strides = reshapedStrides(reshape);
      } else if (auto view = llvm::dyn_cast<View>(op)) {
        strides = viewedStrides(view);
      }
      if (strides) {
        const Value parent = op->getOperand(0);
        const Value owner = aliases_.at(parent).owner;
        aliases_[result] = {owner, parent, *strides, result, aliases_.at(owner).version};
        continue;
      }
      Axes order = ShardingRule::sequence(std::ssize(shape));
      if (copy) order = Axes(copy.getOrder().value_or(order));
      aliases_[result] = {result, nullptr, denseStrides(shape, order), result, 0};
      if (copy && copy.getIfNeeded()) watch(op, liesInOrder(copy.getOperand(), order));
      if ((copy && copy.getUnsure()) ||
          (keepsLayout && llvm::any_of(op->getOperands(), [&](Value x) { return isUnsure(x); }))) {
        unsure_.insert(result);
      }
    }
  }

  bool isUnsure(Value value) const { return unsure_.contains(aliases_.at(value).owner); }

  Condition liesInOrder(Value value, llvm::ArrayRef<int64_t> order) const {
    Shape shape;
    Shape strides;
    for (const int64_t axis : order) {
      shape.push_back(typeOf(value).dim(axis));
      strides.push_back(aliases_.at(value).strides[axis]);
    }
    std::vector<Condition> dense;
    for (auto [extent, stride, wanted] : llvm::zip(
             shape, strides, denseStrides(shape, ShardingRule::sequence(std::ssize(order))))) {
      dense.push_back(anyOf({lessEqual(extent, 1), equal(stride, wanted)}));
    }
    return allOf(dense);
  }

  Shape viewedStrides(View view) {
    const Shape& from = aliases_.at(view->getOperand(0)).strides;
    Shape index(typeOf(view->getResult(0)).rank());
    auto address = [&] {
      Size sum;
      for (auto [i, stride] : llvm::zip(view.sourceIndex(index), from)) sum += i * stride;
      return sum;
    };
    const Size origin = address();
    Shape strides;
    for (Size& i : index) {
      i = 1;
      strides.push_back(address() - origin);
      i = 0;
    }
    return strides;
  }

  // Like Size::typical, but symbols differ from each other, as they may at run time.
  int64_t sample(const Size& size) {
    return size.evaluate([&](llvm::StringRef name) {
      const int64_t fresh = Size::symbol(name).typical() * (2 * int64_t{samples_.size()} + 5);
      return samples_.try_emplace(name, fresh).first->second;
    });
  }

  // Null if the reshape has to copy. It need not if each run of axes that it merges is adjacent in
  // memory.
  std::optional<Shape> reshapedStrides(ReshapeOp op) {
    const bool mustAlias = op.getAlias();
    const bool diagonal = op.getDiagonal();
    op.setAlias(false);
    op.setDiagonal(false);
    const llvm::ArrayRef<Size> from = op.getOperand().getType().getShape();
    const llvm::ArrayRef<Size> to = op.getType().getShape();
    const llvm::ArrayRef<Size> fromStrides = aliases_.at(op.getOperand()).strides;
    if (diagonal) {
      expect(from.size() >= 2 && from.size() == to.size() + 1, "a diagonal merges two axes");
      // The merged axis has no one stride; this one keeps it apart from the other axes.
      Shape strides(fromStrides.drop_back());
      strides.back() += fromStrides.back();
      return strides;
    }
    Shape strides = denseStrides(to, ShardingRule::sequence(std::ssize(to)));
    if (product(from) == 0) return strides;

    int64_t next = std::ssize(to) - 1;
    Size taken = 1;  // elements in the run so far, of the operand and of the result
    Size given = 1;
    Size unit;                                            // the stride of the run's innermost axis
    llvm::SmallVector<std::pair<int64_t, int64_t>> runs;  // the first axis of each, and how many
    bool copies = false;
    for (int64_t axis = std::ssize(from) - 1; axis >= 0; --axis) {
      if (from[axis] == 1) continue;
      if (sample(taken) == sample(given)) {
        taken = given = 1;
        unit = fromStrides[axis];
        runs.emplace_back(axis, 1);
      } else {
        runs.back() = {axis, runs.back().second + runs.back().first - axis};
        copies |= !adjacent(op, mustAlias, fromStrides[axis], unit * taken, from[axis], taken) ||
                  (!mustAlias && isUnsure(op.getOperand()));
      }
      taken *= from[axis];
      for (; next >= 0 && sample(given) < sample(taken); --next) {
        strides[next] = unit * given;
        given *= to[next];
      }
    }
    if (!copies) return strides;
    std::vector<Condition> merges;
    for (auto [first, count] : runs) {
      merges.push_back(canMerge(from.slice(first, count), fromStrides.slice(first, count)));
    }
    watch(op, allOf(merges));
    return std::nullopt;
  }

  // Sizes of 1 make any axes adjacent, so "no" is judged at ordinary sizes.
  bool adjacent(ReshapeOp op, bool mustAlias, const Size& stride, const Size& wanted,
                const Size& outer, const Size& inner) {
    const Condition holds =
        anyOf({equal(stride, wanted), lessEqual(outer, 1), lessEqual(inner, 1)});
    if (stride == wanted || facts_.proves(holds)) return true;
    if (!mustAlias) return sample(stride) == sample(wanted);
    // The user's `view` may rest on two sizes being equal.
    const bool plausible = sample(stride) == sample(wanted) || stride.typical() == wanted.typical();
    const std::string what =
        "view " + str(op.getOperand().getType().getShape()) + " as " + str(op.getType().getShape());
    if (!plausible) {
      pass_.fail(op,
                 "cannot " + what + ": " + culprit(op.getOperand()) +
                     " left these axes non-adjacent in memory",
                 "use reshape(), which copies when it must");
    }
    require(b_, holds, "to " + what + ", its axes must be adjacent in memory");
    return true;
  }

  std::string culprit(Value value) {
    for (; value; value = aliases_.at(value).parent) {
      mlir::Operation* op = value.getDefiningOp();
      if (llvm::isa<TransposeOp>(op)) return "the permute before it";
      if (llvm::isa<BroadcastOp>(op)) return "the expand before it";
      if (llvm::isa<SliceOp, WindowsOp>(op)) return "the slice before it";
    }
    return "the op before it";
  }

  void watch(mlir::Operation* op, const Condition& shared) {
    const Value source = op->getOperand(0);
    const PossibleAlias pair{aliases_.at(source).owner, op->getResult(0), shared, op,
                             isUnsure(source)};
    possibleAliases_[pair.source].push_back(pair);
    possibleAliases_[pair.copy].push_back(pair);
  }

  // In PyTorch the write may also show in the owner's possible aliases, and in theirs.
  void noteWrite(Value owner, Value from = nullptr, llvm::ArrayRef<PossibleAlias> route = {}) {
    for (const PossibleAlias& pair : possibleAliases_.lookup(owner)) {
      const Value other = pair.source == owner ? pair.copy : pair.source;
      if (other == from) continue;
      std::vector<PossibleAlias> longer = route.vec();
      longer.push_back(pair);
      missedWrites_[other].push_back(longer);
      noteWrite(other, owner, longer);
    }
  }

  // Rules out the sizes at which PyTorch would show a write in `owner` that is not here.
  void expectNoMissedWrite(Value owner) {
    for (const std::vector<PossibleAlias>& route : missedWrites_.lookup(owner)) {
      std::vector<Condition> links;
      for (const PossibleAlias& pair : route) {
        if (!pair.unsure) links.push_back(pair.shared);
      }
      const Condition apart = allOf(links).negated();
      if (facts_.proves(apart)) continue;
      const std::string remedy = "clone() the tensor before writing to it, or use view()";
      const auto unsure = llvm::find_if(route, [](const PossibleAlias& x) { return x.unsure; });
      if (unsure != route.end()) {
        pass_.fail(unsure->op,
                   "a later write depends on whether this reshape copies, which export does not "
                   "record reliably after the ops that made its operand",
                   remedy);
      }
      const mlir::Location reader = b_.location();
      b_.setLocation(route.front().op->getLoc());
      require(b_, apart,
              "PyTorch shares memory here at this size and copies at others, which changes what a "
              "later write does; " +
                  remedy);
      b_.setLocation(reader);
    }
    missedWrites_.erase(owner);
  }

  Value read(Value value) {
    expectNoMissedWrite(aliases_.at(value).owner);
    return current(value);
  }

  // What the tensor holds at this point of the program.
  Value current(Value value) {
    const Alias alias = aliases_.at(value);
    const int64_t version = aliases_.at(alias.owner).version;
    if (alias.version == version) return alias.contents;
    const Value parent = current(alias.parent);
    mlir::Operation* view = b_.clone(*value.getDefiningOp());
    view->setOperand(0, parent);
    return remember(value, view->getResult(0), version);
  }

  void store(Value target, const Tensor& written) {
    const Alias alias = aliases_.at(target);
    if (!alias.parent) {
      remember(target, written.value(), alias.version + 1);
      return;
    }
    const Tensor whole =
        target.getDefiningOp<View>().writeBack(b_, b_(current(alias.parent)), written);
    expect(static_cast<bool>(whole),
           "cannot write to a view in which elements share memory; clone() it first");
    store(alias.parent, whole);
    if (!target.getDefiningOp<DetachOp>()) {
      remember(target, written.value(), aliases_.at(alias.owner).version);
    }
  }

  Value remember(Value value, Value contents, int64_t version) {
    Alias& alias = aliases_[value];
    alias.version = version;
    return alias.contents = contents;
  }

  void updateStates() {
    // In a graph that was traced for training, the writes are taken to be training's.
    if (pass_.recipe.eval && !pass_.program->getParentOp()->hasAttr(kTracedModesAttribute)) return;
    b_.setInsertionPointToEnd(&pass_.body());
    for (StateOp state : llvm::to_vector(pass_.body().getOps<StateOp>())) {
      expectNoMissedWrite(state);
      const Alias& alias = aliases_.at(state);
      if (alias.version == 0) continue;
      b_.setLocation(alias.contents.getLoc());
      update(b_(state), b_(alias.contents));
    }
  }

  Pass& pass_;
  Builder& b_;
  const Facts facts_;
  llvm::DenseMap<Value, Alias> aliases_;
  llvm::StringMap<int64_t> samples_;
  // These three are by owner.
  llvm::DenseSet<Value> unsure_;
  llvm::DenseMap<Value, std::vector<PossibleAlias>> possibleAliases_;
  llvm::DenseMap<Value, std::vector<std::vector<PossibleAlias>>> missedWrites_;
};

}  // namespace

void legalizeViews(Pass& pass) { ViewLegalizer(pass).run(); }

}  // namespace lockstep
