#include "benchmarks/dense/table.h"

#include <cmath>
#include <cstdio>

#include "absl/strings/str_format.h"

namespace lockstep::benchmarks {
namespace {

constexpr std::array kLibraries = {kOneDnn, kMkl, kXsmm};
constexpr std::array kNames = {"Lockstep", "oneDNN", "MKL", "libxsmm"};

std::string GeometricMean(const std::vector<double>& ratios) {
  if (ratios.empty()) return "";
  double sum = 0;
  for (const double ratio : ratios) sum += std::log(ratio);
  return absl::StrFormat("%.2f", std::exp(sum / ratios.size()));
}

}  // namespace

void Table::PrintRow(const std::string& routine, const std::string& layer,
                     const Comparison& comparison, const Timings& timings) {
  if (routines_.empty() || routines_.back().name != routine) {
    routines_.push_back({routine});
    absl::PrintF(
        "\n### %s\n\n| layer | shape | GFLOP/s | µs: Lockstep | oneDNN | MKL | libxsmm | oneDNN "
        "without the filter's reorder | ratio | fastest library | oneDNN's method |\n"
        "| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |\n",
        routine);
  }
  auto& ratios = routines_.back().ratios;
  const double ours = timings[kLockstep]->seconds;
  Column fastest = kOneDnn;
  for (const Column column : kLibraries) {
    if (!timings[column]) continue;
    ratios[column].push_back(timings[column]->seconds / ours);
    if (timings[column]->seconds < timings[fastest]->seconds) fastest = column;
  }
  const double ratio = ratios[kLockstep].emplace_back(timings[fastest]->seconds / ours);
  absl::PrintF("| %s | %s | %.0f |", layer, comparison.shape, comparison.operations / ours / 1e9);
  for (const std::optional<Timing>& timing : timings) {
    const double time = timing ? timing->seconds * 1e6 : 0;
    absl::PrintF(" %s |", timing ? absl::StrFormat("%.*f", time < 100 ? 1 : 0, time) : "");
  }
  const char* bold = ratio < 1 ? "**" : "";
  absl::PrintF(" %s%.2f%s | %s%s | %s |\n", bold, ratio, bold, kNames[fastest],
               fastest == kOneDnn ? "" : ": " + timings[fastest]->method, timings[kOneDnn]->method);
  std::fflush(stdout);
}

void Table::PrintSummary() const {
  absl::PrintF(
      "\n### Geometric means of the ratios\n\n"
      "| routine | oneDNN | MKL | libxsmm | the fastest at each shape | its range | shapes won |\n"
      "| --- | --- | --- | --- | --- | --- | --- |\n");
  for (const auto& [name, ratios] : routines_) {
    absl::PrintF("| %s |", name);
    for (const Column column : kLibraries) absl::PrintF(" %s |", GeometricMean(ratios[column]));
    const std::vector<double>& best = ratios[kLockstep];
    const auto [least, most] = std::ranges::minmax(best);
    absl::PrintF(" %s | %.2f to %.2f | %d of %d |\n", GeometricMean(best), least, most,
                 std::ranges::count_if(best, [](double ratio) { return ratio >= 1; }), best.size());
  }
}

}  // namespace lockstep::benchmarks
