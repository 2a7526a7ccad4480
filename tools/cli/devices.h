// `lockstep devices`: what this machine offers to run plans on.

#ifndef TOOLS_CLI_DEVICES_H_
#define TOOLS_CLI_DEVICES_H_

#include <string>

namespace lockstep::cli {

std::string DescribeMachine();

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_DEVICES_H_
