// How to train and what to compile for. One table of keys serves the TOML file, the flags of
// `lockstep compile` and the copy that a program carries in its `recipe` attribute.

#ifndef PASSES_RECIPE_H_
#define PASSES_RECIPE_H_

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "llvm/ADT/StringRef.h"

namespace lockstep {

struct Recipe {
  std::string optimizer = "sgd";
  double lr = 1e-3;
  double momentum = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weightDecay = 0;
  std::optional<double> clipNorm;
  // By input. Null: every rank gets the whole input.
  std::map<std::string, std::optional<int64_t>> batchAxes;
  // Inputs and their axes whose extents may differ among ranks.
  std::set<std::pair<std::string, int64_t>> ragged;
  bool localStatistics = false;
  bool eval = false;
  std::string target = "cpu";
  std::string cpu = "host";

  struct Key {
    enum class Form : uint8_t { Number, Word, Switch, List };
    const char* name;
    Form form;
    const char* placeholder;
    const char* help;
    void (*set)(Recipe&, llvm::StringRef);
  };
  static const std::vector<Key>& keys();

  // These throw a ProgramError that names the key.
  void set(llvm::StringRef key, llvm::StringRef value);
  void readToml(llvm::StringRef text, llvm::StringRef fileName);
  // Refuses settings that the chosen optimiser would silently ignore.
  void validate() const;

  std::string toToml() const;
  bool operator==(const Recipe&) const = default;
};

}  // namespace lockstep

#endif  // PASSES_RECIPE_H_
