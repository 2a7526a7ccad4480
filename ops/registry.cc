#include "ops/registry.h"

#include "ops/assignment.h"
#include "ops/attention.h"
#include "ops/collectives.h"
#include "ops/contractions.h"
#include "ops/control_flow.h"
#include "ops/custom_gradient.h"
#include "ops/fourier.h"
#include "ops/fusion.h"
#include "ops/generators.h"
#include "ops/grouped.h"
#include "ops/indexing.h"
#include "ops/linear_algebra.h"
#include "ops/mesh.h"
#include "ops/normalization.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/precision.h"
#include "ops/program.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep {

void registerGraphDialect(mlir::DialectRegistry& registry) {
  registry.insert<GraphDialect>();
  registry.addExtension(+[](mlir::MLIRContext*, GraphDialect* dialect) {
    for (auto* add : {addAssignmentOps,    addAttentionOps,   addControlFlowOps,    addPrecisionOps,
                      addCollectiveOps,    addContractionOps, addCustomGradientOps, addFourierOps,
                      addFusionOps,        addGeneratorOps,   addGroupedOps,        addIndexingOps,
                      addLinearAlgebraOps, addMeshOps,        addNormalizationOps,  addPaddingOps,
                      addPointwiseOps,     addProgramOps,     addReductionOps,      addViewOps}) {
      add(*dialect);
    }
  });
}

}  // namespace lockstep
