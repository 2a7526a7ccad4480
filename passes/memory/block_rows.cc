// Takes the result of a very wide product, such as a language model's logits, a block of rows at a
// time. One ls.loop computes a block, its losses, their gradient and the products that take that,
// so no such tensor is ever whole. The first block stands before the loop and starts its totals, so
// a small batch pays for neither zeros nor additions.
//
// The loop holds the ops that read a wide tensor, and those on the way from one to another.
// Sharding rules say whether they all work row by row. Where they do not, as when the gradient
// depends on the total loss or the logits are an output, the program stays as it is.

#include <bit>
#include "mlir/IR/IRMapping.h"
#include "ops/collectives.h"
#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "ops/mesh.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/precision.h"
#include "ops/reductions.h"
#include "ops/views.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// A product is very wide if its rows are this long, and this many times its operand's.
constexpr int64_t kLeastWidth = 2048;
constexpr int64_t kLeastWidening = 6;
constexpr int64_t kMostBlockElements = int64_t{1} << 28;

// The neighbouring axes that together count the rows.
struct RowAxes {
  int64_t first, count;

  bool operator==(const RowAxes&) const = default;

  // With `merged` in their place.
  Shape replacedIn(Value value, llvm::ArrayRef<Size> merged) const {
    const llvm::ArrayRef<Size> shape = typeOf(value).getShape();
    return llvm::to_vector_of<Size, 4>(
        llvm::concat<const Size>(shape.take_front(first), merged, shape.drop_front(first + count)));
  }
  Shape inBlock(Value value, const Size& rows) const {
    Shape extents(count, 1);
    extents.back() = rows;
    return replacedIn(value, extents);
  }
};

// Where the rows are in an op's operands and results. A result without any combines them.
struct Rowwise {
  llvm::SmallVector<std::optional<RowAxes>> operands, results;
  Reduction reduction = Reduction::Sum;
};

std::optional<Rowwise> followReshape(Operation* op, RowAxes from) {
  const llvm::ArrayRef<Size> before = typeOf(op->getOperand(0)).getShape();
  const llvm::ArrayRef<Size> after = typeOf(op->getResult(0)).getShape();
  for (int64_t first = 0; first < std::ssize(after); ++first) {
    for (int64_t count = 1; first + count <= std::ssize(after); ++count) {
      if (product(after.take_front(first)) == product(before.take_front(from.first)) &&
          product(after.slice(first, count)) == product(before.slice(from.first, from.count)))
        return Rowwise{{from}, {RowAxes{first, count}}};
    }
  }
  return std::nullopt;
}

// Null unless the op can work on a few rows, which one of its operands has there.
std::optional<Rowwise> follow(Operation* op, unsigned operand, RowAxes from) {
  auto shardable = llvm::dyn_cast<Shardable>(op);
  if (!shardable || !mlir::isMemoryEffectFree(op) || op->hasTrait<Communicates>())
    return std::nullopt;
  const ShardingRule rule = shardable.shardingRule().forRows();
  if (rule.regroups) return followReshape(op, from);
  const auto factors = llvm::ArrayRef(rule.operands[operand]).slice(from.first, from.count);
  bool fits = !rule.mask && rule.reduction && *llvm::min_element(factors) >= 0;
  auto locate = [&](llvm::ArrayRef<int64_t> axes) -> std::optional<RowAxes> {
    const auto found = std::ranges::search(axes, factors);
    if (!found.empty()) return RowAxes{found.begin() - axes.begin(), from.count};
    fits &= std::ranges::find_first_of(axes, factors) == axes.end();
    return std::nullopt;
  };
  Rowwise rowwise{llvm::map_to_vector(rule.operands, locate),
                  llvm::map_to_vector(rule.results, locate),
                  rule.reduction.value_or(Reduction::Sum)};
  return fits ? std::optional(rowwise) : std::nullopt;
}

class Blocker {
 public:
  Blocker(Builder& b, Operation* product)
      : b_(b),
        product_(product),
        rows_(typeOf(product->getResult(0)).dim(0)),
        width_(typeOf(product->getResult(0)).dim(1).offset()) {}

  // Null if the program stays as it is.
  LoopOp run(llvm::StringRef name, int64_t block) {
    return survey() && makeRoom() ? write(name, block) : nullptr;
  }

 private:
  bool isWide(Value value) const {
    const auto found = axes_.find(value);
    return found != axes_.end() &&
           product(found->second.replacedIn(value, {})).typical() > width_ / 2;
  }

  void note(Operation* op, const Rowwise& rowwise) {
    rowwise_[op] = rowwise;
    for (auto [result, axes] : llvm::zip(op->getResults(), rowwise.results))
      axes ? void(axes_.try_emplace(result, *axes)) : void(late_.insert(result));
  }

  std::optional<Rowwise> followFromKnown(Operation* op) {
    const auto known = llvm::find_if(op->getOperands(), [&](Value x) { return axes_.contains(x); });
    if (known == op->getOperands().end()) return std::nullopt;
    std::optional<Rowwise> rowwise = follow(op, known.getIndex(), axes_.at(*known));
    for (mlir::OpOperand& operand : op->getOpOperands()) {
      if (!rowwise || late_.contains(operand.get())) return std::nullopt;
      const auto own = axes_.find(operand.get());
      const std::optional<RowAxes>& wanted = rowwise->operands[operand.getOperandNumber()];
      if (own != axes_.end() && wanted != own->second) return std::nullopt;
    }
    return rowwise;
  }

