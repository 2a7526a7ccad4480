// Compiles a plan's graph again, to show it to people.

#ifndef TOOLS_EXPLAIN_H_
#define TOOLS_EXPLAIN_H_

#include "runtime/plan/plan_file.h"
#include "tools/cli/explanation.h"

namespace lockstep::cli {

// If this release cannot compile it, there is a warning, and the result holds as much as worked.
Explanation Explain(const runtime::Plan& plan, bool withStages);

}  // namespace lockstep::cli

#endif  // TOOLS_EXPLAIN_H_
