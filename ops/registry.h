// Makes Lockstep's dialects, with all their op families, known to MLIR.

#ifndef OPS_REGISTRY_H_
#define OPS_REGISTRY_H_

#include "mlir/IR/DialectRegistry.h"

namespace lockstep {

void registerGraphDialect(mlir::DialectRegistry& registry);

}  // namespace lockstep

#endif  // OPS_REGISTRY_H_
