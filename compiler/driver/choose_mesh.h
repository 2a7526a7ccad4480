// `--mesh auto`: the quickest division of a model among some devices that fits their memory.
//
// Every mesh, with each ZeRO stage, recomputation and micro-batch, gets an estimate of its time and
// its memory from the model's costs. The quickest that seems to fit is then compiled, and its
// memory predicted exactly. If it does not fit after all, the estimates are corrected by as much
// and the next is tried.

#ifndef COMPILER_DRIVER_CHOOSE_MESH_H_
#define COMPILER_DRIVER_CHOOSE_MESH_H_

#include "compiler/driver/compile.h"
#include "compiler/model.h"
#include "passes/recipe/recipe.h"

namespace lockstep::driver {

// Completes the recipe, and returns what was chosen and why. A ZeRO stage, recomputation or
// micro-batch that it has already stays. Null after an error has been reported.
std::optional<std::string> chooseMesh(const Model& model, Recipe& recipe,
                                      const CompileOptions& options);

}  // namespace lockstep::driver

#endif  // COMPILER_DRIVER_CHOOSE_MESH_H_
