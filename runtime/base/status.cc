#include "runtime/base/status.h"

#include <exception>
#include <new>
#include <stdexcept>
#include <system_error>

namespace lockstep::runtime {

absl::Status WithContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status result(status.code(), absl::StrCat(context, ": ", status.message()));
  status.ForEachPayload(
      [&](std::string_view type, const absl::Cord& payload) { result.SetPayload(type, payload); });
  return result;
}

absl::Status CurrentExceptionAsStatus() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const std::length_error&) {
    return absl::ResourceExhaustedError("out of memory: something is too large to hold");
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::resource_unavailable_try_again)
      return absl::UnknownError(error.what());
    return absl::ResourceExhaustedError(
        "cannot start a thread: out of memory, or of processes; see `ulimit -v` and `ulimit -u`");
  } catch (const std::exception& error) {
    return absl::UnknownError(error.what());
  } catch (...) {
    return absl::UnknownError("a library failed without saying why");
  }
}

}  // namespace lockstep::runtime
