#include "compiler/driver/choose_mesh.h"

#include "compiler/driver/load_model.h"
#include "compiler/driver/model_costs.h"
#include "compiler/driver/trial.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "runtime/base/text.h"

namespace lockstep::driver {
namespace {

using runtime::FormatBytes;

constexpr int kMostTrials = 6;
constexpr int64_t kMostRanks = 1024;
constexpr double kLatency = 20e-6;  // seconds for a collective, and ten times as long as a launch

// What one device sustains in a second: an H100 at half its peaks, or a few cores.
struct Rates {
  double multiplyAdds, bytes;
};

Rates ratesFor(const Recipe& recipe) {
  if (!recipe.describeTarget().asynchronous) return {1e11, 2e10};
  return {recipe.precision != "f32" ? 247e12 : recipe.tf32 ? 124e12 : 17e12, 1.7e12};
}

struct Candidate {
  int64_t data, tensor, context, pipeline;
  int64_t zero, microBatch;
  bool recomputes;

  double seconds = 0, linkSeconds = 0;
  double stateBytes = 0, stepBytes = 0;  // the second is the less certain
};

class Chooser {
 public:
  Chooser(const Recipe& recipe, const ModelCosts& costs, const Network& network, int64_t ranks)
      : recipe_(recipe),
        costs_(costs),
        network_(network),
        ranks_(ranks),
        rates_(ratesFor(recipe)) {}

  // The quickest first.
  std::vector<Candidate> candidates() const {
    std::vector<Candidate> all;
    for (const int64_t tensor : divisorsOf(ranks_)) {
      for (const int64_t context : divisorsOf(recipe_.contextAxes.empty() ? 1 : ranks_ / tensor)) {
        for (const int64_t pipeline : divisorsOf(ranks_ / tensor / context)) {
          if (pipeline <= std::clamp<int64_t>(costs_.blockCount, 1, kMostStages))
            addRecipes({ranks_ / tensor / context / pipeline, tensor, context, pipeline}, all);
        }
      }
    }
    llvm::stable_sort(all,
                      [](const Candidate& a, const Candidate& b) { return a.seconds < b.seconds; });
    return all;
  }

  Recipe recipeFor(const Candidate& c) const {
    Recipe recipe = recipe_;
    recipe.mesh = {.tensor = c.tensor > 1 || !recipe.shards.empty() ? c.tensor : 0,
                   .context = recipe.contextAxes.empty() ? 0 : c.context,
                   .pipeline = c.pipeline > 1 ? c.pipeline : 0};
    recipe.zero = c.zero;
    recipe.microBatch = c.microBatch;
    if (c.recomputes) recipe.recompute = {costs_.blocks};
    return recipe;
  }

  std::string flagsOf(const Candidate& c) const {
    std::vector<std::string> axes;
    for (const auto& [name, ranks] :
         {std::pair("tensor=", c.tensor), std::pair("context=", c.context),
          std::pair("pipeline=", c.pipeline)}) {
      if (ranks > 1) axes.push_back(name + std::to_string(ranks));
    }
    std::string flags = "--mesh " + (axes.empty() ? "none" : llvm::join(axes, ","));
    if (c.zero > 0) flags += " --zero " + std::to_string(c.zero);
    if (c.microBatch > 0) flags += " --micro-batch " + std::to_string(c.microBatch);
    if (c.recomputes) flags += " --recompute " + runtime::Quoted(costs_.blocks);
    return flags + " with " + runtime::CountOf(c.data, "replica");
  }

 private:
  static std::vector<int64_t> divisorsOf(int64_t number) {
    std::vector<int64_t> divisors;
    for (int64_t divisor = 1; divisor <= number; ++divisor) {
      if (number % divisor == 0) divisors.push_back(divisor);
    }
    return divisors;
  }

  int64_t rowsOf(const Candidate& c) const { return llvm::divideCeilSigned(costs_.rows, c.data); }

