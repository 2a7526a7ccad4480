// The release of Lockstep, as `--version` prints it and as plans record it.

#ifndef RUNTIME_PLAN_VERSION_H_
#define RUNTIME_PLAN_VERSION_H_

#include <string_view>

namespace lockstep::runtime {

inline constexpr std::string_view kVersion = "0.1.0";

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_VERSION_H_
