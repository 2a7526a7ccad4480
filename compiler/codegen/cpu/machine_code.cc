#include "compiler/codegen/cpu/machine_code.h"

#include "lld/Common/Driver.h"
#include "llvm-c/Error.h"

#include "compiler/codegen/common/llvm_code.h"
#include "compiler/codegen/cpu/stages.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/Threading.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "ops/core/shape_inference.h"
#include "ops/kernel/kernel.h"

LLD_HAS_DRIVER(elf)

namespace lockstep::cpu {
namespace {

// Batches compile in parallel. Their size is fixed so that the code does not depend on the machine.
constexpr size_t kKernelsInBatch = 8;
// How many kernels are lowered together. It is a multiple of the batch, so it changes no code.
constexpr size_t kKernelsAtOnce = 16 * kKernelsInBatch;

// Kernels arrive vectorised and with invariants hoisted, so little is left to do.
constexpr const char* kPipeline =
    "function(early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop(loop-rotate),gvn,"
    "instcombine<no-verify-fixpoint>,simplifycfg)";

mlir::LogicalResult compileBatch(mlir::ModuleOp batch, const Target& target, Adapter adapt,
                                 const std::string& path) {
  llvm::LLVMContext context;
  const std::unique_ptr<llvm::Module> module = mlir::translateModuleToLLVMIR(batch, context);
  const llvm::Triple triple("x86_64-unknown-linux-gnu");
  std::string problem;
  const llvm::Target* backend = llvm::TargetRegistry::lookupTarget(triple, problem);
  if (!module || !backend) return mlir::failure();
  const std::unique_ptr<llvm::TargetMachine> machine(
      backend->createTargetMachine(triple, target.processor, "", {}, llvm::Reloc::PIC_));
  if (adapt) adapt(*module);
  module->setTargetTriple(triple);
  module->setDataLayout(machine->createDataLayout());
  for (llvm::Function& function : *module) {
    if (function.isIntrinsic()) continue;
    function.setDoesNotThrow();
    // So that a call whose result is unused or repeated can go. Nothing reads errno.
    if (function.isDeclaration()) function.setDoesNotAccessMemory();
    function.addFnAttr("prefer-vector-width", "512");
    function.addFnAttr("min-legal-vector-width", "512");
  }

  if (llvm::Error error = optimize(*module, *machine, kPipeline))
    return batch.emitError(llvm::toString(std::move(error)));

  std::error_code code;
  llvm::raw_fd_ostream file(path, code);
  {
    llvm::legacy::PassManager emitter;
    if (code ||
        machine->addPassesToEmitFile(emitter, file, nullptr, llvm::CodeGenFileType::ObjectFile)) {
      return mlir::failure();
    }
    emitter.run(*module);
  }
  file.close();
  const bool written = !file.has_error();
  file.clear_error();
  return mlir::success(written);
}

std::vector<mlir::OwningOpRef<mlir::ModuleOp>> makeBatches(mlir::ModuleOp module) {
  llvm::SmallVector<mlir::Operation*> kernels;
  llvm::SmallVector<mlir::Operation*> declarations;
  for (auto function : module.getOps<mlir::LLVM::LLVMFuncOp>()) {
    (function.isExternal() ? declarations : kernels).push_back(function);
  }
  llvm::append_range(declarations, module.getOps<mlir::LLVM::GlobalOp>());
  std::vector<mlir::OwningOpRef<mlir::ModuleOp>> batches;
  llvm::ArrayRef<mlir::Operation*> left = kernels;
  do {
    mlir::ModuleOp batch = batches.emplace_back(mlir::ModuleOp::create(module.getLoc())).get();
    const llvm::ArrayRef<mlir::Operation*> own = left.take_front(kKernelsInBatch);
    for (mlir::Operation* op : own) batch.push_back(op->clone());
    for (mlir::Operation* op : declarations) batch.push_back(op->clone());
    left = left.drop_front(own.size());
  } while (!left.empty());
  return batches;
}

// Object files in a temporary folder.
class Objects {
 public:
  explicit Objects(mlir::MLIRContext& context) {
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
    mlir::registerBuiltinDialectTranslation(context);
    mlir::registerLLVMDialectTranslation(context);
    const std::error_code code = llvm::sys::fs::createUniqueDirectory("lockstep", folder_);
    expect(!code, "cannot make a temporary folder: " + code.message());
  }
  Objects(const Objects&) = delete;
  Objects& operator=(const Objects&) = delete;
  ~Objects() { std::ignore = llvm::sys::fs::remove_directories(folder_); }

  void add(mlir::ModuleOp module, const Target& target, Adapter adapt) {
    const auto batches = makeBatches(module);
    const size_t first = paths_.size();
    for (size_t i = 0; i < batches.size(); ++i)
      paths_.push_back((folder_ + "/" + llvm::Twine(first + i) + ".o").str());
    const auto compile = [&](size_t i) {
      return compileBatch(batches[i].get(), target, adapt, paths_[first + i]);
    };
    expect(
        succeeded(mlir::failableParallelForEachN(module.getContext(), 0, batches.size(), compile)),
        "cannot compile the kernels into " + folder_);
  }

  std::vector<uint8_t> link() const {
    const std::string library = (folder_ + "/kernels.so").str();
    std::vector<const char*> arguments = {
        "ld.lld", "-shared", "-s", "--threads=1", "--no-mmap-output-file", "-o", library.c_str()};
    for (const std::string& path : paths_) arguments.push_back(path.c_str());
    std::string messages;
    llvm::raw_string_ostream stream(messages);
    const lld::Result linked =
        lld::lldMain(arguments, stream, stream, {{lld::Gnu, &lld::elf::link}});
    const auto contents = llvm::MemoryBuffer::getFile(library);
    expect(linked.retCode == 0 && contents, "cannot link the kernels: " + messages);
    return {(*contents)->getBufferStart(), (*contents)->getBufferEnd()};
  }

 private:
  llvm::SmallString<128> folder_;
  std::vector<std::string> paths_;
};

}  // namespace

std::vector<uint8_t> emitSharedObject(mlir::ModuleOp module, const Target& target, Adapter adapt) {
  Objects objects(*module.getContext());
  objects.add(module, target, adapt);
  return objects.link();
}

std::vector<uint8_t> compileKernels(Pass& pass) {
  mlir::MLIRContext& context = *pass.b.getContext();
  mlir::DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  for (const llvm::StringRef name : registry.getDialectNames()) context.getOrLoadDialect(name);

  const Target target = targetNamed(pass.recipe.cpu);
  const auto kernels = llvm::to_vector(pass.program->getBlock()->getOps<kernel::FuncOp>());
  Objects objects(context);
  WorkItems work;
  llvm::ArrayRef<kernel::FuncOp> left = kernels;
  do {
    const mlir::OwningOpRef<mlir::ModuleOp> part =
        mlir::ModuleOp::create(pass.program->getParentOp()->getLoc());
    mlir::Block& body = *part.get().getBody();
    const llvm::ArrayRef<kernel::FuncOp> own = left.take_front(kKernelsAtOnce);
    for (const kernel::FuncOp kernel : own) kernel->moveBefore(&body, body.end());
    left = left.drop_front(own.size());
    vectorizeKernels(pass, body, work);
    convertKernelsToLlvm(part.get());
    expect(succeeded(mlir::verify(part.get())), "a kernel could not be converted to LLVM");
    objects.add(part.get(), target, {});
  } while (!left.empty());
  setWorkItems(pass, work);
  return objects.link();
}

}  // namespace lockstep::cpu
