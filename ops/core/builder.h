// Writing graphs as arithmetic: `sum(x * w + 1.0, {0})`.
//
// A Builder has a place in the IR and a source location, which every op that it makes inherits. A
// Tensor is a value together with a Builder. The op families declare the functions on Tensors; they
// infer result types, and throw a ProgramError for operands that cannot work.

#ifndef OPS_CORE_BUILDER_H_
#define OPS_CORE_BUILDER_H_

#include <variant>

#include "mlir/IR/Builders.h"
#include "ops/core/dialect.h"
#include "ops/core/shape_inference.h"

namespace lockstep {

class Builder;

class Tensor {
 public:
  Tensor() = default;
  Tensor(Builder& builder, mlir::Value value) : builder_(&builder), value_(value) {}

  explicit operator bool() const { return value_ != nullptr; }
  Builder& builder() const { return *builder_; }
  mlir::Value value() const { return value_; }

  TensorType type() const { return typeOf(value_); }
  mlir::Type element() const { return type().getElement(); }
  llvm::ArrayRef<Size> shape() const { return type().getShape(); }
  int64_t rank() const { return type().rank(); }
  Size elements() const { return type().elements(); }
  // `axis` counted from the front; a negative one counts from the back. Checked.
  int64_t axis(int64_t axis) const;
  Size dim(int64_t which) const { return shape()[axis(which)]; }

 private:
  Builder* builder_ = nullptr;
  mlir::Value value_;
};

// Redirects the uses of the op's results, and erases it.
void replace(mlir::Operation* op, llvm::ArrayRef<Tensor> results);

// An attribute of an op to be made. A null Attribute is left out.
struct Field {
  llvm::StringRef name;
  std::variant<int64_t, llvm::StringRef, Size, Shape, Condition, llvm::ArrayRef<int64_t>,
               mlir::Attribute>
      value;
};
llvm::SmallVector<mlir::NamedAttribute> attributes(mlir::MLIRContext* context,
                                                   llvm::ArrayRef<Field> fields);

// Throws a ProgramError if there is no such type.
TensorType checkedType(mlir::Type element, llvm::ArrayRef<Size> shape);

class Builder : public mlir::OpBuilder {
 public:
  // The importer leaves broadcasts implicit, as the user wrote them; passes spell them out.
  enum class Broadcasts : uint8_t { Implicit, Explicit };

  explicit Builder(mlir::MLIRContext* context, Broadcasts broadcasts = Broadcasts::Explicit)
      : OpBuilder(context), location_(getUnknownLoc()), broadcasts_(broadcasts) {}
  // Tensors point at their Builder.
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Broadcasts broadcasts() const { return broadcasts_; }
  mlir::Location location() const { return location_; }
  void setLocation(mlir::Location location) { location_ = location; }
  // Continues just before or after `op`, with its location.
  void moveBefore(mlir::Operation* op);
  void moveAfter(mlir::Operation* op);

  Tensor operator()(mlir::Value value) { return {*this, value}; }
  mlir::Attribute flag(bool set) { return set ? getUnitAttr() : nullptr; }

  // Makes an op. Its shape rule, if it has one, completes or replaces the `declared` types.
  mlir::Operation* make(llvm::StringRef name, mlir::ValueRange operands,
                        llvm::ArrayRef<mlir::NamedAttribute> attributes, mlir::TypeRange declared);
  template <typename Op>
  Op make(mlir::ValueRange operands, llvm::ArrayRef<Field> fields, mlir::TypeRange declared) {
    return llvm::cast<Op>(
        make(Op::getOperationName(), operands, attributes(context, fields), declared));
  }
  // The same for an op with one result.
  Tensor apply(llvm::StringRef name, llvm::ArrayRef<Tensor> operands, llvm::ArrayRef<Field> fields,
               TensorType declared);
  template <typename Op>
  Tensor apply(llvm::ArrayRef<Tensor> operands, llvm::ArrayRef<Field> fields = {},
               TensorType declared = {}) {
    return apply(Op::getOperationName(), operands, fields, declared);
  }

 private:
  mlir::Location location_;
  Broadcasts broadcasts_;
};

}  // namespace lockstep

#endif  // OPS_CORE_BUILDER_H_
