#include "passes/recipe.h"

#include <array>
#include <charconv>
#include <cmath>
#include <sstream>

#include "llvm/ADT/StringExtras.h"
#include "ops/core/shape_inference.h"
#include "toml++/toml.h"

namespace lockstep {
namespace {

using llvm::StringRef;
using Form = Recipe::Key::Form;

double number(StringRef text) {
  double value = 0;
  expect(llvm::to_float(text, value) && !text.empty() && std::isfinite(value) && value >= 0,
         "a number of at least 0");
  return value;
}

double fraction(StringRef text) {
  const double value = number(text);
  expect(value < 1, "a number below 1");
  return value;
}

std::string word(StringRef text, std::initializer_list<StringRef> choices) {
  expect(llvm::is_contained(choices, text), "one of " + llvm::join(choices, ", "));
  return text.str();
}

void setBatchAxis(Recipe& recipe, StringRef text) {
  const auto [input, axis] = text.rsplit('=');
  uint32_t value = 0;
  expect(!input.empty() && (axis == "none" || !axis.getAsInteger(10, value)),
         "INPUT=AXIS or INPUT=none");
  recipe.batchAxes[input.str()] = axis == "none" ? std::nullopt : std::optional<int64_t>(value);
}

void addRagged(Recipe& recipe, StringRef text) {
  const auto [input, axis] = text.rsplit('=');
  uint32_t value = 0;
  expect(!input.empty() && !axis.getAsInteger(10, value), "INPUT=AXIS");
  recipe.ragged.emplace(input, value);
}

void setClipNorm(Recipe& recipe, StringRef text) {
  recipe.clipNorm = number(text);
  expect(recipe.clipNorm > 0, "a number above 0");
}

// The shortest text that reads back as the same number.
std::string spell(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
}

std::string spell(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  const std::optional<double> value = node.value<double>();
  expect(value.has_value(), "the value must be a number, a string or a boolean");
  return spell(*value);
}

const Recipe::Key& findKey(StringRef spelling) {
  std::string name = spelling.str();
  std::ranges::replace(name, '_', '-');
  const Recipe::Key& nearest = *std::ranges::min_element(
      Recipe::keys(), {},
      [&](const Recipe::Key& key) { return StringRef(name).edit_distance(key.name); });
  expect(name == nearest.name,
         "there is no recipe key '" + spelling + "'; the nearest is '" + nearest.name + "'");
  return nearest;
}

}  // namespace

const std::vector<Recipe::Key>& Recipe::keys() {
  static const std::vector<Key> table = {
      {"optimizer", Form::Word, "sgd|adam|adamw", "The update rule (default sgd)",
       [](Recipe& r, StringRef v) { r.optimizer = word(v, {"sgd", "adam", "adamw"}); }},
      {"lr", Form::Number, "X", "Learning rate (default 0.001)",
       [](Recipe& r, StringRef v) { r.lr = number(v); }},
      {"momentum", Form::Number, "X", "Momentum of sgd (default 0)",
       [](Recipe& r, StringRef v) { r.momentum = number(v); }},
      {"beta1", Form::Number, "X", "Decay of Adam's mean gradient (default 0.9)",
       [](Recipe& r, StringRef v) { r.beta1 = fraction(v); }},
      {"beta2", Form::Number, "X", "Decay of Adam's mean squared gradient (default 0.999)",
       [](Recipe& r, StringRef v) { r.beta2 = fraction(v); }},
      {"eps", Form::Number, "X", "Added to Adam's denominator (default 1e-8)",
       [](Recipe& r, StringRef v) { r.eps = number(v); }},
      {"weight-decay", Form::Number, "X", "Decoupled for adamw, else an L2 penalty (default 0)",
       [](Recipe& r, StringRef v) { r.weightDecay = number(v); }},
      {"clip-norm", Form::Number, "X", "Scale gradients down to this global norm (default: don't)",
       setClipNorm},
      {"batch-axis", Form::List, "INPUT=N|none",
       "The axis that holds an input's rows (default 0); with none, every device gets all of it",
       setBatchAxis},
      {"ragged", Form::List, "INPUT=N",
       "An axis whose extent may differ among processes that read their own data", addRagged},
      {"local-statistics", Form::Switch, "",
       "Batch norm uses each device's own rows, so results depend on the split",
       [](Recipe& r, StringRef v) { r.localStatistics = word(v, {"true", "false"}) == "true"; }},
      {"eval", Form::Switch, "", "Forward only, as after model.eval()",
       [](Recipe& r, StringRef v) { r.eval = word(v, {"true", "false"}) == "true"; }},
      {"target", Form::Word, "cpu", "The kind of device (default cpu)",
       [](Recipe& r, StringRef v) {
         expect(v != "cuda", "cpu: this build has no CUDA back end");
         r.target = word(v, {"cpu"});
       }},
      {"cpu", Form::Word, "host|avx512|avx2|portable",
       "Vector instructions to use (default host: the best that this machine has)",
       [](Recipe& r, StringRef v) { r.cpu = word(v, {"host", "avx512", "avx2", "portable"}); }},
  };
  return table;
}

void Recipe::set(StringRef key, StringRef value) {
  const Key& entry = findKey(key);
  try {
    entry.set(*this, value);
  } catch (const ProgramError& wanted) {
    throw ProgramError(StringRef(entry.name) + " is '" + value + "', but must be " + wanted.what());
  }
}

void Recipe::readToml(StringRef text, StringRef fileName) {
  toml::source_index line = 0;
  auto located = [&](StringRef message) {
    return ProgramError(fileName + ":" + llvm::Twine(line) + ": " + message);
  };
  try {
    std::set<const Key*> seen;
    for (const toml::table table = toml::parse(std::string_view(text));
         const auto& [name, node] : table) {
      line = node.source().begin.line;
      const Key& key = findKey(name.str());
      expect(seen.insert(&key).second, StringRef(key.name) + " is given twice");
      if (key.form == Form::List && node.is_array()) {
        for (const toml::node& item : *node.as_array()) set(key.name, spell(item));
      } else if (key.form == Form::List && node.is_table()) {
        for (const auto& [input, axis] : *node.as_table()) {
          set(key.name, std::string(input.str()) + "=" + spell(axis));
        }
      } else {
        set(key.name, spell(node));
      }
    }
  } catch (const toml::parse_error& error) {
    line = error.source().begin.line;
    throw located(error.description());
  } catch (const ProgramError& error) {
    throw located(error.what());
  }
}

void Recipe::validate() const {
  const Recipe plain;
  if (optimizer == "sgd") {
    expect(beta1 == plain.beta1 && beta2 == plain.beta2 && eps == plain.eps,
           "beta1, beta2 and eps belong to adam and adamw, but the optimizer is sgd");
  } else {
    expect(momentum == 0, "momentum belongs to sgd; " + optimizer + " takes beta1");
  }
}

std::string Recipe::toToml() const {
  std::ostringstream text;
  auto put = [&](const char* key, double value) { text << key << " = " << spell(value) << "\n"; };
  text << "optimizer = '" << optimizer << "'\n";
  put("lr", lr);
  if (optimizer == "sgd") {
    put("momentum", momentum);
  } else {
    put("beta1", beta1);
    put("beta2", beta2);
    put("eps", eps);
  }
  put("weight-decay", weightDecay);
  if (clipNorm) put("clip-norm", *clipNorm);
  toml::array axes;
  for (const auto& [input, axis] : batchAxes) {
    axes.push_back(input + "=" + (axis ? std::to_string(*axis) : "none"));
  }
  if (!axes.empty()) text << "batch-axis = " << axes << "\n";
  toml::array raggedAxes;
  for (const auto& [input, axis] : ragged) raggedAxes.push_back(input + "=" + std::to_string(axis));
  if (!raggedAxes.empty()) text << "ragged = " << raggedAxes << "\n";
  if (localStatistics) text << "local-statistics = true\n";
  if (eval) text << "eval = true\n";
  text << "target = '" << target << "'\ncpu = '" << cpu << "'\n";
  return text.str();
}

}  // namespace lockstep
