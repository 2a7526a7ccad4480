// Turns each kernel.func into a function of the plan's calling convention for GPUs, and tells each
// launch its blocks. schedule.h has the way in which work is laid over threads.
//
// A kernel with a `batch` takes as its sizes the number of members, each member's first block, and
// each member's own sizes. A block looks up whose it is, and then runs as if that had been
// launched.

#include <bit>
#include "compiler/codegen/common/body_emitter.h"
#include "compiler/codegen/cuda/stages.h"
#include "compiler/codegen/cuda/thread_emitter.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace lockstep::cuda {
namespace {

namespace arith = mlir::arith;
namespace LLVM = mlir::LLVM;
using mlir::Value;

constexpr unsigned kGlobalMemory = 1;
constexpr unsigned kSharedMemory = 3;

// What the launches of a kernel need to know.
struct Signature {
  Shape parameters;
  Size blocks;
  int64_t batch;  // 0 for a plain kernel
  int64_t buffers;

  int64_t sizes() const {
    return batch == 0 ? std::ssize(parameters) : 1 + batch * (1 + std::ssize(parameters));
  }
  int64_t words() const { return 1 + sizes() + std::max<int64_t>(batch, 1) * buffers; }
};

class FunctionWriter {
 public:
  FunctionWriter(kernel::FuncOp kernel, const Schedule& schedule, const Signature& signature)
      : kernel_(kernel), schedule_(schedule), signature_(signature), b_(kernel.getLoc(), kernel) {}

  void run() {
    LLVM::GlobalOp shared;
    if (schedule_.sharedBytes > 0) {
      shared = b_.create<LLVM::GlobalOp>(
          LLVM::LLVMArrayType::get(b_.getI8Type(), schedule_.sharedBytes), /*isConstant=*/false,
          LLVM::Linkage::Internal, (kernel_.getSymName() + "_shared").str(), mlir::Attribute(),
          kAccessBytes, kSharedMemory);
    }
    auto function = b_.create<LLVM::LLVMFuncOp>(
        kernel_.getSymName(),
        LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(b_.getContext()), {pointer(0)}));
    function->setAttr(mlir::NVVM::NVVMDialect::getKernelFuncAttrName(), b_.getUnitAttr());
    function->setAttr(mlir::NVVM::NVVMDialect::getMaxntidAttrName(),
                      b_.getDenseI32ArrayAttr({kThreads, 1, 1}));
    // Without it, ptxas spills registers to fit more blocks on a processor.
    function->setAttr(mlir::NVVM::NVVMDialect::getMinctasmAttrName(), b_.getI32IntegerAttr(2));
    function.setArgAttr(
        0, LLVM::LLVMDialect::getByValAttrName(),
        mlir::TypeAttr::get(LLVM::LLVMArrayType::get(b_.getI64Type(), signature_.words())));
    function.setArgAttr(0, LLVM::LLVMDialect::getAlignAttrName(),
                        b_.getI64IntegerAttr(sizeof(int64_t)));
    mlir::Block* entry = function.addEntryBlock(b_);
    words_ = entry->getArgument(0);
    b_.setInsertionPointToEnd(entry);
    Arguments arguments = readArguments();
    if (shared) arguments.shared = b_.create<LLVM::AddressOfOp>(shared);
    emitBodies(arguments, entry);
    b_.setInsertionPointToEnd(entry);
    b_.create<LLVM::ReturnOp>(mlir::ValueRange());
  }

 private:
  mlir::Type pointer(unsigned space) { return LLVM::LLVMPointerType::get(b_.getContext(), space); }
  Value integer(int64_t value) { return b_.create<arith::ConstantIntOp>(value, 64); }

  // Word number `base` + `index` * `stride` of the parameter.
  Value word(int64_t base, Value index = nullptr, int64_t stride = 1) {
    Value at = integer(base);
    if (index) at = b_.create<arith::AddIOp>(at, b_.create<arith::MulIOp>(index, integer(stride)));
    return b_.create<LLVM::LoadOp>(b_.getI64Type(),
                                   b_.create<LLVM::GEPOp>(pointer(0), b_.getI64Type(), words_, at));
  }

  Value address(Value number) {
    return b_.create<LLVM::IntToPtrOp>(pointer(kGlobalMemory), number);
  }

  template <typename Op>
  Value coordinate() {
    return b_.create<arith::IndexCastUIOp>(b_.getI64Type(), b_.create<Op>(mlir::gpu::Dimension::x));
  }

