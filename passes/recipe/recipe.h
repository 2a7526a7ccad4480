// How to train and what to compile for. One table of keys serves the TOML file, the flags of
// `lockstep compile` and the copy that a program carries in its `recipe` attribute.

#ifndef PASSES_RECIPE_RECIPE_H_
#define PASSES_RECIPE_RECIPE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>
#include "llvm/ADT/StringRef.h"
#include "ops/core/target.h"

namespace lockstep {

// Whether `glob`, in which * spans anything, matches `path` or the path of a module around it.
// Returns the outermost match.
std::optional<llvm::StringRef> matchPath(llvm::StringRef glob, llvm::StringRef path);

inline constexpr int64_t kMostStages = 64;

struct Recipe {
  // Settings for the parameters that a glob matches. A later group overrides an earlier one.
  struct Group {
    std::string match;
    std::optional<double> lr, weightDecay;
    std::optional<bool> frozen;

    bool operator==(const Group&) const = default;
  };

  // How many ranks lie along each axis, or 0 if the program is not divided along it.
  struct Mesh {
    int64_t tensor = 0, context = 0, pipeline = 0;
    bool automatic = false;  // the driver has yet to choose

    bool operator==(const Mesh&) const = default;
  };

  // How another plan divides a state that this one will share; see ls.state.
  struct Layout {
    int64_t rows = 0, inner = 0;
    std::optional<int64_t> stage;

    bool operator==(const Layout&) const = default;
  };

  std::string optimizer = "sgd";
  double lr = 1e-3;
  double momentum = 0;
  bool nesterov = false;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weightDecay = 0;
  std::optional<double> clipNorm;
  std::vector<Group> groups;
  std::string schedule = "constant";
  int64_t warmupSteps = 0;
  int64_t scheduleSteps = 0;
  std::optional<double> scheduleFactor;
  std::optional<double> ema;
  bool allowNonFinite = false;

  std::vector<std::string> recompute;
  int64_t zero = 0;
  int64_t microBatch = 0;  // rows; 0 for all at once
  bool inexactMicroBatch = false;
  std::string precision = "f32";
  double lossScale = 65536;
  int64_t lossScaleSteps = 2000;

  // By input. Null: every rank gets the whole input.
  std::map<std::string, std::optional<int64_t>> batchAxes;
  // Inputs and their axes whose extents may differ among ranks.
  std::set<std::pair<std::string, int64_t>> ragged;
  bool localStatistics = false;
  bool eval = false;

  Mesh mesh;
  std::map<std::string, int64_t> contextAxes;  // by input
  // Globs, and the axis along which the tensor axis divides their parameters, if any. A later one
  // overrides an earlier one.
  std::vector<std::pair<std::string, std::optional<int64_t>>> shards;
  std::map<std::string, Layout> layouts;  // by a state's name

  std::string target = "cpu";
  std::string cpu = "host";
  bool tf32 = false;
  std::string attention = "fused";

  struct Key {
    enum class Form : uint8_t { Number, Word, Switch, List };

    const char* name;
    Form form;
    const char* placeholder;
    const char* help;
    std::function<void(Recipe&, llvm::StringRef)> set;
    // The key's values, as `set` takes them.
    std::function<std::vector<std::string>(const Recipe&)> get;
  };
  static const std::vector<Key>& keys();

  // These throw a ProgramError that names the key.
  void set(llvm::StringRef key, llvm::StringRef value);
  void readToml(llvm::StringRef text, llvm::StringRef fileName);
  // Refuses settings that would silently be ignored.
  void validate() const;

  // Leaves out what is as by default, apart from the main keys.
  std::string toToml() const;

  Target describeTarget() const;
  bool trains() const { return !eval && optimizer != "none"; }
  bool usesTracedUpdate() const { return trains() && optimizer == "traced"; }
  bool scalesLoss() const { return precision == "f16" && trains(); }
  bool fusesAttention() const {
    return attention == "fused" && (!describeTarget().attentionInHalf || precision != "f32");
  }
  bool separatesMicroBatches() const { return microBatch > 0 && inexactMicroBatch && !eval; }
  // Whether the update itself depends on the checks, so that the host need not wait for them.
  bool guardsUpdates() const {
    return describeTarget().asynchronous && ragged.empty() && !separatesMicroBatches();
  }

  bool operator==(const Recipe&) const = default;
};

}  // namespace lockstep

#endif  // PASSES_RECIPE_RECIPE_H_