  // Finds the loop's ops. False if an op that reads a wide tensor cannot be one.
  bool survey() {
    const std::optional<Rowwise> first = follow(product_, 0, {0, 1});
    if (!first) return false;
    note(product_, *first);
    llvm::SetVector<Operation*> needed;
    for (Operation* op = product_->getNextNode(); op; op = op->getNextNode()) {
      const auto inputs = inputsOf(op);
      if (llvm::none_of(inputs, [&](Value x) { return depends(x); })) continue;
      const bool readsWide = llvm::any_of(inputs, [&](Value x) { return isWide(x); });
      const std::optional<Rowwise> rowwise =
          readsWide || !llvm::isa<LibraryCall>(op) ? followFromKnown(op) : std::nullopt;
      if (readsWide && !rowwise) return false;
      if (readsWide) needed.insert(op);
      if (rowwise) {
        note(op, *rowwise);
        continue;
      }
      // The parts of a bucket have nothing to do with each other.
      for (const mlir::OpResult result : op->getResults()) {
        if (!llvm::isa<AllReduceOp>(op) || depends(op->getOperand(result.getResultNumber())))
          late_.insert(result);
      }
    }
    for (size_t next = 0; next < needed.size(); ++next) {
      for (const Value operand : needed[next]->getOperands()) {
        if (axes_.contains(operand)) needed.insert(operand.getDefiningOp());
      }
    }
    inside_ = llvm::to_vector(needed);
    llvm::sort(inside_, [](Operation* x, Operation* y) { return x->isBeforeInBlock(y); });
    return !inside_.empty();
  }

  bool depends(Value value) const { return axes_.contains(value) || late_.contains(value); }

  // Leaves the parts that do not wait for the loop in a bucket of their own.
  void splitBucket(AllReduceOp bucket) {
    for (const bool late : {false, true}) {
      llvm::SmallVector<Value> parts, totals;
      llvm::SmallVector<mlir::Attribute> kinds;
      for (auto [part, total, kind] :
           llvm::zip(bucket.getParts(), bucket.getTotals(), bucket.getKinds())) {
        if (depends(part) != late) continue;
        parts.push_back(part);
        totals.push_back(total);
        kinds.push_back(kind);
      }
      if (parts.empty()) continue;
      b_.moveBefore(bucket);
      auto own = b_.make<AllReduceOp>(
          parts, {{"kinds", b_.getArrayAttr(kinds)}, {"over", bucket.getOverAttr()}},
          mlir::ValueRange(parts).getTypes());
      for (auto [total, same] : llvm::zip(totals, own.getTotals())) total.replaceAllUsesWith(same);
      if (late) own->moveBefore(after_);
    }
    bucket.erase();
  }

  // The loop will stand at its last op. What comes before that and needs its results moves after
  // it, and so do the outputs, which keep their order.
  bool makeRoom() {
    after_ = inside_.back()->getNextNode();
    llvm::SmallVector<Operation*> moved;
    for (Operation* op = product_; op != after_; op = op->getNextNode()) {
      if (llvm::isa<SendOp, ReceiveOp, TurnOp>(op)) return false;
      const bool waits = llvm::any_of(inputsOf(op), [&](Value x) { return depends(x); });
      if (llvm::is_contained(inside_, op) || !(waits || llvm::isa<OutputOp>(op))) continue;
      if (llvm::isa<DefinesSize, GuardOp>(op)) return false;
      moved.push_back(op);
    }
    for (Operation* op : moved) {
      auto bucket = llvm::dyn_cast<AllReduceOp>(op);
      bucket ? splitBucket(bucket) : op->moveBefore(after_);
    }
    return true;
  }

  // A total that is rounded to bfloat16 only to be widened again stays as it is. In float16 the
  // rounding is what tells the loss scale of an overflow.
  void skipRounding(const Tensor& total) {
    llvm::SmallVector<Value> rounded;
    for (Operation* user : total.value().getUsers()) {
      if (user->hasTrait<Conversion>() && typeOf(user->getResult(0)).getElement().isBF16())
        rounded.push_back(user->getResult(0));
    }
    const mlir::OpBuilder::InsertionGuard guard(b_);
    for (size_t next = 0; next < rounded.size(); ++next) {
      for (Operation* user : llvm::to_vector(rounded[next].getUsers())) {
        if (llvm::isa<View>(user)) rounded.push_back(user->getResult(0));
        if (!user->hasTrait<Conversion>() || !typeOf(user->getResult(0)).getElement().isF32())
          continue;
        b_.moveBefore(user);
        user->getResult(0).replaceAllUsesWith(viewedLike(b_, rounded[next], total.value()));
      }
    }
  }

  // A result that is used outside, and what one block gives of it.
  struct Part {
    Value whole;
    Tensor value;
    std::optional<RowAxes> axes;
    Reduction reduction;
  };

