// Converts the kernels to the LLVM and NVVM dialects. Math functions become calls to libdevice.

#include "compiler/codegen/common/llvm_code.h"
#include "compiler/codegen/cuda/stages.h"
#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Vector/Transforms/LoweringPatterns.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace lockstep::cuda {

void convertToNvvm(Pass& pass) {
  mlir::MLIRContext* context = pass.b.getContext();
  mlir::RewritePatternSet expansions(context);
  mlir::vector::populateVectorBroadcastLoweringPatterns(expansions);
  const mlir::FrozenRewritePatternSet frozenExpansions(std::move(expansions));

  const mlir::LLVMTypeConverter types(context);
  mlir::RewritePatternSet conversions(context);
  addLlvmConversions(types, conversions);
  // Ahead of LLVM's own math, for much of which a GPU has no instruction.
  mlir::populateGpuToNVVMConversionPatterns(types, conversions, /*benefit=*/10);
  const mlir::FrozenRewritePatternSet frozenConversions(std::move(conversions));
  mlir::LLVMConversionTarget target(*context);
  target.addLegalDialect<mlir::NVVM::NVVMDialect>();

  // One at a time, since each adds its declarations to the module.
  for (auto kernel : llvm::to_vector(pass.program->getBlock()->getOps<mlir::LLVM::LLVMFuncOp>())) {
    expect(succeeded(mlir::applyPatternsGreedily(kernel, frozenExpansions)) &&
               succeeded(mlir::applyFullConversion(kernel, target, frozenConversions)),
           "a kernel could not be converted to NVVM");
  }
}

}  // namespace lockstep::cuda
