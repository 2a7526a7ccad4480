// The conversation between an op's shape rule and whoever asks: the Builder that needs a result
// type, the verifier, or the pass that collects what must hold at run time.

#ifndef OPS_CORE_SHAPE_INFERENCE_H_
#define OPS_CORE_SHAPE_INFERENCE_H_

#include <stdexcept>
#include <string>
#include <vector>

#include "llvm/ADT/Twine.h"
#include "mlir/IR/Operation.h"
#include "ops/core/dialect.h"

namespace lockstep {

// Something is wrong with the user's program at the op being read, built or rewritten. Thrown only
// within the compiler, and turned into a diagnostic at that op's location.
class ProgramError : public std::runtime_error {
 public:
  explicit ProgramError(const llvm::Twine& message, const llvm::Twine& remedy = "")
      : std::runtime_error(message.str()), remedy_(remedy.str()) {}

  // Reports the error, with the remedy as a note.
  mlir::LogicalResult reportAt(mlir::Location location) const;

 private:
  std::runtime_error remedy_;  // unlike a string, it is copied without throwing
};

// Throws a ProgramError unless `holds`.
inline void expect(bool holds, const llvm::Twine& message) {
  if (!holds) throw ProgramError(message);
}

// As PyTorch names it, such as "float32".
std::string nameOf(mlir::Type element);

class ShapeInference {
 public:
  struct Requirement {
    Condition condition;
    std::string reason;
  };

  // Runs the rule of `op`. Throws a ProgramError if it cannot hold for any sizes.
  explicit ShapeInference(mlir::Operation* op);

  llvm::ArrayRef<mlir::Type> results() const { return results_; }
  llvm::ArrayRef<Requirement> requirements() const { return requirements_; }

  // For the rules:
  TensorType operand(unsigned index = 0) const { return typeOf(op_->getOperand(index)); }
  // The result's type as written, where operands and attributes do not determine it.
  TensorType declared() const { return typeOf(op_->getResult(0)); }
  void result(TensorType type) { results_.push_back(type); }
  // Checks the shape, which must not be negative.
  void result(mlir::Type element, llvm::ArrayRef<Size> shape);

  using Reason = llvm::function_ref<std::string()>;
  void require(const Condition& condition, Reason reason);
  // Requires two sizes to be equal, and returns the simpler.
  Size same(const Size& a, const Size& b, Reason reason);
  Shape same(llvm::ArrayRef<Size> a, llvm::ArrayRef<Size> b, Reason reason);
  // NumPy's rule. Only a literal 1 broadcasts: a symbol keeps the meaning it had at export.
  Shape broadcast(llvm::ArrayRef<Size> a, llvm::ArrayRef<Size> b);

  void expectAxis(int64_t axis, int64_t rank) const;
  // Ascending, distinct and in range.
  void expectAxes(llvm::ArrayRef<int64_t> axes, int64_t rank) const;
  void expectSameElements(unsigned first, unsigned second) const;

 private:
  mlir::Operation* op_;
  llvm::SmallVector<mlir::Type, 1> results_;
  std::vector<Requirement> requirements_;
};

mlir::LogicalResult verifyShapes(mlir::Operation* op);

}  // namespace lockstep

#endif  // OPS_CORE_SHAPE_INFERENCE_H_