  llvm::SmallVector<Part> writeBlock(const Size& offset, const Size& count) {
    mlir::IRMapping copies;
    llvm::SmallVector<Part> parts;
    for (Operation* op : inside_) {
      b_.setLocation(op->getLoc());
      const Rowwise& rowwise = rowwise_.at(op);
      llvm::SmallVector<Value> operands;
      for (auto [operand, axes] : llvm::zip(op->getOperands(), rowwise.operands)) {
        operands.push_back(copies.lookupOrDefault(operand));
        if (!axes || copies.contains(operand)) continue;
        const Tensor all = reshape(b_(operand), axes->replacedIn(operand, rows_));
        operands.back() =
            reshape(slice(all, axes->first, offset, count), axes->inBlock(operand, count)).value();
      }
      Operation* copy = b_.clone(*op);
      copy->setOperands(operands);
      for (auto [whole, own, axes] :
           llvm::zip(op->getResults(), copy->getResults(), rowwise.results)) {
        if (axes) own.setType(typeOf(whole).with(axes->inBlock(whole, count)));
        copies.map(whole, own);
        if (llvm::all_of(whole.getUsers(),
                         [&](Operation* user) { return llvm::is_contained(inside_, user); }))
          continue;
        parts.push_back({whole,
                         axes ? reshape(b_(own), axes->replacedIn(whole, count)) : widened(b_(own)),
                         axes, rowwise.reduction});
      }
    }
    return parts;
  }

  LoopOp write(llvm::StringRef name, int64_t block) {
    b_.moveAfter(inside_.back());
    const Size first = min(rows_, Size(block));
    llvm::SmallVector<Part> firsts = writeBlock(0, first);
    for (Part& part : firsts) {
      if (part.axes) part.value = pad(part.value, part.axes->first, 0, rows_);
    }
    b_.setLocation(product_->getLoc());
    LoopBuilder loop(b_, name, rows_ - first, block);
    const Size offset = first + loop.offset();
    const llvm::SmallVector<Part> parts = writeBlock(offset, loop.count());
    for (auto [initial, part] : llvm::zip(firsts, parts)) {
      loop.carry(initial.value, [&](const Tensor& all) {
        return part.axes ? put(all, part.value, part.axes->first, offset)
                         : combine(part.reduction, all, part.value);
      });
    }
    LoopOp made = loop.finish();
    for (auto [part, result] : llvm::zip(parts, made.getResults())) {
      const Tensor all = reshape(b_(result), typeOf(part.whole).getShape());
      Value(part.whole)
          .replaceUsesWithIf(
              cast(all, typeOf(part.whole).getElement()).value(),
              [&](mlir::OpOperand& use) { return !llvm::is_contained(inside_, use.getOwner()); });
      if (all.element() != typeOf(part.whole).getElement()) skipRounding(all);
    }
    for (Operation* op : llvm::reverse(inside_)) op->erase();
    return made;
  }

  Builder& b_;
  Operation* const product_;
  const Size rows_;
  const int64_t width_;
  llvm::DenseMap<Value, RowAxes> axes_;  // of what a round could compute
  llvm::DenseSet<Value> late_;           // what exists only after the loop
  llvm::DenseMap<Operation*, Rowwise> rowwise_;
  llvm::SmallVector<Operation*> inside_;
  Operation* after_ = nullptr;
};

// How many of its rows to take at once, or 0 for all.
int64_t blockFor(Operation* op, int64_t most) {
  if (!llvm::isa<LibraryCall>(op) || op->getNumResults() != 1) return 0;
  const TensorType result = typeOf(op->getResult(0));
  const TensorType operand = typeOf(op->getOperand(0));
  if (result.rank() != 2 || operand.rank() != 2) return 0;
  const int64_t width = result.dim(1).constant().value_or(0);
  if (width < kLeastWidth || width / kLeastWidening < operand.dim(1).constant().value_or(width))
    return 0;
  const int64_t block =
      std::clamp<int64_t>(std::bit_floor<uint64_t>(kMostBlockElements / width), 1, most);
  return min(result.dim(0), Size(block)) == result.dim(0) ? 0 : block;
}

void blockAll(Pass& pass, mlir::Block& body, llvm::DenseSet<Operation*>& made) {
  const int64_t most = pass.recipe.describeTarget().wideRowBlock;
  for (Operation* op = &body.front(); op; op = op->getNextNode()) {
    for (mlir::Block* inner : bodiesOf(op)) {
      if (!made.contains(op)) blockAll(pass, *inner, made);
    }
    Operation* before = op->getPrevNode();
    const int64_t block = before ? blockFor(op, most) : 0;
    if (block == 0) continue;
    LoopOp loop = Blocker(pass.b, op).run("block" + std::to_string(made.size()), block);
    if (!loop) continue;
    made.insert(loop);
    op = before;
  }
}

}  // namespace

void blockRows(Pass& pass) {
  if (pass.body().empty()) return;
  llvm::DenseSet<Operation*> made;
  blockAll(pass, pass.body(), made);
  if (!made.empty()) simplify(pass);
}

}  // namespace lockstep
