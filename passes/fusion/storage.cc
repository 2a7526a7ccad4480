#include "passes/fusion/storage.h"

#include "llvm/ADT/SetVector.h"
#include "ops/collectives.h"
#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "ops/views.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

constexpr int64_t kCheap = 14;
// A division. Less than this may be repeated for every element that a broadcast reaches.
constexpr int64_t kSlight = 8;
// An activation function, which takes about as long as writing a tensor and reading it back.
constexpr int64_t kAffordable = 28;
// Within this many ops, two uses may well be in one kernel.
constexpr int64_t kNearby = 24;
// Bounds the size of one kernel's code, and the depth of every walk over it.
constexpr int64_t kMostInlined = 400;
// Each reshape in a chain of views may double the length of an address.
constexpr int kMostReshapes = 6;
constexpr int64_t kOften = 8;

class StorageChooser {
 public:
  explicit StorageChooser(Pass& pass) : pass_(pass) {}

  llvm::DenseSet<Value> run() && {
    cutLongViews();
    for (Operation* op : pass_.ops()) {
      if (llvm::isa<View>(op)) continue;
      for (mlir::OpOperand& operand : op->getOpOperands()) {
        const bool updated =
            op->hasTrait<UpdatesOperands>() && operand.getOperandNumber() < op->getNumResults();
        if (updated || !isFusible(op)) provide(operand);
        if (op->hasTrait<Pointwise>()) straighten(operand);
      }
      // What was made in a body cannot be read after it.
      if (llvm::isa<YieldOp>(op)) {
        copies_.clear();
        tables_.clear();
      }
    }
    const std::vector<Operation*> ops = pass_.ops();
    for (auto [place, op] : llvm::enumerate(ops)) places_[op] = static_cast<int64_t>(place);
    for (Operation* op : ops) {
      if (llvm::isa<View>(op)) continue;
      for (mlir::Block* body : bodiesOf(op)) stored_.insert_range(body->getArguments());
      if (llvm::isa<Elemental>(op) && !op->hasTrait<ComputedOnce>()) {
        consider(llvm::cast<Elemental>(op));
      } else {
        stored_.insert_range(op->getResults());
      }
    }
    return std::move(stored_);
  }

 private:
  // What computing one element from stored tensors takes.
  struct Work {
    int64_t cost = 0;
    llvm::SmallSetVector<Value, 2> fullReads;
    bool readsGathered = false;  // a sharded weight, which must not stay whole for a later reader
  };

  void cutLongViews() {
    llvm::DenseMap<Value, int> reshapes;
    for (View view : opsIn<View>(pass_.body())) {
      const int own = view.regroupsAxes() ? 1 : 0;
      int below = reshapes.lookup(view->getOperand(0));
      if (below + own > kMostReshapes) {
        pass_.b.moveBefore(view);
        view->setOperand(0, copy(pass_.b(view->getOperand(0))).value());
        stored_.insert(view->getOperand(0));
        below = 0;
      }
      reshapes[view->getResult(0)] = below + own;
    }
  }

  static bool isReadable(mlir::OpOperand& operand) {
    Operation* user = operand.getOwner();
    const Value value = operand.get();
    const Value base = baseOf(value);
    if (isGenerated(base)) return false;
    // A state may have changed by the time that these read it.
    if (llvm::isa<UpdateOp, OutputOp>(user) && base.getDefiningOp<StateOp>()) {
      return operand.getOperandNumber() + 1 < user->getNumOperands();
    }
    if (llvm::isa<YieldOp>(user)) {
      const size_t number = operand.getOperandNumber();
      // So may an argument of the body, unless it goes on as it is.
      if (producerOf(base) == user->getParentOp())
        return number < carriesOf(user->getParentOp()) &&
               value == user->getBlock()->getArgument(number);
      // A kernel writes a tensor to two places at less cost than that of a copy after it.
      if (isFusible(producerOf(base)) &&
          llvm::is_contained(user->getOperands().take_front(number), value))
        return false;
    }
    // A kernel that changes a tensor in place may also read it, through another operand.
    if (isFusible(user) && !(value == base && value.hasOneUse())) return false;
    if (isDense(value)) return true;
    auto library = llvm::dyn_cast<LibraryCall>(user);
    const std::optional<Strided> strided = library ? stridesOf(value) : std::nullopt;
    return strided &&
           library.acceptsStrides(operand.getOperandNumber(), strided->offset, strided->strides);
  }

  void provide(mlir::OpOperand& operand) {
    Builder& b = pass_.b;
    b.moveBefore(operand.getOwner());
    const Value value = operand.get();
    // A matrix and its transpose, as in a product and its gradient, can share one copy.
    auto transposed = value.getDefiningOp<View>();
    if (!isReadable(operand) && transposed && transposed.permutesAxes() &&
        llvm::isa<LibraryCall>(operand.getOwner()) && copies_.contains(transposed->getOperand(0))) {
      operand.set(viewOn(b, transposed, copies_.at(transposed->getOperand(0))));
    }
    if (!isReadable(operand)) {
      Operation* user = operand.getOwner();
      const bool shareable = !isGenerated(value) && !isFusible(user) && !llvm::isa<YieldOp>(user);
      Value made = shareable ? copies_.lookup(value) : Value();
      // What is the same in every trip is copied once.
      Operation* loop = shareable && !made ? invariantIn(value, user) : nullptr;
      if (loop) b.setInsertionPoint(loop);
      if (!made) made = copy(b(loop ? outsideOf(b, value, loop) : value)).value();
      if (shareable) copies_[value] = made;
      operand.set(made);
    }
    stored_.insert(baseOf(operand.get()));
  }

