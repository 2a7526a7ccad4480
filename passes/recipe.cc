#include "passes/recipe.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <sstream>
#include "llvm/ADT/StringExtras.h"
#include "ops/core/shape_inference.h"
#include "toml++/toml.h"

namespace lockstep {
namespace {

using llvm::StringRef;
using Form = Recipe::Key::Form;

bool matches(StringRef glob, StringRef text) {
  if (!glob.contains('*')) return glob == text;
  llvm::SmallVector<StringRef> parts;
  glob.split(parts, '*');
  if (!text.consume_front(parts.front()) || !text.consume_back(parts.back())) return false;
  for (const StringRef part : llvm::ArrayRef(parts).drop_front().drop_back()) {
    const size_t at = text.find(part);
    if (at == StringRef::npos) return false;
    text = text.drop_front(at + part.size());
  }
  return true;
}

std::string spell(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  const std::optional<double> value = node.value<double>();
  expect(value.has_value(), "the value must be a number, a string or a boolean");
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), *value).ptr};
}

// The one of `names` that is spelled so, with _ for - if need be.
size_t findName(StringRef spelling, llvm::ArrayRef<StringRef> names, StringRef what) {
  std::string name = spelling.str();
  std::ranges::replace(name, '_', '-');
  const StringRef* nearest = std::ranges::min_element(
      names, {}, [&](StringRef known) { return known.edit_distance(name); });
  expect(name == *nearest,
         "there is no " + what + " key '" + spelling + "'; the nearest is '" + *nearest + "'");
  return nearest - names.begin();
}

const Recipe::Key& findKey(StringRef spelling) {
  const auto names = llvm::map_to_vector(
      Recipe::keys(), [](const Recipe::Key& key) { return StringRef(key.name); });
  return Recipe::keys()[findName(spelling, names, "recipe")];
}

// A [[group]] table, as its flag is written.
std::string spellGroup(const toml::table& table) {
  constexpr std::array<StringRef, 4> kNames = {"match", "lr", "weight-decay", "frozen"};
  std::string glob;
  std::vector<std::string> settings;
  for (const auto& [spelling, value] : table) {
    const StringRef name = kNames[findName(spelling.str(), kNames, "group")];
    if (name == "match") {
      glob = spell(value);
    } else {
      settings.push_back((name + "=" + spell(value)).str());
    }
  }
  expect(!glob.empty() && !settings.empty(),
         "a group needs `match`, and lr, weight-decay or frozen");
  return glob + ":" + llvm::join(settings, ",");
}

std::vector<std::string> valuesOf(const Recipe::Key& key, const toml::node& node) {
  if (key.form != Form::List || node.is_value()) return {spell(node)};
  std::vector<std::string> values;
  if (const toml::array* items = node.as_array()) {
    for (const toml::node& item : *items) llvm::append_range(values, valuesOf(key, item));
  } else if (StringRef(key.name) == "group") {
    values.push_back(spellGroup(*node.as_table()));
  } else {
    for (const auto& [input, axis] : *node.as_table())
      values.push_back(std::string(input.str()) + "=" + spell(axis));
  }
  return values;
}

}  // namespace

std::optional<StringRef> matchPath(StringRef glob, StringRef path) {
  for (size_t end = path.find('.'); !path.empty(); end = path.find('.', end + 1)) {
    if (matches(glob, path.take_front(end))) return path.take_front(end);
    if (end == StringRef::npos) break;
  }
  return std::nullopt;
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
  constexpr size_t kLongest = size_t{1} << 20;
  expect(text.size() <= kLongest, fileName + " is over 1 MiB long, which no recipe is");
  expect(!text.starts_with("\xff\xfe") && !text.starts_with("\xfe\xff"),
         fileName + " is in UTF-16; save it as UTF-8");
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
      for (const std::string& value : valuesOf(key, node)) set(key.name, value);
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
  if (optimizer == "none") {
    expect(std::tie(momentum, beta1, beta2, eps) ==
               std::tie(plain.momentum, plain.beta1, plain.beta2, plain.eps),
           "momentum, beta1, beta2 and eps need an optimizer, but it is none");
  } else if (optimizer == "sgd") {
    expect(beta1 == plain.beta1 && beta2 == plain.beta2 && eps == plain.eps,
           "beta1, beta2 and eps belong to adam and adamw, but the optimizer is sgd");
  } else {
    expect(momentum == 0, "momentum belongs to sgd; " + optimizer + " takes beta1");
  }
  expect(!nesterov || momentum > 0, "nesterov needs sgd with a momentum above 0");
  if (schedule == "constant") {
    expect(scheduleSteps == 0 && !scheduleFactor,
           "schedule-steps and schedule-factor need a schedule: cosine, linear or step");
  } else if (schedule == "step") {
    expect(scheduleSteps > 0, "the step schedule needs schedule-steps, the steps between drops");
  } else {
    expect(scheduleSteps > warmupSteps,
           "the " + schedule +
               " schedule needs schedule-steps, the step at which it ends, above warmup-steps");
  }
  expect(microBatch > 0 || !inexactMicroBatch, "inexact-micro-batch needs micro-batch");
  expect(precision == "f16" ||
             (lossScale == plain.lossScale && lossScaleSteps == plain.lossScaleSteps),
         "loss-scale and loss-scale-steps belong to precision f16");
}

std::string Recipe::toToml() const {
  std::ostringstream text;
  for (const Key& key : keys()) {
    const std::vector<std::string> values = key.get(*this);
    const bool main =
        llvm::is_contained<StringRef>({"optimizer", "lr", "weight-decay", "target"}, key.name);
    if (!main && values == key.get(Recipe())) continue;
    text << key.name << " = ";
    if (key.form == Form::List) {
      toml::array items;
      for (const std::string& value : values) items.push_back(value);
      text << items << "\n";
    } else {
      text << (key.form == Form::Word ? "'" + values[0] + "'" : values[0]) << "\n";
    }
  }
  return text.str();
}

}  // namespace lockstep
