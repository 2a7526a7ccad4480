// What an op is told when a pass asks it to rewrite itself.

#ifndef OPS_CORE_REWRITE_OPTIONS_H_
#define OPS_CORE_REWRITE_OPTIONS_H_

#include <functional>

#include "mlir/IR/Value.h"
#include "ops/core/target.h"

namespace lockstep {

struct RewriteOptions {
  Target target;
  bool fusesAttention = false;    // at the recipe's precision
  bool mayFuseAttention = false;  // at another, which the model has chosen
  bool localStatistics = false;
  bool tf32 = false;
  // Whether the backward pass will ask for the value's gradient.
  std::function<bool(mlir::Value)> needsGradient;
};

}  // namespace lockstep

#endif  // OPS_CORE_REWRITE_OPTIONS_H_
