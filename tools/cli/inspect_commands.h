// The sections of `lockstep inspect` that are about a step's commands.

#ifndef TOOLS_CLI_INSPECT_COMMANDS_H_
#define TOOLS_CLI_INSPECT_COMMANDS_H_

#include <string>

#include "runtime/plan/plan_generated.h"

namespace lockstep::cli {

// "model.py:41", without the file's folders.
std::string ShortLine(const plan::Source* source);

std::string DescribeKernels(const plan::Program& program);
std::string DescribeLibraryCalls(const plan::Program& program);
std::string DescribeCollectives(const plan::Program& program);

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_INSPECT_COMMANDS_H_
