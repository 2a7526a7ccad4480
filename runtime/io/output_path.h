// Where a file that the user named may be written. A command replaces only what it wrote itself.

#ifndef RUNTIME_IO_OUTPUT_PATH_H_
#define RUNTIME_IO_OUTPUT_PATH_H_

#include <filesystem>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace lockstep::runtime {

// `path` with its symbolic links followed, so that writing there leaves them in place. Fails if a
// file is there that is neither empty nor, by its contents, `is_ours`. `what` is for that message,
// such as "a plan".
absl::StatusOr<std::filesystem::path> ResolveOutput(
    const std::filesystem::path& path, std::string_view what,
    absl::FunctionRef<bool(std::string_view contents)> is_ours);

}  // namespace lockstep::runtime

#endif  // RUNTIME_IO_OUTPUT_PATH_H_
