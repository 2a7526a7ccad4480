// The interfaces and traits of ops/core/interfaces.td.

#ifndef OPS_CORE_INTERFACES_H_
#define OPS_CORE_INTERFACES_H_

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "ops/core/aliasing.h"
#include "ops/core/builder.h"
#include "ops/core/emitter.h"
#include "ops/core/rewrite_options.h"
#include "ops/core/shape_inference.h"
#include "ops/core/syntax.h"

namespace lockstep {

template <typename Op>
class Pointwise : public mlir::OpTrait::TraitBase<Op, Pointwise> {};
template <typename Op>
class UpdatesOperands : public mlir::OpTrait::TraitBase<Op, UpdatesOperands> {};
template <typename Op>
class ComputedOnce : public mlir::OpTrait::TraitBase<Op, ComputedOnce> {};
template <typename Op>
class MayFail : public mlir::OpTrait::TraitBase<Op, MayFail> {};
template <typename Op>
class Communicates : public mlir::OpTrait::TraitBase<Op, Communicates> {};
template <typename Op>
class DependsOnLocalRows : public mlir::OpTrait::TraitBase<Op, DependsOnLocalRows> {};
template <typename Op>
class Identity : public mlir::OpTrait::TraitBase<Op, Identity> {};
template <typename Op>
class MovesElements : public mlir::OpTrait::TraitBase<Op, MovesElements> {};
template <typename Op>
class Exact : public mlir::OpTrait::TraitBase<Op, Exact> {};
template <typename Op>
class Addition : public mlir::OpTrait::TraitBase<Op, Addition> {};
template <typename Op>
class Conversion : public mlir::OpTrait::TraitBase<Op, Conversion> {};

// Pairs of the numbers of a result and an operand.
using ResultOperandPairs = llvm::SmallVector<std::pair<int64_t, int64_t>>;
// The type that a value had before `partition` made it one rank's part.
using PlacedTypes = llvm::function_ref<TensorType(mlir::Value)>;

}  // namespace lockstep

#include "ops/core/interfaces.h.inc"

#endif  // OPS_CORE_INTERFACES_H_
