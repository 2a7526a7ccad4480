#include "tests/cuda/simulator/host_kernels.h"
#include <cstddef>
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/ReplaceConstant.h"
#include "llvm/Transforms/Utils/BasicBlockUtils.h"
#include "tests/cuda/simulator/entry.h"

namespace lockstep::simulator {
namespace {

constexpr unsigned kSharedMemory = 3;
constexpr uint32_t kLanes = 32;

class KernelAdapter {
 public:
  explicit KernelAdapter(llvm::Function& kernel)
      : kernel_(kernel), module_(*kernel.getParent()), b_(kernel.getContext()) {}

  void run() {
    const std::string name = kernel_.getName().str();
    const auto words = static_cast<uint32_t>(kernel_.getParamByValType(0)->getArrayNumElements());
    uint32_t threads = 0;
    kernel_.getFnAttribute("nvvm.maxntid")
        .getValueAsString()
        .split(',')
        .first.getAsInteger(10, threads);
    body_ = llvm::Function::Create(
        llvm::FunctionType::get(b_.getVoidTy(), {b_.getPtrTy(), b_.getPtrTy()}, false),
        llvm::GlobalValue::InternalLinkage, name + ".body", module_);
    body_->splice(body_->begin(), &kernel_);
    kernel_.getArg(0)->replaceAllUsesWith(body_->getArg(0));
    kernel_.eraseFromParent();
    placeSharedMemory(module_.getNamedGlobal(name + "_shared"));
    for (llvm::Instruction* instruction :
         llvm::to_vector(llvm::make_pointer_range(llvm::instructions(body_)))) {
      b_.SetInsertPoint(instruction);
      if (auto* call = llvm::dyn_cast<llvm::CallInst>(instruction))
        adapt(*call);
      else if (llvm::isa<llvm::LoadInst, llvm::StoreInst>(instruction))
        check(*instruction);
    }
    llvm::Constant* entry =
        llvm::ConstantStruct::getAnon({body_, b_.getInt32(threads), b_.getInt32(words),
                                       b_.getInt32(sharedBytes_), b_.getInt32(sites_ > 0 ? 1 : 0)});
    llvm::cast<llvm::GlobalVariable>(module_.getOrInsertGlobal(name, entry->getType()))
        ->setInitializer(entry);
  }

 private:
  llvm::Value* field(size_t offset) {
    return b_.CreateConstGEP1_64(b_.getInt8Ty(), body_->getArg(1), offset);
  }
  llvm::Value* number(size_t offset) { return b_.CreateLoad(b_.getInt32Ty(), field(offset)); }

  void placeSharedMemory(llvm::GlobalVariable* global) {
    if (!global) return;
    sharedBytes_ = global->getValueType()->getArrayNumElements();
    llvm::convertUsersOfConstantsToInstructions(global);
    b_.SetInsertPoint(body_->getEntryBlock().begin());
    shared_ = b_.CreateLoad(global->getType(), field(offsetof(Thread, shared)));
    global->replaceAllUsesWith(shared_);
  }

  // Calls one of the thread's functions.
  llvm::Value* ask(size_t offset, llvm::Type* result, llvm::ArrayRef<llvm::Value*> more) {
    llvm::SmallVector<llvm::Value*> arguments = {body_->getArg(1), b_.getInt32(sites_++)};
    llvm::append_range(arguments, more);
    const auto types =
        llvm::map_to_vector(arguments, [](llvm::Value* value) { return value->getType(); });
    return b_.CreateCall(llvm::FunctionType::get(result, types, false),
                         b_.CreateLoad(b_.getPtrTy(), field(offset)), arguments);
  }

  llvm::Value* shuffle(llvm::CallInst& call) {
    llvm::Value* value = call.getArgOperand(1);
    llvm::Value* lane = b_.CreateXor(b_.CreateAnd(number(offsetof(Thread, thread)), kLanes - 1),
                                     call.getArgOperand(2));
    llvm::Value* got = b_.CreateBitCast(ask(offsetof(Thread, shuffle), b_.getInt32Ty(),
                                            {b_.CreateBitCast(value, b_.getInt32Ty()), lane}),
                                        value->getType());
    if (!call.getType()->isStructTy()) return got;
    return b_.CreateInsertValue(
        b_.CreateInsertValue(llvm::PoisonValue::get(call.getType()), got, 0), b_.getTrue(), 1);
  }