  // The last member whose first block is not after this one, by bisection.
  Value findMember(Value block, Value members) {
    Value member = integer(0);
    for (auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(signature_.batch)); step > 0;
         step /= 2) {
      const Value further =
          b_.create<arith::MinSIOp>(b_.create<arith::AddIOp>(member, integer(step)),
                                    b_.create<arith::SubIOp>(members, integer(1)));
      member = b_.create<arith::SelectOp>(
          b_.create<arith::CmpIOp>(arith::CmpIPredicate::sle, word(2, further), block), further,
          member);
    }
    return member;
  }

  Arguments readArguments() {
    Arguments arguments{.thread = coordinate<mlir::gpu::ThreadIdOp>(),
                        .block = coordinate<mlir::gpu::BlockIdOp>(),
                        .faults = address(word(0))};
    const bool batched = signature_.batch > 0;
    const Value members = batched ? word(1) : integer(1);
    const Value member = batched ? findMember(arguments.block, members) : integer(0);
    if (batched) arguments.block = b_.create<arith::SubIOp>(arguments.block, word(2, member));
    const int64_t parameters = std::ssize(signature_.parameters);
    for (int64_t i = 0; i < parameters; ++i)
      arguments.parameters.push_back(
          word((batched ? 2 + signature_.batch : 1) + i, member, parameters));
    const int64_t first = 1 + signature_.sizes();
    const int64_t inputs = kernel_.getInputs();
    const int64_t results = signature_.buffers - inputs;
    for (int64_t i = 0; i < inputs; ++i)
      arguments.buffers.push_back(address(word(first + i, member, inputs)));
    const Value ownResults =
        b_.create<arith::AddIOp>(b_.create<arith::MulIOp>(members, integer(inputs)),
                                 b_.create<arith::MulIOp>(member, integer(results)));
    for (int64_t i = 0; i < results; ++i)
      arguments.buffers.push_back(address(word(first + i, ownResults)));
    return arguments;
  }

  void emitBodies(const Arguments& arguments, mlir::Block* entry) {
    if (schedule_.vectorizable == allOf({}))
      return emitThread(kernel_, schedule_, arguments, schedule_.lanes, entry);
    LoopNest nest(entry, b_.getLoc(), 1);
    for (auto [name, value] : llvm::zip(signature_.parameters, arguments.parameters))
      nest.define(name, {value});
    const Value fits = nest.evaluate(schedule_.vectorizable, kernel::factsIn(kernel_)).value;
    auto choice = b_.create<mlir::scf::IfOp>(mlir::TypeRange(), fits, /*addThenBlock=*/true,
                                             /*addElseBlock=*/true);
    for (mlir::Block* block : {choice.thenBlock(), choice.elseBlock()}) {
      emitThread(kernel_, schedule_, arguments, block == choice.thenBlock() ? schedule_.lanes : 1,
                 block);
      b_.setInsertionPointToEnd(block);
      b_.create<mlir::scf::YieldOp>();
    }
  }

  kernel::FuncOp kernel_;
  const Schedule& schedule_;
  const Signature& signature_;
  mlir::ImplicitLocOpBuilder b_;
  Value words_;
};

void describeLaunch(Pass& pass, LaunchOp launch, const Signature& signature) {
  const Shape values = launch.getSizes();
  const size_t each = signature.parameters.size();
  const int64_t members = (launch.getNumOperands() + launch.getNumResults()) / signature.buffers;
  if (members < 1 || members > std::max<int64_t>(signature.batch, 1) ||
      values.size() != members * each) {
    pass.fail(launch,
              "the kernel '" + launch.getKernel() + "' does not take these buffers and sizes");
  }
  Shape sizes = {members};
  Size blocks;
  for (int64_t member = 0; member < members; ++member) {
    sizes.push_back(blocks);
    blocks += atValues(signature.blocks, signature.parameters,
                       llvm::ArrayRef(values).slice(member * each, each));
  }
  if (signature.batch > 0) {
    sizes.resize(1 + signature.batch);
    sizes.append(values);
    sizes.resize(signature.sizes());
    launch.setSizesAttr(ShapeAttr::get(launch.getContext(), sizes));
  }
  launch.setWorkItemsAttr(SizeAttr::get(launch.getContext(), blocks));
  launch.setThreadsAttr(pass.b.getI64IntegerAttr(kThreads));
  launch.setWordsAttr(pass.b.getI64IntegerAttr(signature.words()));
}

}  // namespace

void mapToThreads(Pass& pass) {
  llvm::StringMap<Signature> signatures;
  for (auto kernel :
       llvm::make_early_inc_range(pass.program->getBlock()->getOps<kernel::FuncOp>())) {
    pass.b.setLocation(kernel.getLoc());
    const Schedule schedule = chooseSchedule(kernel);
    const Signature signature{kernel.getParameters(), schedule.blocks,
                              kernel.getBatch().value_or(0), std::ssize(kernel.getBuffers())};
    expect(signature.buffers > 0 && signature.words() <= kernel::kMostWords,
           "this kernel has no buffer, or more arguments than a GPU takes");
    FunctionWriter(kernel, schedule, signature).run();
    signatures[kernel.getSymName()] = signature;
    kernel.erase();
  }
  for (LaunchOp launch : pass.opsOfAllStages<LaunchOp>()) {
    if (!signatures.contains(launch.getKernel()))
      pass.fail(launch, "there is no kernel '" + launch.getKernel() + "'");
    describeLaunch(pass, launch, signatures.at(launch.getKernel()));
  }
}

void registerDialects(mlir::DialectRegistry& registry) {
  kernel::registerDialects(registry);
  registry
      .insert<LLVM::LLVMDialect, mlir::NVVM::NVVMDialect, mlir::gpu::GPUDialect,
              mlir::scf::SCFDialect, mlir::vector::VectorDialect, mlir::cf::ControlFlowDialect>();
}

}  // namespace lockstep::cuda