  // A small tensor that is broadcast over a large one is read very often. If a run of the large one
  // would not read a run of it, as with a transposed table or a group's statistic, it is first
  // copied into a form that does.
  void straighten(mlir::OpOperand& operand) {
    const Value base = baseOf(operand.get());
    if (base == operand.get() || isGenerated(base)) return;
    const std::optional<Strided> strided = stridesOf(operand.get());
    if (!strided) return;
    const Shape shape(typeOf(operand.get()).getShape());
    Axes moving;
    for (const auto [axis, extent] : llvm::enumerate(shape)) {
      if (extent != 1) moving.push_back(static_cast<int64_t>(axis));
    }
    if (moving.size() < 2) return;
    const int64_t last = moving.pop_back_val();
    const bool isShort = shape[last].constant().value_or(kShortRun) < kShortRun;
    if (strided->strides[last] == 1 ||
        (strided->strides[last] == 0 && (!isShort || strided->strides[moving.back()] == 0)))
      return;

    Builder& b = pass_.b;
    Shape small = shape;
    int64_t repeats = 1;
    for (const int64_t axis : moving) {
      if (strided->strides[axis] != 0) continue;
      small[axis] = 1;
      repeats *= std::min(shape[axis].constant().value_or(kOften), kOften);
    }
    if (repeats < kOften) return;
    b.moveBefore(operand.getOwner());
    Shape key = small;
    key.append(strided->strides);
    key.push_back(strided->offset);
    Value& table = tables_[{base, ShapeAttr::get(b.getContext(), key)}];
    if (!table) {
      Tensor part = b(operand.get());
      for (const int64_t axis : moving) {
        if (small[axis] == 1) part = slice(part, axis, 0, 1);
      }
      stored_.insert(table = copy(part).value());
    }
    operand.set(broadcastTo(b(table), shape).value());
  }

  // Whether the elements of `value` are wanted by several ops, or several times by one.
  static bool isReused(Value value, Operation*& onlyUser) {
    return llvm::any_of(value.getUsers(), [&](Operation* user) {
      if (llvm::isa<ScanOp, WhileOp>(value.getParentBlock()->findAncestorOpInBlock(*user)))
        return true;
      if (auto view = llvm::dyn_cast<View>(user)) {
        if (view->use_empty()) return false;
        return view.repeatsElements() || isReused(view->getResult(0), onlyUser);
      }
      auto elemental = llvm::dyn_cast<Elemental>(user);
      if (llvm::isa<Sequential>(user) || (elemental && elemental.readsPerElement() > 1))
        return true;
      Operation* earlier = std::exchange(onlyUser, user);
      return earlier && earlier != user;
    });
  }

  // Whether it is only cut into parts that share no element and are each wanted once, as the gates
  // of a recurrent cell are.
  static bool isOnlyCutUp(Value value) {
    llvm::SmallVector<std::pair<Shape, Shape>, 4> corners;
    auto before = [](const auto& x, const auto& y) {
      return llvm::any_of(llvm::zip(x.second, y.first), [](const auto& ends) {
        return (std::get<1>(ends) - std::get<0>(ends)).constant().value_or(0) > 0;
      });
    };
    for (Operation* user : value.getUsers()) {
      auto part = llvm::dyn_cast<View>(user);
      Operation* onlyUser = nullptr;
      if (!part || !part.dropsElements() || part.repeatsElements() ||
          part->getBlock() != value.getParentBlock() || isReused(part->getResult(0), onlyUser))
        return false;
      Shape last(typeOf(part->getResult(0)).getShape());
      for (Size& extent : last) extent = extent - 1;
      const std::pair own(part.sourceIndex(Shape(last.size(), 0)), part.sourceIndex(last));
      if (!llvm::all_of(corners, [&](const auto& x) { return before(x, own) || before(own, x); }))
        return false;
      corners.push_back(own);
    }
    return true;
  }

  static bool isBroadcast(Value value) {
    return llvm::any_of(value.getUsers(), [](Operation* user) {
      auto view = llvm::dyn_cast<View>(user);
      return view && !view->use_empty() &&
             ((view.addsAxes() && view.repeatsElements()) || isBroadcast(view->getResult(0)));
    });
  }

  // Such a value is asked for all over the pad's result.
  static bool isPadded(Value value) {
    return llvm::any_of(value.getUsers(), [](Operation* user) {
      auto elemental = llvm::dyn_cast<Elemental>(user);
      return llvm::isa<View>(user) ? isPadded(user->getResult(0))
                                   : elemental && elemental.padsOperand();
    });
  }

