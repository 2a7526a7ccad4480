// A run's scalar outputs, as lines of metrics.jsonl and as means weighted by rows.
//
// Each is keyed by its name. A training plan's first output is keyed "loss" whatever its name, and
// a name that another key already has gets the prefix "output.".

#ifndef RUNTIME_TRAIN_METRICS_H_
#define RUNTIME_TRAIN_METRICS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/plan/plan_generated.h"
#include "runtime/train/tensorboard.h"

namespace lockstep::runtime {

struct StepRecord {
  int64_t step;   // from 1
  int64_t epoch;  // from 1
  int64_t rows;
  double seconds;
  std::vector<double> scalars;  // the program's scalar outputs, in order
};

class Metrics {
 public:
  explicit Metrics(const plan::Program& program);

  [[nodiscard]] std::optional<double> LossOf(const StepRecord& record) const;
  [[nodiscard]] std::string JsonLine(const StepRecord& record) const;
  [[nodiscard]] std::vector<Scalar> Scalars(const StepRecord& record) const;

  // Counts the step in everything below.
  void Add(const StepRecord& record);

  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] double seconds() const { return seconds_; }
  [[nodiscard]] std::string JsonSummary(std::optional<int64_t> step = std::nullopt) const;
  [[nodiscard]] std::vector<Scalar> MeanScalars() const;
  [[nodiscard]] std::string Means() const;  // a line each, for people

 private:
  struct Series {
    std::string key;
    double weighted_sum = 0;
  };

  [[nodiscard]] double MeanOf(const Series& series) const;

  std::vector<Series> series_;
  std::optional<size_t> loss_;
  int64_t rows_ = 0;
  double seconds_ = 0;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_METRICS_H_