  // libdevice's functions have the names of the C library's, but for a few.
  llvm::Value* math(llvm::StringRef name, llvm::CallInst& call) {
    if (name.starts_with("rsqrt")) {
      return b_.CreateFDiv(llvm::ConstantFP::get(call.getType(), 1),
                           b_.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, call.getArgOperand(0)));
    }
    return b_.CreateCall(module_.getOrInsertFunction(name, call.getFunctionType()),
                         llvm::SmallVector<llvm::Value*>(call.args()));
  }

  void adapt(llvm::CallInst& call) {
    llvm::StringRef name = call.getCalledFunction()->getName();
    llvm::Value* replacement = nullptr;
    if (name == "llvm.nvvm.read.ptx.sreg.tid.x")
      replacement = number(offsetof(Thread, thread));
    else if (name == "llvm.nvvm.read.ptx.sreg.ctaid.x")
      replacement = number(offsetof(Thread, block));
    else if (name.starts_with("llvm.nvvm.barrier"))
      replacement = ask(offsetof(Thread, barrier), b_.getVoidTy(), {});
    else if (name.starts_with("llvm.nvvm.shfl.sync.bfly"))
      replacement = shuffle(call);
    else if (name.consume_front("__nv_"))
      replacement = math(name, call);
    else
      return;
    call.replaceAllUsesWith(replacement);
    call.eraseFromParent();
  }

  void stopIf(llvm::Value* condition, Violation violation, llvm::Instruction& before) {
    llvm::Instruction* end =
        llvm::SplitBlockAndInsertIfThen(condition, before.getIterator(), /*Unreachable=*/true);
    b_.SetInsertPoint(end);
    b_.CreateStore(b_.getInt8(static_cast<uint8_t>(violation)), field(offsetof(Thread, violation)));
    b_.CreateRetVoid();
    end->eraseFromParent();
    b_.SetInsertPoint(&before);
  }

  // A processor forgives a misaligned access. A GPU does not.
  void check(llvm::Instruction& access) {
    const unsigned space = llvm::getLoadStoreAddressSpace(&access);
    if (space == 0) return;
    llvm::Value* address =
        b_.CreatePtrToInt(llvm::getLoadStorePointerOperand(&access), b_.getInt64Ty());
    stopIf(
        b_.CreateIsNotNull(b_.CreateAnd(address, llvm::getLoadStoreAlignment(&access).value() - 1)),
        Violation::kMisaligned, access);
    if (space != kSharedMemory) return;
    const uint64_t last =
        sharedBytes_ - module_.getDataLayout().getTypeStoreSize(llvm::getLoadStoreType(&access));
    stopIf(b_.CreateICmpUGT(b_.CreateSub(address, b_.CreatePtrToInt(shared_, b_.getInt64Ty())),
                            b_.getInt64(last)),
           Violation::kOutsideSharedMemory, access);
  }

  llvm::Function& kernel_;
  llvm::Module& module_;
  llvm::IRBuilder<> b_;
  llvm::Function* body_ = nullptr;
  llvm::Value* shared_ = nullptr;
  uint32_t sharedBytes_ = 0;
  uint32_t sites_ = 0;
};

}  // namespace

void adaptForHost(llvm::Module& module) {
  for (llvm::Function* function : llvm::to_vector(llvm::make_pointer_range(module))) {
    if (function->getCallingConv() == llvm::CallingConv::PTX_Kernel) KernelAdapter(*function).run();
  }
  for (llvm::GlobalVariable& global : llvm::make_early_inc_range(module.globals())) {
    if (global.getAddressSpace() == kSharedMemory) global.eraseFromParent();
  }
}

}  // namespace lockstep::simulator
