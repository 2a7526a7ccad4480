#include "compiler/driver/fit_memory.h"

#include <iostream>
#include "compiler/driver/load_model.h"
#include "compiler/driver/trial.h"
#include "llvm/ADT/StringExtras.h"
#include "ops/core/location.h"
#include "runtime/base/text.h"
#include "runtime/plan/effects.h"

namespace lockstep::driver {
namespace {

using runtime::FormatBytes;

// A kernel's scalar operation takes about as long as this many of a library's multiply-adds.
constexpr double kKernelWeight = 16;

double workOf(const plan::Command& command, const runtime::Sizes& sizes) {
  auto product = [&](std::span<const uint32_t> extents) {
    double total = 1;
    for (const uint32_t extent : extents) total *= static_cast<double>(sizes[extent]);
    return total;
  };
  if (const auto* launch = command.action_as_Launch())
    return kKernelWeight * product(std::array{launch->cost()});
  if (const auto* c = command.action_as_MatMul())
    return product(runtime::SpanOf(c->batch())) * product(std::array{c->m(), c->n(), c->k()});
  if (const auto* c = command.action_as_Convolution())
    return product(runtime::SpanOf(c->output_shape())) *
           product(runtime::SpanOf(c->filter_shape()).subspan(1));
  if (const auto* c = command.action_as_Attention())
    return 2 * product(std::array{c->batch(), c->heads(), c->queries(), c->keys(), c->width()});
  return 0;
}

// How often each command runs, in rounds as large as its loops' first.
std::vector<double> countRounds(const plan::Program& program, const runtime::Sizes& sizes) {
  std::vector<double> rounds(program.commands()->size(), 1);
  for (uint32_t at = 0; at < rounds.size(); ++at) {
    const plan::Repeat* loop = program.commands()->Get(at)->action_as_Repeat();
    if (!loop || sizes[loop->step()] < 1) continue;
    const double own =
        static_cast<double>(sizes[loop->rows()]) / static_cast<double>(sizes[loop->step()]);
    std::fill(rounds.begin() + at, rounds.begin() + runtime::EndOfBody(program, at),
              rounds[at] * std::max(own, 1.0));
  }
  return rounds;
}

// One compilation, measured.
struct Trial {
  struct Module {
    double work = 0;
    double held = 0;  // bytes of its activations at the peak
  };

  std::vector<std::string> added;
  int64_t need = 0;
  double work = 0;
  std::map<std::string, Module> modules;  // by path, each without those inside it
};

void measure(const plan::Program& program, const runtime::ForecastOptions& options, Trial& trial) {
  const auto forecast = take(runtime::ForecastMemory(program, options));
  expect(forecast->missing.empty(),
         "--memory-limit needs these sizes:\n" + AskForSizes(program, *forecast));
  const auto sizes = take(runtime::FirstSizes(program, *forecast));
  const runtime::MemoryForecast& worst = *std::ranges::max_element(
      forecast->ranks, {}, [](const auto& rank) { return rank.stats.peak_needed; });
  trial.need = worst.stats.peak_needed;
  std::map<uint32_t, std::string> live;  // each buffer's module
  std::vector<uint32_t> fresh;
  const std::vector<double> rounds = countRounds(program, *sizes);
  for (uint32_t at = 0; at < program.commands()->size(); ++at) {
    const plan::Command& command = *program.commands()->Get(at);
    if (const auto* start = command.action_as_Allocate(); start && at < worst.peak_command)
      fresh.push_back(start->buffer());
    if (const auto* end = command.action_as_Free(); end && at < worst.peak_command)
      live.erase(end->buffer());
    if (!command.source()) continue;
    const std::string path(runtime::TextOf(command.source()->module_()));
    for (const uint32_t buffer : std::exchange(fresh, {})) live[buffer] = path;
    const double work = rounds[at] * workOf(command, *sizes);
    trial.modules[path].work += work;
    trial.work += work;
  }
  for (const auto& [index, path] : live) {
    const plan::Buffer& buffer = *program.buffers()->Get(index);
    if (buffer.use() == plan::Use::Activation)
      trial.modules[path].held += static_cast<double>((*sizes)[buffer.bytes()]);
  }
  trial.modules.erase("");
  trial.modules.erase(kOptimizerModule.str());
}

std::optional<Trial> attempt(const Model& model, Recipe recipe, std::vector<std::string> added,
                             const runtime::ForecastOptions& options) {
  llvm::append_range(recipe.recompute, added);
  const std::optional<flatbuffers::DetachedBuffer> packed = compileForTrial(model, recipe);
  if (!packed) return std::nullopt;
  Trial trial{std::move(added)};
  measure(*plan::GetProgram(packed->data()), options, trial);
  return trial;
}

// The modules that are `depth` deep, or less if nothing is inside them; the best first.
std::vector<std::string> candidatesAt(const Trial& plain, size_t depth) {
  std::map<std::string, Trial::Module> merged;
  for (const auto& [path, own] : plain.modules) {
    llvm::SmallVector<llvm::StringRef> names;
    llvm::StringRef(path).split(names, '.');
    const auto inner = plain.modules.lower_bound(path + ".");
    if (names.size() < depth && inner != plain.modules.end() &&
        inner->first.starts_with(path + "."))
      continue;
    Trial::Module& total = merged[llvm::join(llvm::ArrayRef(names).take_front(depth), ".")];
    total = {total.work + own.work, total.held + own.held};
  }
  std::vector<std::string> paths;
  for (const auto& [path, total] : merged) {
    if (total.held > 0) paths.push_back(path);
  }
  std::ranges::stable_sort(
      paths, {}, [&](const std::string& path) { return merged[path].work / merged[path].held; });
  return paths;
}

}  // namespace

bool fitMemory(const Model& model, Recipe& recipe, int64_t limit,
               const runtime::ForecastOptions& options) {
  const std::optional<Trial> plain = attempt(model, recipe, {}, options);
  if (!plain) return false;
  std::optional<Trial> best = plain->need <= limit ? plain : std::nullopt;
  int64_t least = plain->need;
  std::vector<std::string> previous;
  for (size_t depth = 1; plain->need > limit && recipe.trains(); ++depth) {
    const std::vector<std::string> paths = candidatesAt(*plain, depth);
    if (paths == std::exchange(previous, paths)) break;
    // All of them first, since if that does not fit, no start of the list will.
    for (size_t too_few = 0, enough = paths.size() + 1, count = paths.size(); too_few + 1 < enough;
         count = (too_few + enough) / 2) {
      std::optional<Trial> trial =
          attempt(model, recipe, {paths.begin(), paths.begin() + count}, options);
      if (!trial) return false;
      least = std::min(least, trial->need);
      (trial->need <= limit ? enough : too_few) = count;
      if (trial->need <= limit && (!best || trial->work < best->work)) best = std::move(trial);
    }
  }
  expect(best.has_value(), "no recomputation fits in " + FormatBytes(limit) +
                               " at these sizes: the best needs " + FormatBytes(least) +
                               " on a device; try --micro-batch, --zero with more devices, "
                               "--precision or a smaller batch");
  llvm::append_range(recipe.recompute, best->added);
  std::cerr << "A device needs " << FormatBytes(best->need);
  if (best->added.empty()) {
    std::cerr << ", with nothing more recomputed\n";
  } else {
    std::cerr << " in place of " << FormatBytes(plain->need) << ", for about "
              << std::ceil(100 * (best->work / plain->work - 1)) << "% more work, by recomputing "
              << runtime::QuotedList(best->added) << "\n";
  }
  return true;
}

}  // namespace lockstep::driver
