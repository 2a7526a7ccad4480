#ifndef COMPILER_IMPORT_USED_NAMES_H_
#define COMPILER_IMPORT_USED_NAMES_H_

#include "compiler/import/exported_program.h"
#include "llvm/ADT/DenseSet.h"

namespace lockstep::pt2 {

// The names of the values that a node reads or the graph returns. They point into the graph.
inline llvm::DenseSet<llvm::StringRef> usedNames(const Graph& graph) {
  llvm::DenseSet<llvm::StringRef> names;
  auto add = [&](const Argument& x) {
    if (x.kind == Argument::Kind::Name) names.insert(x.text);
  };
  llvm::for_each(graph.outputs, add);
  for (const Node& node : graph.nodes) {
    for (const Argument& input : llvm::make_second_range(node.inputs)) {
      add(input);
      llvm::for_each(input.items, add);
    }
  }
  return names;
}

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_USED_NAMES_H_
