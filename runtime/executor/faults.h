// Where kernels report values that fail their checks.
//
// The table lies in the device's memory and holds two int64 values for each check of each launch,
// in the order of the rank's commands: whether it failed, and the offending value.

#ifndef RUNTIME_EXECUTOR_FAULTS_H_
#define RUNTIME_EXECUTOR_FAULTS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "runtime/executor/sizes.h"
#include "runtime/plan/plan_generated.h"
#include "runtime/plan/stages.h"

namespace lockstep::runtime {

class FaultTable {
 public:
  static constexpr int64_t kWordsACheck = 2;

  FaultTable(const plan::Program& program, CommandRange commands);

  // The host's copy of the table.
  std::span<std::byte> bytes() { return std::as_writable_bytes(std::span(words_)); }

  // Describes the earliest failure in that copy.
  [[nodiscard]] absl::Status FirstFault(const Sizes& sizes) const;

 private:
  std::vector<const plan::Check*> checks_;
  std::vector<int64_t> words_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_EXECUTOR_FAULTS_H_
