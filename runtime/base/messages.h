// Printing errors, warnings and results for the user.

#ifndef RUNTIME_BASE_MESSAGES_H_
#define RUNTIME_BASE_MESSAGES_H_

#include <string_view>

#include "absl/status/status.h"

namespace lockstep::runtime {

// Writes "error: <message>" to the standard error, in one piece and without control characters.
void PrintError(std::string_view message);
void PrintWarning(std::string_view message);

// To the standard output.
absl::Status Print(std::string_view text);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BASE_MESSAGES_H_
