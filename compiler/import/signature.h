// The frame around the graph: its inputs and states before the first node, its outputs and last
// writes after the last.
//
// Inputs and states are row-major here. One that was not at export reaches the graph as a copy in
// its old order, so that the views of it stay legal.

#ifndef COMPILER_IMPORT_SIGNATURE_H_
#define COMPILER_IMPORT_SIGNATURE_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "compiler/import/context.h"
#include "compiler/import/weights.h"
#include "compiler/model.h"

namespace lockstep::pt2 {

class Signature {
 public:
  Signature(Context& context, const ExportedProgram& program)
      : context_(context), program_(program) {}

  // Returns the graph's inputs.
  std::vector<Object> begin();
  // Puts the states' first values in `model`.
  void readWeights(const Archive& archive, Model& model) const;
  // Takes the graph's outputs. Returns the names of those that could each be the loss, if it is not
  // clear which is.
  std::vector<std::string> finish(llvm::ArrayRef<Object> results);

 private:
  struct State {
    StoredView view;
    std::vector<std::string> names;
    InputSpec::Kind kind;
    bool trainable;
    bool hollow;          // the archive lacks its value
    Tensor stored, seen;  // the ls.state, and what the graph sees
  };

  const TensorMeta* metaOf(const Argument& argument) const;
  Size newSymbol(llvm::StringRef input, const llvm::Twine& suffix, const SymInt& size);
  Size inputExtent(llvm::StringRef input, size_t axis, const SymInt& size);
  void addInputs();
  std::optional<int64_t> batchAxisOf(const std::string& input, size_t rank) const;
  const Payload& payloadOf(const std::string& name, InputSpec::Kind kind) const;
  void addState(const std::string& name, InputSpec::Kind kind);
  bool isAveraged(const State& state) const;
  bool trainsAs(const InputSpec& spec) const;
  void expectTiesAreParameters() const;
  void expectNoLostTies() const;
  Object argumentFor(const InputSpec& spec, const Argument& argument);
  std::vector<std::string> addOutputs(llvm::ArrayRef<Object> results);
  void expectNoSharedWrites() const;

  Context& context_;
  const ExportedProgram& program_;
  std::set<std::string> symbols_;
  std::vector<Condition> divisibility_;
  std::map<std::string, Tensor> inputs_;
  std::vector<State> states_;
  std::map<std::string, size_t> stateByName_;
  std::map<StoredView, size_t> stateByView_;
};

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_SIGNATURE_H_