  void addRecipes(Candidate c, std::vector<Candidate>& all) const {
    std::vector<int64_t> microBatches = {recipe_.microBatch};
    for (int64_t rows = 1; recipe_.microBatch == 0 && rows < rowsOf(c); rows *= 2)
      microBatches.push_back(rows);
    const bool mayRecompute =
        recipe_.trains() && recipe_.recompute.empty() && costs_.blockCount > 1;
    for (c.zero = recipe_.zero; c.zero <= (recipe_.zero == 0 && c.data > 1 ? 3 : recipe_.zero);
         ++c.zero) {
      for (const int64_t rows : microBatches) {
        for (const bool recomputes : {false, true}) {
          c.microBatch = rows;
          c.recomputes = recomputes;
          if (recomputes && !mayRecompute) continue;
          estimateTime(all.emplace_back(c));
          estimateMemory(all.back());
        }
      }
    }
  }

  int64_t tripsOf(const Candidate& c) const {
    return c.microBatch > 0 ? llvm::divideCeilSigned(rowsOf(c), c.microBatch) : 1;
  }
  // The part of the whole batch that one trip of one rank works on, apart from the tensor axis.
  double tripShare(const Candidate& c) const {
    return static_cast<double>(c.microBatch > 0 ? std::min(c.microBatch, rowsOf(c)) : rowsOf(c)) /
           static_cast<double>(costs_.rows * c.context);
  }
  // The fullest stage's part of the model.
  double stageShare(const Candidate& c) const {
    if (c.pipeline == 1) return 1;
    const double work = std::max(1.0, costs_.work.on(1));
    const double even = 1 / static_cast<double>(c.pipeline);
    return std::min(1.0, std::max(costs_.largestWork / work,
                                  even + 0.25 / static_cast<double>(costs_.blockCount)));
  }

  // For each rank to send all but its own part of `bytes`, among `ranks` that span `span` devices.
  double exchange(double bytes, int64_t ranks, int64_t span, double collectives) const {
    if (ranks == 1) return 0;
    const double speed = static_cast<double>(span <= network_.nodeDevices ? network_.nodeLink
                                                                          : network_.networkLink);
    return bytes * (1 - 1 / static_cast<double>(ranks)) / speed + collectives * kLatency;
  }

  void estimateTime(Candidate& c) const {
    const double stage = stageShare(c);
    const double share = tripShare(c) * stage;
    const double again = c.recomputes ? costs_.forwardOfBlocks.on(c.tensor) : 0;
    const double repeats = 1 + again / std::max(1.0, costs_.work.on(c.tensor));
    const double gradients = costs_.gradients.on(c.tensor) * stage;
    const double weights = costs_.weights.on(c.tensor) * stage;
    const double collectives = static_cast<double>(costs_.tensorCollectives) * stage;
    const double boundary =
        costs_.betweenBlocks.on(c.tensor) / std::max(1.0, static_cast<double>(costs_.blockCount));
    const int64_t inner = c.tensor * c.context;

    // Each trip reads the weights and adds to the gradients.
    const double compute = repeats * (share * (costs_.work.on(c.tensor) / rates_.multiplyAdds +
                                               costs_.streamed.on(c.tensor) / rates_.bytes) +
                                      collectives * kLatency) +
                           (2 * weights + 2 * gradients) / rates_.bytes;
    // Keys and values are taken to be a quarter of what the tensor axis would move.
    const double links =
        repeats * (exchange(costs_.tensorTraffic * share, c.tensor, c.tensor, collectives) +
                   exchange(costs_.tensorTraffic * share * static_cast<double>(c.context) / 4,
                            c.context, inner, collectives / 2)) +
        exchange(4 * boundary * tripShare(c), std::min<int64_t>(c.pipeline, 2), inner * c.pipeline,
                 2);
    const auto slots = static_cast<double>(tripsOf(c) + c.pipeline - 1);

    // About half of the gradients' traffic hides behind the backward pass, unless that is in a
    // loop.
    const double exposed = c.microBatch > 0 ? 1 : 0.5;
    const double sent =
        std::array{2 * gradients * exposed, 2 * gradients * exposed + gradients,
                   gradients * exposed + gradients, (gradients + 2 * weights) * exposed}[c.zero];
    const double once = exchange(sent, c.data, ranks_, 1 + (c.zero > 0 ? collectives : 0)) +
                        exchange(2 * gradients, c.context, inner, 1);
    const double update = 2 * (gradients + costs_.moments.on(c.tensor) * stage) / rates_.bytes /
                          static_cast<double>(c.zero > 0 ? c.data : 1);
    c.linkSeconds = slots * links + once;
    c.seconds = slots * compute + update + c.linkSeconds;
  }

