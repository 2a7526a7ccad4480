// From the NVVM dialect to PTX, through LLVM in this process.

#include "compiler/codegen/common/llvm_code.h"
#include "compiler/codegen/cuda/libdevice.h"
#include "compiler/codegen/cuda/stages.h"
#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/Linker/Linker.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"

namespace lockstep::cuda {
namespace {

// Drivers since CUDA 11.8 read it.
constexpr const char* kPtxVersion = "+ptx78";

std::unique_ptr<llvm::Module> translate(mlir::ModuleOp module, llvm::LLVMContext& context) {
  mlir::registerBuiltinDialectTranslation(*module.getContext());
  mlir::registerLLVMDialectTranslation(*module.getContext());
  mlir::registerNVVMDialectTranslation(*module.getContext());
  mlir::OwningOpRef<mlir::ModuleOp> kernels = mlir::ModuleOp::create(module.getLoc());
  for (mlir::Operation& op : module) {
    if (!llvm::isa<ProgramOp>(op)) kernels->push_back(op.clone());
  }
  return mlir::translateModuleToLLVMIR(*kernels, context);
}

void linkMath(llvm::Module& module) {
  expect(!libdevice().empty(),
         "this build of Lockstep has no CUDA back end; build it on a machine with a CUDA toolkit");
  auto library = llvm::getLazyBitcodeModule({libdevice(), "libdevice"}, module.getContext());
  if (!library) throw ProgramError("cannot read libdevice: " + llvm::toString(library.takeError()));
  (*library)->setTargetTriple(module.getTargetTriple());
  (*library)->setDataLayout(module.getDataLayout());
  expect(!llvm::Linker::linkModules(module, std::move(*library), llvm::Linker::LinkOnlyNeeded),
         "cannot link libdevice");
  for (llvm::Function& function : module) {
    if (!function.isDeclaration() && function.getCallingConv() != llvm::CallingConv::PTX_Kernel)
      function.setLinkage(llvm::GlobalValue::InternalLinkage);
  }
}

}  // namespace

std::vector<uint8_t> emitPtx(mlir::ModuleOp module) {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  llvm::LLVMContext context;
  const std::unique_ptr<llvm::Module> code = translate(module, context);
  const llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string problem;
  const llvm::Target* backend = llvm::TargetRegistry::lookupTarget(triple, problem);
  expect(code && backend, "cannot translate the kernels for a GPU " + problem);
  // A value that two kernels compute must compare equal to itself, so nothing is contracted.
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  const std::unique_ptr<llvm::TargetMachine> machine(
      backend->createTargetMachine(triple, kArchitecture, kPtxVersion, options, std::nullopt));
  code->setTargetTriple(triple);
  code->setDataLayout(machine->createDataLayout());
  linkMath(*code);
  if (llvm::Error error = optimize(*code, *machine, "default<O2>"))
    throw ProgramError(llvm::toString(std::move(error)));

  llvm::SmallString<0> text;
  llvm::raw_svector_ostream stream(text);
  llvm::legacy::PassManager emitter;
  expect(
      !machine->addPassesToEmitFile(emitter, stream, nullptr, llvm::CodeGenFileType::AssemblyFile),
      "cannot write PTX");
  emitter.run(*code);
  text.push_back(0);
  return {text.begin(), text.end()};
}

}  // namespace lockstep::cuda
