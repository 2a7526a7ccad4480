// Turns a program that has been through all the passes into the commands of a plan.

#ifndef COMPILER_PLAN_PLAN_WRITER_H_
#define COMPILER_PLAN_PLAN_WRITER_H_

#include "ops/program.h"
#include "passes/recipe/recipe.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep {

plan::DType dtypeOf(mlir::Type element);

// Fills in everything that the program itself determines: symbols, sizes, tensors, kernels' names
// and commands. States are in program order. Reports an error if an op has no command.
mlir::LogicalResult writeCommands(mlir::ModuleOp module, const Recipe& recipe,
                                  plan::ProgramT& plan);

}  // namespace lockstep

#endif  // COMPILER_PLAN_PLAN_WRITER_H_