  void estimateMemory(Candidate& c) const {
    const double stage = stageShare(c);
    const auto sharded = [&](bool is) { return is ? 1 / static_cast<double>(c.data) : 1; };
    const double weights = costs_.weights.on(c.tensor) * stage;
    // A loop over micro-batches has its weights gathered, and its gradients whole.
    const bool loops = c.microBatch > 0;
    c.stateBytes =
        weights * sharded(c.zero == 3) +
        (c.zero < 3 ? 0
         : loops    ? weights
                    : weights / 8) +
        costs_.moments.on(c.tensor) * stage * sharded(c.zero >= 1) +
        (recipe_.trains() ? costs_.gradients.on(c.tensor) * stage * sharded(c.zero >= 2 && !loops)
                          : 0);
    if (loops || (c.zero < 3 && !c.recomputes))
      c.stateBytes += costs_.keptWeights.on(c.tensor) * stage;

    const double inBlocks = costs_.keptInBlocks.on(c.tensor);
    const double oneBlock = inBlocks / std::max(1.0, static_cast<double>(costs_.blockCount));
    const double held = c.recomputes ? costs_.betweenBlocks.on(c.tensor) : inBlocks;
    const auto inFlight = static_cast<double>(std::min(c.pipeline, tripsOf(c)));
    // What is outside the blocks is mostly the logits, which have a gradient as large.
    const double outside = 2 * (costs_.kept.on(c.tensor) - inBlocks);
    c.stepBytes = tripShare(c) * (held * stage * inFlight + 2 * oneBlock + outside);
  }

