// Reads a `torch.export` archive into the graph dialect. Nothing past this folder knows about ATen.
//
//   archive            the zip file, and what a foreign file looks like
//   exported_program   its JSON as plain structs
//   weights            its raw tensors, ties and overlaps
//   signature, guards  inputs, states, outputs and the conditions on sizes
//   update             an optimiser's step, if one was traced
//   lost_backward      custom gradients that torch.export has dropped
//   graph_importer     the walk over the nodes: aliasing, no-grad regions, the one report
//   op_table, aten_*   each op as a few lines over the primitives, one file a family

#ifndef COMPILER_IMPORT_IMPORT_H_
#define COMPILER_IMPORT_IMPORT_H_

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "compiler/model.h"
#include "mlir/IR/MLIRContext.h"

namespace lockstep {

// Reports what is wrong through the context's diagnostics. The graph dialect must be loaded.
std::optional<Model> importArchive(const std::filesystem::path& path, mlir::MLIRContext& context);

// Such as "aten.add.Tensor", sorted. The in-place form of each is supported without being listed.
std::vector<std::string> supportedOps();

}  // namespace lockstep

#endif  // COMPILER_IMPORT_IMPORT_H_