  // Where the value is last read, itself or through views and such trifles as adding a bias.
  int64_t lastUse(Value value, int depth = 0) const {
    constexpr int kDeepest = 10;
    int64_t last = 0;
    for (Operation* user : value.getUsers()) {
      last = std::max(last, places_.lookup(user));
      const bool trifling =
          user->hasTrait<Pointwise>() && llvm::cast<Elemental>(user).elementCost() <= 2 &&
          llvm::all_of(user->getOperands(), [&](Value x) {
            return x == value || typeOf(baseOf(x)).elements() != typeOf(x).elements() ||
                   isGenerated(x);
          });
      if (depth < kDeepest && (trifling || llvm::isa<View>(user)) &&
          !stored_.contains(user->getResult(0)))
        last = std::max(last, lastUse(user->getResult(0), depth + 1));
    }
    return last;
  }

  // Whether the backward pass had better compute the value again, from a tensor that it reads
  // anyway.
  bool isWorthRepeating(Value value, const Work& work) const {
    constexpr int kMostUses = 3;
    if (work.cost > kAffordable || work.fullReads.size() != 1 || work.readsGathered ||
        !value.getDefiningOp()->hasTrait<Pointwise>())
      return false;
    const llvm::SmallPtrSet<Operation*, 4> users(llvm::from_range, value.getUsers());
    if (users.size() > kMostUses ||
        !llvm::all_of(users, [](Operation* user) { return user->hasTrait<Pointwise>(); }))
      return false;
    const int64_t last = lastUse(value);
    return last - places_.at(value.getDefiningOp()) > kNearby &&
           last - lastUse(work.fullReads[0]) <= kNearby / 2;
  }

  void consider(Elemental op) {
    const Value result = op->getResult(0);
    if (stored_.contains(result)) return;
    Work work{.cost = isGenerated(result) ? 0 : op.elementCost()};
    for (Value operand : llvm::SmallSetVector<Value, 4>(llvm::from_range, op->getOperands())) {
      const Value base = baseOf(operand);
      bool repeated = false;
      bool onlyReader = base.hasOneUse();
      for (; operand != base; operand = operand.getDefiningOp()->getOperand(0)) {
        repeated |= operand.getDefiningOp<View>().repeatsElements();
        onlyReader &= operand.hasOneUse();
      }
      const Work own = stored_.contains(base) ? Work{1, {llvm::from_range, llvm::ArrayRef(base)}}
                                              : work_.lookup(base);
      if (onlyReader) work_.erase(base);
      auto gather = base.getDefiningOp<AllGatherOp>();
      work.readsGathered |= own.readsGathered || (gather && gather.getEven());
      // What is the same for a whole tensor is computed once, outside the loops.
      if (!repeated || typeOf(base).elements() != 1) work.cost += own.cost;
      if (!repeated) work.fullReads.insert_range(own.fullReads);
    }
    Operation* onlyUser = nullptr;
    const bool spread =
        work.cost >= kSlight && typeOf(result).elements() != 1 && isBroadcast(result);
    const bool cheap =
        work.cost <= kCheap && work.fullReads.size() <= 1 && !work.readsGathered && !spread;
    const bool passedOn = !cheap && work.cost <= kCheap && !work.readsGathered && !spread &&
                          isOnlyCutUp(result) && lastUse(result) - places_.at(op) <= kNearby;
    const bool crowded =
        typeOf(result).elements() != 1 && op->hasTrait<Addition>() &&
        work.fullReads.size() >= (isPadded(result) ? kMostStreams / 2 : kMostStreams);
    if (work.cost > kMostInlined || crowded ||
        (!cheap && !passedOn && isReused(result, onlyUser) && !isWorthRepeating(result, work))) {
      store(result);
    } else {
      work_[result] = std::move(work);
    }
  }

  // A half-precision tensor is stored before it is widened, in half the memory.
  void store(Value value) {
    Operation* op = value.getDefiningOp();
    const Value narrow = op->hasTrait<Conversion>() ? op->getOperand(0) : Value();
    if (!narrow || !isHalf(typeOf(narrow).getElement()) || !isDense(narrow) ||
        stored_.contains(baseOf(narrow))) {
      stored_.insert(value);
      return;
    }
    stored_.insert(baseOf(narrow));
    consider(llvm::cast<Elemental>(op));
  }

  Pass& pass_;
  llvm::DenseSet<Value> stored_;
  llvm::DenseMap<Value, Work> work_;  // of what is not stored, while an op may yet ask
  llvm::DenseMap<Operation*, int64_t> places_;
  llvm::DenseMap<Value, Value> copies_;
  // By the tensor that they copy, and their shape, strides and offset in it.
  llvm::DenseMap<std::pair<Value, mlir::Attribute>, Value> tables_;
};

}  // namespace

bool isFusible(Operation* op) { return llvm::isa<Elemental, Sequential, Reduces>(op); }

bool isGenerated(Value value) {
  auto op = baseOf(value).getDefiningOp<Elemental>();
  return op && op->getNumOperands() == 0;
}

llvm::DenseSet<Value> chooseStorage(Pass& pass) { return StorageChooser(pass).run(); }

}  // namespace lockstep
