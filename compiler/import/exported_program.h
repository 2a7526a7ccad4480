// The JSON of an archive, as plain structs.
//
// Reading checks each field's type and nothing of its meaning: names may dangle and numbers may be
// absurd. The format is defined by PyTorch's torch/_export/serde/schema.py.

#ifndef COMPILER_IMPORT_EXPORTED_PROGRAM_H_
#define COMPILER_IMPORT_EXPORTED_PROGRAM_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compiler/import/archive.h"
#include "compiler/import/stack_trace.h"
#include "ops/core/location.h"

namespace lockstep::pt2 {

struct SymInt {
  std::string expression;       // as SymPy spells it; empty for a literal
  std::optional<int64_t> hint;  // the value for the example inputs; none if it depends on data
  bool operator==(const SymInt&) const = default;
};

struct TensorMeta {
  int64_t dtype = 0;
  bool requiresGrad = false;
  bool strided = true;
  std::vector<SymInt> sizes, strides;  // equally many
  SymInt offset;
};

struct Graph;

struct Argument {
  // A Name refers to a tensor or a number of the graph. Enumerations are Integers.
  enum class Kind : uint8_t { None, Name, Truth, Integer, Real, Text, List, Graph, Complex, Other };
  Kind kind = Kind::None;
  std::string text;  // also the name, and what kind of Other it is
  int64_t integer = 0;
  double real = 0, imaginary = 0;
  std::vector<Argument> items;
  std::shared_ptr<const Graph> graph;
};

struct Node {
  std::string target;  // such as "aten.add.Tensor"
  // Those left at their defaults are missing.
  std::vector<std::pair<std::string, Argument>> inputs;
  std::vector<Argument> outputs;  // with lists flattened
  SourceLine source;
  std::vector<Frame> frames;  // the calls of functions named `forward` around it
  size_t modules = 0;         // how many calls of the model's modules are around it
};

struct Graph {
  std::vector<Argument> inputs, outputs;
  std::vector<Node> nodes;
  std::map<std::string, TensorMeta> tensors;
  std::map<std::string, SymInt> integers;
};

// Whether a node reads the value of this name, or the graph returns it.
bool isUsed(const Graph& graph, const std::string& name);

// The way from a nest of lists, dicts and records to one leaf.
struct PathStep {
  std::string key;  // empty in a list or a plain tuple
  size_t index = 0;
  bool inTuple = false;  // a named one
};
using Path = std::vector<PathStep>;

// A stored tensor.
struct Payload {
  std::string entry;  // in the archive
  bool pickled = false;
  bool parameter = false;
  bool hollow = false;  // it is on the meta device, so the archive only describes it
  TensorMeta meta;
};

struct InputSpec {
  enum class Kind : uint8_t { User, Parameter, Buffer, Constant };
  Kind kind = Kind::User;
  std::string state;  // the name in the module, of all but the user's
  Path path;          // of the user's; it starts with the name of forward's argument
};

struct OutputSpec {
  // Nothing reads an input after the step, so its new value is not stored.
  enum class Kind : uint8_t { User, StateMutation, InputMutation };
  Kind kind = Kind::User;
  std::string target;  // of a mutation
  Path path;           // of the user's
};

struct Range {
  std::optional<int64_t> lower, upper;
};

// A condition on the archive's size symbols, as Python source.
struct Guard {
  std::string condition;
  SourceLine source;
  bool branch = false;  // the model's own Python asked; otherwise an op did
};

// What lockstep.export knows and torch.export does not record.
struct Annotations {
  std::vector<Guard> guards;                                // all that matter
  std::map<std::string, std::optional<int64_t>> batchAxes;  // by input, where it is not 0

  // The rest comes only from lockstep.compile.
  bool ofTrainer = false;          // which brings the values of hollow constants itself
  std::set<std::string> averaged;  // see ls.state
  bool keepsOutputs = false;
  std::optional<int64_t> round;  // see ls.program
};

// An optimiser's step, as a function from the old states and the gradients to the new states.
struct Update {
  struct Input {
    enum class Kind : uint8_t { Parameter, Gradient, Reached, Optimizer, Hyperparameter };
    Kind kind;
    std::string state;  // for a gradient, and for whether there is one, its parameter
    // The first value of the optimiser's own states: the bytes in this entry, or else `fill`.
    std::string entry;
    double fill = 0;
  };
  Graph graph;
  std::vector<Input> inputs;         // one for each of the graph's
  std::vector<std::string> outputs;  // likewise: the states that they replace
};

struct ExportedProgram {
  Graph graph;
  std::vector<InputSpec> inputs;    // one for each of the graph's
  std::vector<OutputSpec> outputs;  // likewise
  std::map<std::string, Range> ranges;
  std::vector<std::string> guards;
  std::map<std::string, Payload> weights;    // the state_dict
  std::map<std::string, Payload> constants;  // every other stored tensor
  std::optional<Annotations> annotations;
};

struct Programs {
  ExportedProgram main;
  // The model after `model.eval()`, if that is known to differ; or why it could not be captured.
  std::optional<ExportedProgram> evaluation;
  std::string evaluationRefusal;
  std::optional<Update> update;
};

Programs readPrograms(const Archive& archive);

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_EXPORTED_PROGRAM_H_
