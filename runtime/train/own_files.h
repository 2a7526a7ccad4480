// Recognises by their contents the files that a run of this or an earlier release wrote.

#ifndef RUNTIME_TRAIN_OWN_FILES_H_
#define RUNTIME_TRAIN_OWN_FILES_H_

#include <cstdint>
#include <optional>
#include <string_view>

#include "runtime/checkpoint/format.h"

namespace lockstep::runtime {

enum class Log : uint8_t { kMetrics, kEvaluations };

struct LogExtent {
  int64_t bytes = 0;
  int64_t last_step = 0;
};

// The whole lines at the start whose steps are at most `last`. Nothing if any line is not a run's.
// What a kill or a power cut leaves of a line counts as a run's.
std::optional<LogExtent> ScanLog(Log log, std::string_view text, int64_t last = INT64_MAX);

// Whether it is laid out as a run writes the weights that the checkpoint lists.
bool IsWeightsFile(std::string_view contents, const Manifest& manifest);

bool IsProfile(std::string_view contents);
bool IsTrace(std::string_view contents);

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_OWN_FILES_H_
