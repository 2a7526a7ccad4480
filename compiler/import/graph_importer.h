// The walk over a graph's nodes. It gives every entry of the op table the same treatment:
//
// - A result that is fresh memory in PyTorch is fresh here, with its axes in the same order, so the
//   same views are legal and the same writes are seen.
// - An in-place op is its plain form and a write.
// - Without gradients, results are detached.
// - Each result is compared with the type that the archive records.
//
// A node that is unsupported gets a stand-in and the walk goes on, so that one report has them all.

#ifndef COMPILER_IMPORT_GRAPH_IMPORTER_H_
#define COMPILER_IMPORT_GRAPH_IMPORTER_H_

#include <optional>
#include <vector>

#include "compiler/import/context.h"

namespace lockstep::pt2 {

// Returns the graph's outputs, or reports diagnostics and returns nothing.
std::optional<std::vector<Object>> importGraph(Context& context, const Graph& graph,
                                               llvm::ArrayRef<Object> arguments);

// For an argument that is neither a name nor a list.
Object literalObject(const Argument& argument);

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_GRAPH_IMPORTER_H_
