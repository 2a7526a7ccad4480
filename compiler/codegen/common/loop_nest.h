// Emits code into a nest of loops, each op in the outermost loop in which its operands are known,
// and as a scalar unless one of them differs among the lanes of the vector loop.

#ifndef COMPILER_CODEGEN_COMMON_LOOP_NEST_H_
#define COMPILER_CODEGEN_COMMON_LOOP_NEST_H_

#include "llvm/ADT/StringMap.h"
#include "mlir/IR/Builders.h"
#include "ops/size/facts.h"

namespace lockstep {

// A value, and how many loops enclose it.
struct Placed {
  mlir::Value value;
  size_t depth = 0;

  explicit operator bool() const { return value != nullptr; }
  bool isVector() const { return llvm::isa<mlir::VectorType>(value.getType()); }
};

class LoopNest {
 public:
  using Values = llvm::SmallVector<mlir::Value>;

  LoopNest(mlir::Block* entry, mlir::Location location, int64_t lanes);

  int64_t lanes() const { return lanes_; }
  mlir::Location location() const { return location_; }
  size_t depth() const { return loops_.size(); }
  // Inserts at the end of what has been emitted at that depth.
  mlir::OpBuilder at(size_t depth) const;
  mlir::OpBuilder here() const { return at(depth()); }

  // Calls `emit` where all of `operands` are known. They are made vectors if one of them is.
  Placed hoisted(llvm::ArrayRef<Placed> operands,
                 llvm::function_ref<mlir::Value(mlir::OpBuilder&, mlir::ValueRange)> emit);
  template <typename Op, typename... Attributes>
  Placed make(llvm::ArrayRef<Placed> operands, Attributes... attributes);

  Placed constant(mlir::TypedAttr value);
  Placed integer(int64_t value);
  // 0, 1, 2, ... in the lanes.
  Placed laneNumbers(mlir::Type type);
  Placed splat(const Placed& x);
  // Either may be null, which is "true".
  Placed both(const Placed& a, const Placed& b);
  // So may `valid`.
  Placed zeroUnless(const Placed& valid, const Placed& value);

  // Symbols and Sizes. The symbol of the vector loop stands for `first`, `first` + 1, ..., where
  // `first` is a multiple of the lanes.
  void define(const Size& symbol, const Placed& value);
  void defineLanes(const Size& symbol, const Placed& first);
  Placed evaluate(const Size& size, const Facts& facts);
  Placed evaluate(const Condition& condition, const Facts& facts);
  // The first lane's value, if the lanes' values are consecutive. Otherwise null.
  Placed consecutiveFrom(const Size& size, const Facts& facts);

  // A loop at the current depth. Returns what the body last returned.
  Values loop(const Placed& begin, const Placed& end, int64_t step, mlir::ValueRange initial,
              llvm::function_ref<Values(const Placed&, mlir::ValueRange)> body);

  // Runs `body` only if the scalar `condition` holds. It counts as a loop.
  void when(const Placed& condition, llvm::function_ref<void()> body);

 private:
  Placed evaluate(const Atom& atom, const Facts& facts);
  Placed sharedByLanes(const Condition& condition, const Facts& facts);

  mlir::Block* entry_;
  mlir::Location location_;
  int64_t lanes_;
  llvm::SmallVector<mlir::Operation*> loops_;
  llvm::StringMap<Placed> symbols_;
  llvm::DenseMap<mlir::Attribute, Placed> constants_;
  Size laneSymbol_;
  Placed firstLane_;
};

template <typename Op, typename... Attributes>
Placed LoopNest::make(llvm::ArrayRef<Placed> operands, Attributes... attributes) {
  return hoisted(operands, [&](mlir::OpBuilder& b, mlir::ValueRange x) {
    return b.create<Op>(location_, attributes..., x[0], x[1]);
  });
}

}  // namespace lockstep

#endif  // COMPILER_CODEGEN_COMMON_LOOP_NEST_H_
