// The table of a recipe's keys. A key that refuses a value throws what the value must be.

#include <array>
#include <charconv>
#include <cmath>
#include "llvm/ADT/StringExtras.h"
#include "ops/core/shape_inference.h"
#include "passes/recipe/recipe.h"

namespace lockstep {
namespace {

using llvm::StringRef;
using Key = Recipe::Key;
using Form = Key::Form;
using Words = std::vector<std::string>;

// Far above any real count, and exact as a double.
constexpr int64_t kMostCount = int64_t{1} << 40;

double number(StringRef text) {
  double value = 0;
  expect(llvm::to_float(text, value) && !text.empty() && std::isfinite(value) && value >= 0,
         "a number of at least 0");
  return value;
}

double positive(StringRef text) {
  expect(number(text) > 0, "a number above 0");
  return number(text);
}

double fraction(StringRef text) {
  expect(number(text) < 1, "a number below 1");
  return number(text);
}

double scale(StringRef text) {
  expect(number(text) >= 1 && number(text) <= 0x1p100, "a number from 1 to 2^100");
  return number(text);
}

template <int64_t Least, int64_t Most = kMostCount>
int64_t whole(StringRef text) {
  double value = 0;
  expect(llvm::to_float(text, value) && !text.empty() && value == std::floor(value) &&
             value >= Least && value <= Most,
         "a whole number from " + llvm::Twine(Least) + " to " + llvm::Twine(Most));
  return static_cast<int64_t>(value);
}

bool truth(StringRef text) {
  expect(text == "true" || text == "false", "one of true, false");
  return text == "true";
}

// The shortest text that reads back as the same value.
Words spell(double value) {
  std::array<char, 32> text{};
  // TOML would take plain digits for an integer, and one this large for no float.
  if (value >= 0x1p53) {
    return {{text.data(),
             std::to_chars(text.begin(), text.end(), value, std::chars_format::scientific).ptr}};
  }
  return {{text.data(), std::to_chars(text.begin(), text.end(), value).ptr}};
}
Words spell(int64_t value) { return {std::to_string(value)}; }
Words spell(bool value) { return {value ? "true" : "false"}; }
template <typename T>
Words spell(const std::optional<T>& value) {
  return value ? spell(*value) : Words();
}

template <typename Field, typename Parse>
Key numeric(const char* name, Field Recipe::* field, Parse parse, const char* placeholder,
            const char* help) {
  return {name,
          Form::Number,
          placeholder,
          help,
          [=](Recipe& r, StringRef text) { r.*field = parse(text); },
          [=](const Recipe& r) { return spell(r.*field); }};
}

Key toggle(const char* name, bool Recipe::* field, const char* help) {
  Key key = numeric(name, field, truth, "", help);
  key.form = Form::Switch;
  return key;
}

Key choice(const char* name, std::string Recipe::* field, const char* choices, const char* help) {
  auto set = [=](Recipe& r, StringRef text) {
    llvm::SmallVector<StringRef> words;
    StringRef(choices).split(words, '|');
    expect(llvm::is_contained(words, text), "one of " + llvm::join(words, ", "));
    r.*field = text.str();
  };
  return {name, Form::Word, choices, help, set, [=](const Recipe& r) { return Words{r.*field}; }};
}

void setBatchAxis(Recipe& recipe, StringRef text) {
  const auto [input, axis] = text.rsplit('=');
  uint32_t value = 0;
  expect(!input.empty() && (axis == "none" || !axis.getAsInteger(10, value)),
         "INPUT=AXIS or INPUT=none");
  recipe.batchAxes[input.str()] = axis == "none" ? std::nullopt : std::optional<int64_t>(value);
}

Words getBatchAxes(const Recipe& recipe) {
  Words words;
  for (const auto& [input, axis] : recipe.batchAxes)
    words.push_back(input + "=" + (axis ? std::to_string(*axis) : "none"));
  return words;
}

void addRagged(Recipe& recipe, StringRef text) {
  const auto [input, axis] = text.rsplit('=');
  uint32_t value = 0;
  expect(!input.empty() && !axis.getAsInteger(10, value), "INPUT=AXIS");
  recipe.ragged.emplace(input, value);
}

Words getRagged(const Recipe& recipe) {
  Words words;
  for (const auto& [input, axis] : recipe.ragged)
    words.push_back(input + "=" + std::to_string(axis));
  return words;
}

void setMesh(Recipe& recipe, StringRef text) {
  constexpr const char* kForm =
      "auto, none, or any of tensor=N, context=N and pipeline=N with commas between them";
  if (text == "auto" || text == "none") {
    recipe.mesh = {.automatic = text == "auto"};
    return;
  }
  for (const StringRef setting : llvm::split(text, ',')) {
    const auto [name, value] = setting.split('=');
    const StringRef axis = name.trim();
    expect(llvm::is_contained({"tensor", "context", "pipeline"}, axis) && !value.empty(), kForm);
    if (axis == "pipeline") {
      const int64_t stages = whole<1, kMostStages>(value.trim());
      recipe.mesh.pipeline = stages > 1 ? stages : 0;
    } else {
      (axis == "tensor" ? recipe.mesh.tensor : recipe.mesh.context) = whole<1, 1024>(value.trim());
    }
  }
}

Words getMesh(const Recipe& recipe) {
  Words words;
  if (recipe.mesh.automatic) words.emplace_back("auto");
  for (const auto& [name, ranks] :
       {std::pair("tensor=", recipe.mesh.tensor), std::pair("context=", recipe.mesh.context),
        std::pair("pipeline=", recipe.mesh.pipeline)}) {
    if (ranks > 0) words.push_back(name + std::to_string(ranks));
  }
  return words;
}

void setContextAxis(Recipe& recipe, StringRef text) {
  const auto [input, axis] = text.rsplit('=');
  uint32_t value = 0;
  expect(!input.empty() && !axis.getAsInteger(10, value), "INPUT=AXIS");
  recipe.contextAxes[input.str()] = value;
}

Words getContextAxes(const Recipe& recipe) {
  Words words;
  for (const auto& [input, axis] : recipe.contextAxes)
    words.push_back(input + "=" + std::to_string(axis));
  return words;
}

void addShard(Recipe& recipe, StringRef text) {
  const auto [glob, axis] = text.rsplit('=');
  uint32_t value = 0;
  expect(!glob.empty() && (axis == "none" || !axis.getAsInteger(10, value)),
         "GLOB=AXIS or GLOB=none");
  const std::pair shard(glob.str(), axis == "none" ? std::nullopt : std::optional<int64_t>(value));
  std::erase(recipe.shards, shard);
  recipe.shards.push_back(shard);
}

Words getShards(const Recipe& recipe) {
  Words words;
  for (const auto& [glob, axis] : recipe.shards)
    words.push_back(glob + "=" + (axis ? std::to_string(*axis) : "none"));
  return words;
}

void setLayout(Recipe& recipe, StringRef text) {
  const auto [name, numbers] = text.rsplit('=');
  llvm::SmallVector<StringRef> words;
  numbers.split(words, ',');
  expect(!name.empty() && words.size() == 3, "STATE=ROWS,INNER,STAGE");
  const int64_t stage = whole<-1, kMostStages - 1>(words[2]);
  recipe.layouts[name.str()] = {whole<0>(words[0]), whole<0>(words[1]),
                                stage < 0 ? std::nullopt : std::optional(stage)};
}

Words getLayouts(const Recipe& recipe) {
  Words words;
  for (const auto& [name, layout] : recipe.layouts) {
    words.push_back(name + "=" + std::to_string(layout.rows) + "," + std::to_string(layout.inner) +
                    "," + std::to_string(layout.stage.value_or(-1)));
  }
  return words;
}

void addRecompute(Recipe& recipe, StringRef glob) {
  expect(!glob.empty(), "a glob on module paths");
  if (!llvm::is_contained(recipe.recompute, glob)) recipe.recompute.push_back(glob.str());
}

void addGroup(Recipe& recipe, StringRef text) {
  constexpr const char* kForm =
      "GLOB:SETTINGS, with any of lr=X, weight-decay=X and frozen, and commas between them";
  const auto [glob, settings] = text.rsplit(':');
  expect(!glob.empty() && !settings.empty(), kForm);
  Recipe::Group group{glob.str()};
  for (const StringRef setting : llvm::split(settings, ',')) {
    const auto [name, value] = setting.trim().split('=');
    if (name == "lr") {
      group.lr = number(value);
    } else if (name == "weight-decay" || name == "weight_decay") {
      group.weightDecay = number(value);
    } else {
      expect(name == "frozen", kForm);
      group.frozen = !setting.contains('=') || truth(value);
    }
  }
  std::erase(recipe.groups, group);
  recipe.groups.push_back(group);
}

Words getGroups(const Recipe& recipe) {
  Words words;
  for (const Recipe::Group& group : recipe.groups) {
    Words settings;
    for (const auto& [name, values] :
         {std::pair("lr=", spell(group.lr)), std::pair("weight-decay=", spell(group.weightDecay)),
          std::pair("frozen=", spell(group.frozen))}) {
      for (const std::string& value : values) settings.push_back(name + value);
    }
    words.push_back(group.match + ":" + llvm::join(settings, ","));
  }
  return words;
}

}  // namespace

const std::vector<Key>& Recipe::keys() {
  static const std::vector<Key> table = {
      choice("optimizer", &Recipe::optimizer, "sgd|adam|adamw|traced|none",
             "The update rule (default: traced, if the archive holds an optimizer, and otherwise "
             "sgd); with none, only what forward writes changes"),
      numeric("lr", &Recipe::lr, number, "X", "Learning rate (default 0.001)"),
      numeric("momentum", &Recipe::momentum, number, "X", "Momentum of sgd (default 0)"),
      toggle("nesterov", &Recipe::nesterov, "Use Nesterov's momentum"),
      numeric("beta1", &Recipe::beta1, fraction, "X",
              "Decay of Adam's mean gradient (default 0.9)"),
      numeric("beta2", &Recipe::beta2, fraction, "X",
              "Decay of Adam's mean squared gradient (default 0.999)"),
      numeric("eps", &Recipe::eps, number, "X", "Added to Adam's denominator (default 1e-8)"),
      numeric("weight-decay", &Recipe::weightDecay, number, "X",
              "Decoupled for adamw (default 0.01), else an L2 penalty (default 0)"),
      numeric("clip-norm", &Recipe::clipNorm, positive, "X",
              "Scale gradients down to this global norm (default: don't)"),
      {"group", Form::List, "GLOB:SETTINGS",
       "Settings of their own for some parameters, such as '*.bias:weight-decay=0,lr=0.1' or "
       "'backbone:frozen'",
       addGroup, getGroups},
      choice("schedule", &Recipe::schedule, "constant|cosine|linear|step",
             "How the learning rate falls after the warm-up (default constant)"),
      numeric("warmup-steps", &Recipe::warmupSteps, whole<0>, "N",
              "Steps over which the learning rate rises in a line (default 0)"),
      numeric("schedule-steps", &Recipe::scheduleSteps, whole<0>, "N",
              "Where cosine and linear end, warm-up included; for step, the steps between drops"),
      numeric("schedule-factor", &Recipe::scheduleFactor, number, "X",
              "The share of the rate at which cosine and linear end (default 0); for step, the "
              "share that each drop leaves (default 0.1)"),
      numeric("ema", &Recipe::ema, fraction, "X",
              "Keep an average of the weights, of which this share survives each step (default: "
              "don't)"),
      toggle("allow-non-finite", &Recipe::allowNonFinite,
             "Train on when the loss or a gradient is NaN or infinite, or a buffer becomes NaN"),
      {"recompute", Form::List, "GLOB",
       "Modules whose activations are computed again for the backward pass, not kept", addRecompute,
       [](const Recipe& r) { return r.recompute; }},
      numeric("zero", &Recipe::zero, whole<0, 3>, "0|1|2|3",
              "Shard among the devices: 1 the optimiser's state, 2 gradients too, 3 weights too"),
      numeric(
          "micro-batch", &Recipe::microBatch, whole<0>, "ROWS",
          "Each device works on this many of its rows at a time, with the whole batch's result"),
      toggle("inexact-micro-batch", &Recipe::inexactMicroBatch,
             "Each micro-batch is a batch of its own, and their results are averaged"),
      choice("precision", &Recipe::precision, "f32|bf16|f16",
             "The type in which products and convolutions are taken (default f32)"),
      numeric("loss-scale", &Recipe::lossScale, scale, "X",
              "The first loss scale of f16 (default 65536)"),
      numeric("loss-scale-steps", &Recipe::lossScaleSteps, whole<1>, "N",
              "Steps without overflow after which the loss scale doubles (default 2000)"),
      {"batch-axis", Form::List, "INPUT=N|none",
       "The axis that holds an input's rows (default 0); with none, every device gets all of it",
       setBatchAxis, getBatchAxes},
      {"ragged", Form::List, "INPUT=N",
       "An axis whose extent may differ among processes that read their own data", addRagged,
       getRagged},
      toggle("local-statistics", &Recipe::localStatistics,
             "Batch norm uses each device's own rows, so results depend on the split"),
      {"mesh", Form::List, "AXIS=N,...|auto",
       "Divide the model too, along any of tensor, context and pipeline, such as "
       "tensor=2,pipeline=2; the data axis takes the other devices",
       setMesh, getMesh},
      {"context-axis", Form::List, "INPUT=N", "The axis of an input that --mesh context divides",
       setContextAxis, getContextAxes},
      {"shard", Form::List, "GLOB=N|none",
       "The axis along which --mesh tensor divides some parameters (default: it chooses)", addShard,
       getShards},
      {"layout", Form::List, "STATE=ROWS,INNER,STAGE",
       "How another plan divides a state that this one shares, as --like sets it", setLayout,
       getLayouts},
      toggle("eval", &Recipe::eval, "Forward only, as after model.eval()"),
      choice("target", &Recipe::target, "cpu|cuda", "The kind of device (default cpu)"),
      choice("cpu", &Recipe::cpu, "host|avx512|avx2|portable",
             "Vector instructions to use (default host: the best that this machine has)"),
      toggle("tf32", &Recipe::tf32,
             "On a GPU, let float32 products and convolutions use TensorFloat-32"),
      choice("attention", &Recipe::attention, "fused|generated",
             "Whether attention is one call that stores no scores, where that is possible (default "
             "fused)"),
  };
  return table;
}

}  // namespace lockstep
