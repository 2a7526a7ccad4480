// Converts the kernels to the LLVM dialect. The common float32 functions become polynomials, which
// stay in vector registers. The rest call libm for each lane, and are as exact as it is.

#include "compiler/codegen/common/llvm_code.h"
#include "compiler/codegen/cpu/approximations.h"
#include "compiler/codegen/cpu/stages.h"
#include "llvm/ADT/StringSet.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/Vector/Transforms/LoweringPatterns.h"
#include "mlir/IR/Threading.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace lockstep::cpu {
namespace {

namespace LLVM = mlir::LLVM;
namespace math = mlir::math;
using mlir::Operation;
using mlir::Value;

bool hasPolynomial(llvm::StringRef name) {
  return llvm::is_contained({"exp", "expm1", "log", "log1p", "tanh", "erf"},
                            name.contains('.') ? name.rsplit('.').second : name);
}

bool needsLibm(Operation* op) {
  if (!llvm::isa<math::MathDialect>(op->getDialect()) ||
      llvm::isa<math::AbsFOp, math::AbsIOp, math::SqrtOp, math::FloorOp, math::CeilOp,
                math::TruncOp, math::CopySignOp, math::RoundEvenOp, math::FmaOp>(op)) {
    return false;
  }
  return !mlir::getElementTypeOrSelf(op->getResult(0)).isF32() ||
         !hasPolynomial(op->getName().getStringRef());
}

void callLibm(Operation* op, mlir::SymbolTable& symbols) {
  mlir::OpBuilder b(op);
  const mlir::Location location = op->getLoc();
  const mlir::Type element = mlir::getElementTypeOrSelf(op->getResult(0));
  const std::string name =
      (llvm::isa<math::PowFOp>(op) ? "pow" : op->getName().stripDialect()).str() +
      (element.isF32() ? "f" : "");
  auto function = symbols.lookup<LLVM::LLVMFuncOp>(name);
  if (!function) {
    const llvm::SmallVector<mlir::Type> parameters(op->getNumOperands(), element);
    function = mlir::OpBuilder(b.getContext())
                   .create<LLVM::LLVMFuncOp>(b.getUnknownLoc(), name,
                                             LLVM::LLVMFunctionType::get(element, parameters));
    symbols.insert(function);
  }
  Value result;
  if (auto vector = llvm::dyn_cast<mlir::VectorType>(op->getResult(0).getType())) {
    result = op->getOperand(0);
    for (int64_t lane = 0; lane < vector.getNumElements(); ++lane) {
      const Value index = b.create<LLVM::ConstantOp>(location, b.getI64Type(), lane);
      const auto arguments = llvm::map_to_vector(op->getOperands(), [&](Value operand) -> Value {
        return b.create<LLVM::ExtractElementOp>(location, operand, index);
      });
      const Value own = b.create<LLVM::CallOp>(location, function, arguments).getResult();
      result = b.create<LLVM::InsertElementOp>(location, result, own, index);
    }
  } else {
    result = b.create<LLVM::CallOp>(location, function, op->getOperands()).getResult();
  }
  op->getResult(0).replaceAllUsesWith(result);
  op->erase();
}

// A processor without fused multiply-add would otherwise call libm for it.
void relaxFma(math::FmaOp op) {
  op.replaceAllUsesWith(mlir::OpBuilder(op)
                            .create<LLVM::FMulAddOp>(op.getLoc(), op.getA(), op.getB(), op.getC())
                            .getResult());
  op.erase();
}

}  // namespace

void convertKernelsToLlvm(mlir::ModuleOp module) {
  mlir::MLIRContext* context = module.getContext();
  const auto kernels = llvm::to_vector(module.getOps<LLVM::LLVMFuncOp>());
  mlir::SymbolTable symbols(module);
  for (LLVM::LLVMFuncOp kernel : kernels) {
    kernel.walk([&](Operation* op) {
      if (needsLibm(op)) callLibm(op, symbols);
    });
    approximateFunctions(kernel);
  }

  mlir::RewritePatternSet expansions(context);
  mlir::populateMathPolynomialApproximationPatterns(expansions, hasPolynomial);
  mlir::vector::populateVectorBroadcastLoweringPatterns(expansions);
  const mlir::FrozenRewritePatternSet frozenExpansions(std::move(expansions));

  const mlir::LLVMTypeConverter types(context);
  mlir::RewritePatternSet conversions(context);
  addLlvmConversions(types, conversions);
  const mlir::FrozenRewritePatternSet frozenConversions(std::move(conversions));
  const mlir::LLVMConversionTarget target(*context);

  const mlir::LogicalResult result =
      mlir::failableParallelForEach(context, kernels, [&](LLVM::LLVMFuncOp kernel) {
        if (failed(mlir::applyPatternsGreedily(kernel, frozenExpansions))) return mlir::failure();
        kernel.walk(relaxFma);
        return mlir::applyFullConversion(kernel, target, frozenConversions);
      });
  expect(succeeded(result), "a kernel could not be converted to LLVM");
}

void convertToLlvm(Pass& pass) {
  convertKernelsToLlvm(pass.program->getParentOfType<mlir::ModuleOp>());
}

}  // namespace lockstep::cpu
