// `compile --memory-limit`: finds modules to recompute so that every device fits.
//
// Each depth of the module tree gives a list of candidates, ordered by the activations that they
// hold at the peak for the work that they do. The shortest start of each list that fits is found by
// bisection, compiling for real each time, and the one with the least work wins.

#ifndef COMPILER_DRIVER_FIT_MEMORY_H_
#define COMPILER_DRIVER_FIT_MEMORY_H_

#include "compiler/model.h"
#include "passes/recipe/recipe.h"
#include "runtime/report/forecast.h"

namespace lockstep::driver {

// Adds to the recipe's `recompute`. False after an error has been reported; throws a ProgramError
// if nothing fits.
bool fitMemory(const Model& model, Recipe& recipe, int64_t limit,
               const runtime::ForecastOptions& options);

}  // namespace lockstep::driver

#endif  // COMPILER_DRIVER_FIT_MEMORY_H_
