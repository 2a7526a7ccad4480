// Printing errors.

#ifndef TOOLS_CLI_ERRORS_H_
#define TOOLS_CLI_ERRORS_H_

#include <string_view>

#include "absl/status/status.h"

namespace lockstep::cli {

// Writes "error: <message>" to the standard error, in one piece and without control characters.
void PrintError(std::string_view message);
void PrintWarning(std::string_view message);

// To the standard output.
absl::Status Print(std::string_view text);

// For an error that a launcher's processes meet before they can talk, most likely all of them. All
// but the first pause here, so that the launcher ends them before they repeat its message.
void LetFirstProcessSpeak();

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_ERRORS_H_
