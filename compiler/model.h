// What an importer hands to the compiler.

#ifndef COMPILER_MODEL_H_
#define COMPILER_MODEL_H_

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace lockstep {

struct Model {
  // Holds one ls.program, and perhaps the graph of another mode; see modes.h.
  mlir::OwningOpRef<mlir::ModuleOp> module;
  // The row-major first value of each ls.state without an `init`, under each of its names.
  std::map<std::string, std::span<const std::byte>> weights;
  // Parameters and buffers get no first values; whoever runs the plan must bring them. So must they
  // the constants that `weights` lacks.
  bool lacksWeights = false;
  // Whatever keeps those bytes alive.
  std::vector<std::shared_ptr<const void>> storage;
  // Each input's shape in the example that an archive was exported with.
  std::map<std::string, std::vector<int64_t>> exampleShapes;
};

}  // namespace lockstep

#endif  // COMPILER_MODEL_H_
