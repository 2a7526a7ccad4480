#include "tools/cli/metrics.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"

namespace lockstep::cli {

using runtime::JsonNumber;
using runtime::JsonString;

Metrics::Metrics(const plan::Program& program) {
  std::set<std::string> taken = {"step", "seconds", "epoch", "rows"};
  for (const plan::Output* output : *program.outputs()) {
    if (!runtime::IsScalar(program, *output)) continue;
    std::string key = program.training() && series_.empty() ? "loss" : output->name()->str();
    while (!taken.insert(key).second) key.insert(0, "output.");
    if (key == "loss") loss_ = series_.size();
    series_.push_back({std::move(key)});
  }
}

std::optional<double> Metrics::LossOf(const StepRecord& record) const {
  if (!loss_) return std::nullopt;
  return record.scalars[*loss_];
}

std::string Metrics::JsonLine(const StepRecord& record) const {
  std::string line = absl::StrCat(R"({"step": )", record.step);
  if (loss_) absl::StrAppend(&line, R"(, "loss": )", JsonNumber(record.scalars[*loss_]));
  absl::StrAppend(&line, R"(, "seconds": )", JsonNumber(record.seconds), R"(, "epoch": )",
                  record.epoch, R"(, "rows": )", record.rows);
  for (size_t i = 0; i < series_.size(); ++i) {
    if (i == loss_) continue;
    absl::StrAppend(&line, ", ", JsonString(series_[i].key), ": ", JsonNumber(record.scalars[i]));
  }
  return line + "}";
}

std::vector<Scalar> Metrics::Scalars(const StepRecord& record) const {
  std::vector<Scalar> scalars = {
      {"speed/rows_a_second", static_cast<double>(record.rows) / record.seconds}};
  for (size_t i = 0; i < series_.size(); ++i)
    scalars.push_back({"train/" + series_[i].key, record.scalars[i]});
  return scalars;
}

std::vector<Scalar> Metrics::MeanScalars() const {
  std::vector<Scalar> scalars;
  scalars.reserve(series_.size());
  for (const Series& series : series_) scalars.push_back({"eval/" + series.key, MeanOf(series)});
  return scalars;
}

void Metrics::Add(const StepRecord& record) {
  rows_ += record.rows;
  seconds_ += record.seconds;
  if (record.rows == 0) return;  // A mean over no rows is NaN.
  for (size_t i = 0; i < series_.size(); ++i) {
    series_[i].weighted_sum += static_cast<double>(record.rows) * record.scalars[i];
  }
}

double Metrics::MeanOf(const Series& series) const {
  return series.weighted_sum / static_cast<double>(rows_);
}

std::string Metrics::JsonSummary(std::optional<int64_t> step) const {
  std::string text =
      absl::StrCat("{", step ? absl::StrCat(R"("step": )", *step, ", ") : "", R"("rows": )", rows_);
  for (const Series& series : series_) {
    absl::StrAppend(&text, ", ", JsonString(series.key), ": ", JsonNumber(MeanOf(series)));
  }
  return text + "}";
}

std::string Metrics::Means() const {
  std::string text = absl::StrCat("rows: ", rows_, "\n");
  for (const Series& series : series_) {
    absl::StrAppend(&text, runtime::Printable(series.key), ": ", MeanOf(series), "\n");
  }
  return text;
}

}  // namespace lockstep::cli