  const Recipe& recipe_;
  const ModelCosts& costs_;
  const Network& network_;
  const int64_t ranks_;
  const Rates rates_;
};

std::map<std::string, int64_t> givenSizes(const runtime::ForecastOptions& options) {
  std::map<std::string, int64_t> sizes;
  for (const llvm::StringRef text : options.sizes) {
    const auto [name, number] = text.rsplit('=');
    int64_t& value = sizes[name.str()];
    expect(!number.getAsInteger(10, value) && value >= 0,
           "--size needs NAME=N with a whole number, not " + runtime::Quoted(text));
  }
  return sizes;
}

bool repeatsRows(const plan::Program& program) {
  return std::ranges::any_of(*program.symbols(), [](const plan::Symbol* symbol) {
    return symbol->kind() == plan::SymbolKind::Data &&
           symbol->name()->string_view().starts_with("micro");
  });
}

// What the fullest device needs.
int64_t predictNeed(const plan::Program& program, const ModelCosts& costs, int64_t ranks) {
  runtime::ForecastOptions options{.ranks = ranks};
  for (const auto& [name, value] : costs.sizes)
    options.sizes.push_back(name + "=" + std::to_string(value));
  const auto forecast = take(runtime::ForecastMemory(program, options));
  expect(forecast->missing.empty(),
         "--memory-limit needs these sizes:\n" + AskForSizes(program, *forecast));
  int64_t need = 0;
  for (const runtime::MemoryForecast& rank : forecast->ranks)
    need = std::max(need, rank.stats.peak_reserved);
  return need;
}

std::string formatSeconds(double seconds) {
  return seconds >= 1 ? llvm::formatv("{0:f1} s", seconds).str()
                      : llvm::formatv("{0:f2} ms", seconds * 1e3).str();
}

}  // namespace

std::optional<std::string> chooseMesh(const Model& model, Recipe& recipe,
                                      const CompileOptions& options) {
  const std::string& devices = options.forecast.devices;
  expect(options.forecast.ranks || !devices.empty(),
         "--mesh auto needs --ranks N, the number of devices");
  expect(options.forecast.split.empty(),
         "--mesh auto chooses the number of replicas, so it takes no --split");
  const int64_t ranks = options.forecast.ranks.value_or(llvm::count(devices, ',') + 1);
  expect(ranks <= kMostRanks, "there are more than " + llvm::Twine(kMostRanks) + " devices");
  const std::optional<ModelCosts> costs =
      measureCosts(model, recipe, givenSizes(options.forecast), options.forecast.batch_size);
  if (!costs) return std::nullopt;
  const Recipe given = recipe;
  const Chooser chooser(given, *costs, options.network, ranks);
  std::vector<Candidate> left = chooser.candidates();
  const Candidate quickest = left.front();
  const auto limit = static_cast<double>(options.memoryLimit.value_or(INT64_MAX));

  double correction = 1;
  int64_t least = INT64_MAX;
  const auto bytesOf = [&](const Candidate& c) { return c.stateBytes + correction * c.stepBytes; };
  for (int trial = 0; trial < kMostTrials && !left.empty(); ++trial) {
    // The estimates may be too high as well, so the leanest gets its trial even if none seems to
    // fit.
    auto next = llvm::find_if(left, [&](const Candidate& c) { return bytesOf(c) <= limit; });
    const bool hopeless = next == left.end() || trial + 1 == kMostTrials;
    if (hopeless) next = std::ranges::min_element(left, {}, bytesOf);
    const Candidate c = *next;
    left.erase(next);
    recipe = chooser.recipeFor(c);

    std::optional<int64_t> need;
    if (const bool addsLoop = c.microBatch != given.microBatch; addsLoop || options.memoryLimit) {
      const auto packed = compileForTrial(model, recipe, /*silent=*/addsLoop);
      if (!packed && !addsLoop) return std::nullopt;
      // In this model the rows meet too often for micro-batches.
      if (addsLoop && !(packed && repeatsRows(*plan::GetProgram(packed->data())))) {
        llvm::erase_if(left, [](const Candidate& other) { return other.microBatch > 0; });
        continue;
      }
      if (packed && options.memoryLimit)
        need = predictNeed(*plan::GetProgram(packed->data()), *costs, ranks);
    }
    if (need && need > options.memoryLimit) {
      least = std::min(least, *need);
      if (hopeless) break;
      correction = std::max(1.1 * correction, (static_cast<double>(*need) - c.stateBytes) /
                                                  std::max(1.0, c.stepBytes));
      continue;
    }

    std::string reason = "--mesh auto chose " + chooser.flagsOf(c) + ", for " +
                         runtime::CountOf(costs->rows, "row") + " on " +
                         runtime::CountOf(ranks, "device") + ". A step is estimated at " +
                         formatSeconds(c.seconds) + ", of which " + formatSeconds(c.linkSeconds) +
                         " is spent on the links";
    if (need) reason += ", and a device needs " + FormatBytes(*need);
    if (c.seconds > quickest.seconds && bytesOf(quickest) > limit) {
      return reason + ". The quickest, " + chooser.flagsOf(quickest) + ", would take " +
             formatSeconds(quickest.seconds) + " but need about " +
             FormatBytes(static_cast<int64_t>(bytesOf(quickest))) + ".";
    }
    const auto other = llvm::find_if(left, [&](const Candidate& x) {
      return bytesOf(x) <= limit &&
             std::tie(x.data, x.tensor, x.pipeline) != std::tie(c.data, c.tensor, c.pipeline);
    });
    if (other == left.end()) return reason + ".";
    return reason + ". The next mesh, " + chooser.flagsOf(*other) + ", would take " +
           formatSeconds(other->seconds) + ".";
  }
  throw ProgramError(
      "no mesh of " + runtime::CountOf(ranks, "device") + " fits in " +
      FormatBytes(options.memoryLimit.value_or(0)) +
      " at these sizes: the best that was tried needs " + FormatBytes(least) +
      " on a device; try more devices, --context-axis, --precision or a smaller batch");
}

}  // namespace lockstep::driver
