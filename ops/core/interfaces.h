// The interfaces and traits of ops/core/interfaces.td.

#ifndef OPS_CORE_INTERFACES_H_
#define OPS_CORE_INTERFACES_H_

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "ops/core/builder.h"
#include "ops/core/emitter.h"
#include "ops/core/shape_inference.h"
#include "ops/core/syntax.h"

namespace lockstep {

template <typename Op>
class Pointwise : public mlir::OpTrait::TraitBase<Op, Pointwise> {};
template <typename Op>
class AxisWise : public mlir::OpTrait::TraitBase<Op, AxisWise> {};
template <typename Op>
class UpdatesOperands : public mlir::OpTrait::TraitBase<Op, UpdatesOperands> {};
template <typename Op>
class ComputedOnce : public mlir::OpTrait::TraitBase<Op, ComputedOnce> {};

}  // namespace lockstep

#include "ops/core/interfaces.h.inc"

#endif  // OPS_CORE_INTERFACES_H_
