// Times the CPU back end's dense routines against oneDNN, MKL and libxsmm.
//
//     tools/bazel run //benchmarks/dense -- --blas "$(tools/environment blas)"

#include <chrono>
#include <cstdio>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "benchmarks/dense/cases.h"
#include "benchmarks/dense/cores.h"
#include "benchmarks/dense/table.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::benchmarks {
namespace {

constexpr char kUsage[] = R"(usage: dense [OPTION...] [ROUTINE...]
  ROUTINE        only the routines whose names contain this, such as gemm, forward or winograd
  --layer TEXT   only the layers whose names contain this, such as LoRA
  --blas FOLDER  what `tools/environment blas` prints; without it MKL and libxsmm are left out
  --avx2         limit every contender to AVX2
  --threads N    2 by default
)";

struct Options {
  std::vector<std::string> routines;
  std::string layer, blas;
  bool avx2 = false, help = false;
  int threads = 2;
};

Options Parse(std::span<char* const> words) {
  Options options;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string word = words[i];
    const auto value = [&] {
      if (++i == words.size()) throw std::runtime_error(word + " needs a value");
      return words[i];
    };
    if (word == "--layer") {
      options.layer = value();
    } else if (word == "--blas") {
      options.blas = value();
    } else if (word == "--avx2") {
      options.avx2 = true;
    } else if (word == "--help") {
      options.help = true;
    } else if (word == "--threads") {
      if (!absl::SimpleAtoi(value(), &options.threads) || options.threads < 1)
        throw std::runtime_error("--threads needs a whole number of at least 1");
    } else if (word.starts_with("-")) {
      throw std::runtime_error("there is no option " + word + "; see --help");
    } else {
      options.routines.push_back(word);
    }
  }
  return options;
}

std::vector<Case> Chosen(const Options& options) {
  std::vector<Case> cases = AllCases();
  std::erase_if(cases, [&](const Case& row) {
    const auto names = [&](const std::string& part) {
      return row.routine.find(part) != std::string::npos;
    };
    return row.layer.find(options.layer) == std::string::npos ||
           (!options.routines.empty() && std::ranges::none_of(options.routines, names));
  });
  if (cases.empty()) throw std::runtime_error("no row matches; benchmarks/dense/cases.cc has them");
  return cases;
}

// A row is marked if other programs took much of the cores' time while it was measured.
void MeasureRow(const Case& row, Bench& bench, Table& table) {
  constexpr double kMostWaiting = 0.1;
  bench.arena.Clear();
  const Comparison comparison = row.set_up(bench);
  const double before = SecondsWaited(bench.team.threads);
  const auto start = std::chrono::steady_clock::now();
  const Timings timings = Measure(comparison, bench.arena);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  const bool disturbed = SecondsWaited(bench.team.threads) - before > kMostWaiting * taken.count();
  table.PrintRow(row.routine, row.layer + (disturbed ? " (disturbed)" : ""), comparison, timings);
}

void Run(const Options& options) {
  namespace dense = runtime::dense;
  const std::vector<Case> cases = Chosen(options);
  if (options.avx2 && &dense::HostRoutines() == &dense::kPortable)
    throw std::runtime_error("this processor has no AVX2; leave out --avx2");
  const runtime::LibraryThreads threads(options.threads);
  Bench bench = {{options.avx2 ? dense::kAvx2 : dense::HostRoutines(), options.threads}};
  bench.libraries.push_back(OpenOneDnn(options.avx2));
  if (!options.blas.empty()) {
    bench.libraries.push_back(OpenMkl(options.blas, options.avx2, options.threads));
    bench.libraries.push_back(OpenXsmm(options.blas, options.avx2));
  }
  PinThreads(options.threads);  // after the libraries have counted the cores
  absl::PrintF("Lockstep's %s routines on %d threads", bench.team.routines.name, options.threads);
  for (const auto& library : bench.libraries) absl::PrintF(", %s", library->version());
  absl::PrintF(".\nA ratio is a library's time over Lockstep's, so Lockstep wins above 1.\n");
  Table table;
  for (const Case& row : cases) MeasureRow(row, bench, table);
  table.PrintSummary();
}

}  // namespace
}  // namespace lockstep::benchmarks

int main(int argc, char** argv) {
  namespace benchmarks = lockstep::benchmarks;
  try {
    const benchmarks::Options options = benchmarks::Parse({argv + 1, argv + argc});
    if (options.help) {
      std::fputs(benchmarks::kUsage, stdout);
    } else {
      benchmarks::Run(options);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
