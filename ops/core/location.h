// Where an op came from in the user's program: loc("encoder.2"("model.py":41:0)). Inside
// a checkpoint it is loc(fused<N>[...]), and in a pipeline loc(fused<"stage N">[...]) around that.

#ifndef OPS_CORE_LOCATION_H_
#define OPS_CORE_LOCATION_H_

#include <optional>
#include <string>

#include "mlir/IR/Location.h"

namespace lockstep {

// The module path under which reports show the ops of clipping and the update.
inline constexpr llvm::StringLiteral kOptimizerModule = "optimizer";

struct SourceLine {
  std::string file;  // empty if unknown
  unsigned line = 0;
  std::string module;      // such as "encoder.2"; empty for the top module
  int64_t checkpoint = 0;  // numbers the calls of torch.utils.checkpoint, from 1
  // Of a pipeline. Like the rest it passes to every op that is made for this one, such as its
  // gradient.
  std::optional<int64_t> stage;
};

mlir::Location makeLocation(mlir::MLIRContext* context, const SourceLine& source);
SourceLine sourceOf(mlir::Location location);

// An identifier for the location: the end of its module path, and its line.
inline constexpr llvm::StringLiteral kNowhere = "nowhere";
std::string aliasFor(mlir::Location location);

}  // namespace lockstep

#endif  // OPS_CORE_LOCATION_H_
