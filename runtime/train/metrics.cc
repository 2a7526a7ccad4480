#include "runtime/train/metrics.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "runtime/base/json.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime {

Metrics::Metrics(const plan::Program& program) {
  std::set<std::string> taken = {"step", "seconds", "epoch", "rows"};
  for (const plan::Output* output : *program.outputs()) {
    if (!IsScalar(program, *output)) continue;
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
  OrderedJson line = {{"step", record.step}};
  if (loss_) line["loss"] = JsonNumber(record.scalars[*loss_]);
  line["seconds"] = JsonNumber(record.seconds);
  line["epoch"] = record.epoch;
  line["rows"] = record.rows;
  for (size_t i = 0; i < series_.size(); ++i) line[series_[i].key] = JsonNumber(record.scalars[i]);
  return JsonText(line);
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
  OrderedJson summary;
  if (step) summary["step"] = *step;
  summary["rows"] = rows_;
  for (const Series& series : series_) summary[series.key] = JsonNumber(MeanOf(series));
  return JsonText(summary);
}

std::string Metrics::Means() const {
  std::string text = absl::StrCat("rows: ", rows_, "\n");
  for (const Series& series : series_) {
    absl::StrAppend(&text, Printable(series.key), ": ", MeanOf(series), "\n");
  }
  return text;
}

}  // namespace lockstep::runtime
