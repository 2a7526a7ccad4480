// The values of a program's size expressions.
//
// All of them are evaluated together, and only when a symbol has changed. Arithmetic that overflows
// is an error, so whoever reads a value may trust it.

#ifndef RUNTIME_EXECUTOR_SIZES_H_
#define RUNTIME_EXECUTOR_SIZES_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/plan/access.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// The rows of a batch that one rank holds.
struct RowRange {
  int64_t first = 0;
  int64_t count = 0;
};

class Sizes {
 public:
  explicit Sizes(const plan::Program& program, MeshPlace place = {});

  // Starts a step. `symbols` has a value for each symbol, of which only the Input ones are read.
  absl::Status Bind(std::span<const int64_t> symbols, RowRange rows);

  absl::Status SetDataSymbol(uint32_t symbol, int64_t value);

  // Sets the symbols for the run of a Repeat that starts `offset` rows in. False if there is none.
  absl::StatusOr<bool> EnterRepeat(const plan::Repeat& repeat, int64_t offset);

  [[nodiscard]] absl::StatusOr<int64_t> CountTrips(const plan::Repeat& repeat) const;

  // For a trip that pauses, and must later find the symbols as it left them.
  [[nodiscard]] const std::vector<int64_t>& symbols() const { return symbols_; }
  absl::Status Restore(std::span<const int64_t> symbols);

  int64_t operator[](uint32_t size) const { return values_[size]; }

  // Changes whenever a value may have. It is never 0 once there are values.
  [[nodiscard]] uint64_t version() const { return version_; }

  // The error gives the condition, its symbols' values, its reason and its line.
  [[nodiscard]] absl::Status Require(const plan::Condition& condition) const;

  // Such as "n = 3, t = 70": the symbols that a size depends on.
  [[nodiscard]] std::string DescribeSymbols(uint32_t size) const;

 private:
  void Assign(uint32_t symbol, int64_t value);
  absl::Status Evaluate();

  const plan::Program& program_;
  MeshPlace place_;
  std::vector<int64_t> symbols_;
  std::vector<int64_t> values_;
  uint64_t version_ = 0;
  bool stale_ = true;
};

// The symbols that a size depends on, in order.
std::vector<uint32_t> SymbolsIn(const plan::Program& program, uint32_t size);

// Whether a size may differ among processes that read their own data.
bool IsRagged(const plan::Program& program, uint32_t size);

}  // namespace lockstep::runtime

#endif  // RUNTIME_EXECUTOR_SIZES_H_
