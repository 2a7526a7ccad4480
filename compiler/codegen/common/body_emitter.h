// What every back end does alike with the body of a kernel.func: its arithmetic and its sequential
// loops. A back end adds memory, reductions, and the way from its threads to the grid's indices.

#ifndef COMPILER_CODEGEN_COMMON_BODY_EMITTER_H_
#define COMPILER_CODEGEN_COMMON_BODY_EMITTER_H_

#include "compiler/codegen/common/loop_nest.h"
#include "ops/core/scalars.h"
#include "ops/fusion.h"
#include "ops/kernel/kernel.h"

namespace lockstep {

// How many of the accesses in a kernel's loops are consecutive along which index.
struct AccessSurvey {
  explicit AccessSurvey(kernel::FuncOp kernel);

  int alongGrid = 0;  // the grid's last
  int alongRow = 0;   // the last of the access's own loop
  bool hasLoops = false;
  bool hasRows = false;  // a reduction with an index
  bool ordered = false;  // a sequential loop
  // Lanes on the grid share their loops, so no loop's length may depend on the lane.
  bool gridFits = false;
};

bool isConsecutive(const Size& address, llvm::ArrayRef<Size> indices);

// `size`, which is in terms of a kernel's `parameters`, at their `values`.
Size atValues(const Size& size, llvm::ArrayRef<Size> parameters, llvm::ArrayRef<Size> values);

class BodyEmitter {
 public:
  using Values = LoopNest::Values;

  // With `vectorized`, what loops carry has `lanes` lanes.
  BodyEmitter(kernel::FuncOp kernel, mlir::Block* entry, int64_t lanes, bool vectorized);
  virtual ~BodyEmitter() = default;

 protected:
  virtual Placed emitLoad(kernel::LoadOp op) = 0;
  virtual void emitStore(kernel::StoreOp op) = 0;
  virtual void emitCheck(kernel::CheckOp op) = 0;
  virtual void emitReduce(kernel::ReduceOp op) = 0;
  virtual void emitLoop(kernel::LoopOp op);

  // Returns what the ops yield.
  llvm::SmallVector<Placed> emitOps(llvm::iterator_range<mlir::Block::iterator> ops);
  llvm::SmallVector<Placed> emitBody(mlir::Operation* parent) {
    return emitOps(parent->getRegion(0).front());
  }

  // Plain loops over the indices of a kernel.reduce or kernel.loop, from number `axis` to `end`.
  Values emitLoops(mlir::Operation* op, size_t axis, size_t end, mlir::ValueRange initial,
                   llvm::function_ref<Values(mlir::ValueRange)> body);

  // Calls `loop` for consecutive parts of [begin, end), which it goes through in steps of `stride`.
  // A reduction's floats are summed a run at a time, and so are the runs' sums, so that rounding
  // does not grow with the length. `end` is at most `extent`, and a step adds up `terms` values.
  struct Range {
    Placed begin, end;
    Size extent;
    int64_t stride = 1;
    int64_t terms = 1;
  };
  using RangeLoop = llvm::function_ref<Values(const Placed&, const Placed&, mlir::ValueRange)>;
  Values inRuns(mlir::Operation* op, const Range& range, mlir::ValueRange initial, RangeLoop loop);

  // Defines the indices, the last of which moves fastest, from a position among them.
  void defineIndices(llvm::ArrayRef<Size> indices, llvm::ArrayRef<Size> extents, Placed position,
                     llvm::function_ref<void(const Placed&)> defineLast);

  Placed evaluate(const Size& size) { return nest_.evaluate(size, facts_); }
  // Null if the op has no condition.
  Placed validity(mlir::Operation* op);
  mlir::Value carry(const Placed& x) { return vectorized_ ? nest_.splat(x).value : x.value; }

  // For the results of a reduction.
  Values identities(kernel::ReduceOp op);
  mlir::Value combine(kernel::ReduceOp op, size_t result, mlir::Value a, mlir::Value b);
  mlir::Value combineLanes(kernel::ReduceOp op, size_t result, mlir::Value vector);

  kernel::FuncOp kernel_;
  const mlir::Location location_;
  LoopNest nest_;
  Facts facts_;
  llvm::DenseMap<mlir::Value, Placed> values_;

 private:
  // Cuts the range by the last of `runs`, and each part by the others.
  Values inRuns(kernel::ReduceOp op, llvm::ArrayRef<int64_t> runs, const Placed& begin,
                const Placed& end, mlir::ValueRange initial, RangeLoop loop);
  llvm::SmallVector<Placed> operandsOf(mlir::Operation* op);
  Placed emitValue(mlir::Operation* op);

  const bool vectorized_;
};

}  // namespace lockstep

#endif  // COMPILER_CODEGEN_COMMON_BODY_EMITTER_H_
