// What an op uses to write its part of a kernel: scalar code, at symbolic indices.
//
// The code is the same for every back end. Which index becomes a vector lane or a GPU thread is
// decided later.

#ifndef OPS_CORE_EMITTER_H_
#define OPS_CORE_EMITTER_H_

#include "mlir/IR/Builders.h"
#include "ops/core/dialect.h"

namespace lockstep {

class Emitter {
 public:
  using Index = llvm::ArrayRef<Size>;
  using Values = llvm::SmallVector<mlir::Value, 2>;

  virtual ~Emitter() = default;

  // Makes an op of the arith or math dialect.
  template <typename Op, typename... Arguments>
  mlir::Value make(Arguments&&... arguments) {
    return builder().create<Op>(location(), std::forward<Arguments>(arguments)...);
  }
  virtual mlir::OpBuilder& builder() = 0;
  virtual mlir::Location location() = 0;

  // An element of an operand, which is loaded or computed on the spot.
  virtual mlir::Value element(mlir::Value tensor, Index index) = 0;
  // The same where `valid` holds, and 0 elsewhere. There `index` may be out of range.
  virtual mlir::Value elementOrZero(mlir::Value tensor, Index index, const Condition& valid) = 0;
  // A Size as an i64, and a computed i64 as a Size.
  virtual mlir::Value valueOf(const Size& size) = 0;
  virtual Size sizeOf(mlir::Value value) = 0;
  // Reports `value` as the fault of the op being emitted, unless `valid` holds.
  virtual void check(const Condition& valid, mlir::Value value) = 0;

  // For Sequential ops. `parallel` comes first and once, and returns an index for each extent.
  virtual Shape parallel(Index extents) = 0;
  // Runs `body` for each index in row-major order, passing it what it returned the time before.
  virtual void inOrder(Index extents, mlir::ValueRange initial,
                       llvm::function_ref<Values(Index, mlir::ValueRange)> body) = 0;
  virtual mlir::Value loadResult(Index index, const Condition& valid) = 0;
  virtual void storeResult(Index index, const Condition& valid, mlir::Value value) = 0;
};

// 0 <= index < extent.
inline Condition inRange(const Size& index, const Size& extent) {
  return allOf({lessEqual(0, index), less(index, extent)});
}

}  // namespace lockstep

#endif  // OPS_CORE_EMITTER_H_
