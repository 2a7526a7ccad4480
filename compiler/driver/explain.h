// Compiles a plan's graph again, to show it to people.

#ifndef COMPILER_DRIVER_EXPLAIN_H_
#define COMPILER_DRIVER_EXPLAIN_H_

#include "runtime/plan/plan_file.h"
#include "runtime/report/explanation.h"

namespace lockstep::driver {

// If this release cannot compile it, there is a warning, and the result holds as much as worked.
runtime::Explanation Explain(const runtime::Plan& plan, bool withStages);

}  // namespace lockstep::driver

#endif  // COMPILER_DRIVER_EXPLAIN_H_
