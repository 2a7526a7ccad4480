// What the importer tells `autocast`; see precision.td.

#ifndef OPS_PRECISION_H_
#define OPS_PRECISION_H_

#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/precision.h.inc"

namespace lockstep {

void addPrecisionOps(GraphDialect& dialect);

Tensor castLike(const Tensor& x, const Tensor& like);

// Marks an op from inside torch.autocast(enabled=False), until `autocast` has run.
inline constexpr llvm::StringLiteral kFloat32Attribute = "float32";
inline bool keepsFloat32(mlir::Operation* op) { return op->hasAttr(kFloat32Attribute); }

// If `active`, gives that mark to those of the ops made during its life that autocast might round.
class Float32Scope {
 public:
  Float32Scope(Builder& b, bool active);
  Float32Scope(const Float32Scope&) = delete;
  Float32Scope& operator=(const Float32Scope&) = delete;
  ~Float32Scope();

 private:
  Builder& b_;
  const bool active_;
  mlir::Operation* before_;  // null at the start of the block
};

}  // namespace lockstep

#endif  // OPS_PRECISION_H_
