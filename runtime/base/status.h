// The runtime reports every failure as an absl::Status whose message is ready for the user.

#ifndef RUNTIME_BASE_STATUS_H_
#define RUNTIME_BASE_STATUS_H_

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define LOCKSTEP_RETURN_IF_ERROR(expression)                                  \
  do {                                                                        \
    if (absl::Status lockstep_status = (expression); !lockstep_status.ok()) { \
      return lockstep_status;                                                 \
    }                                                                         \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define LOCKSTEP_ASSIGN_OR_RETURN(target, expression) \
  LOCKSTEP_ASSIGN_VIA(LOCKSTEP_JOIN(lockstep_result_, __LINE__), target, expression)
#define LOCKSTEP_ASSIGN_VIA(result, target, expression) \
  auto result = (expression);                           \
  if (!result.ok()) return std::move(result).status();  \
  target = *std::move(result)
#define LOCKSTEP_JOIN(a, b) LOCKSTEP_JOIN_EXPANDED(a, b)
#define LOCKSTEP_JOIN_EXPANDED(a, b) a##b
// NOLINTEND(bugprone-macro-parentheses)

namespace lockstep::runtime {

// An InvalidArgument error whose message is the parts, joined.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Puts "context: " before an error's message.
absl::Status WithContext(std::string_view context, const absl::Status& status);

// The exception being handled, as an error. Call it only inside a catch block.
absl::Status CurrentExceptionAsStatus();

// Calls `function`, which returns a Status or a StatusOr, and lets no exception out.
template <typename Function>
auto CatchExceptions(const Function& function) -> decltype(function()) {
  try {
    return function();
  } catch (...) {
    return CurrentExceptionAsStatus();
  }
}

}  // namespace lockstep::runtime

#endif  // RUNTIME_BASE_STATUS_H_
