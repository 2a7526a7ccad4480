// Replaces each ls.fusion by an ls.launch of a kernel.func. Sizes become the kernel's parameters,
// so one kernel serves every shape, and fusions that differ only in their operands share it.

#include <map>

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "ops/core/addressing.h"
#include "ops/fusion.h"
#include "passes/analysis/known_sizes.h"
#include "passes/fusion/kernel_emitter.h"
#include "passes/fusion/kernel_indices.h"
#include "passes/passes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

// The sizes that a launch passes, and the kernel's names for them.
struct Parameters {
  Facts facts;
  Shape values, names;

  Size nameFor(const Size& value) {
    if (const auto* known = llvm::find(values, value); known != values.end()) {
      return names[known - values.begin()];
    }
    const bool mayBeNegative = !facts.proves(lessEqual(0, value));
    values.push_back(value);
    return names.emplace_back(
        Size::symbol((mayBeNegative ? "v$$" : "n$$") + std::to_string(names.size())));
  }

  // Each atom becomes a parameter, so the kernel neither computes quotients nor reasons about them.
  Size abstract(const Size& size) {
    Size result = size.offset();
    for (const Term& term : size.terms()) {
      Size part = term.coefficient;
      for (const AtomRef& atom : term.atoms) part *= nameFor(Size(atom));
      result += part;
    }
    return result;
  }
};

// Equal for kernels that do the same. Attributes and types are uniqued, so addresses identify them.
std::vector<uintptr_t> fingerprint(kernel::FuncOp kernel) {
  std::vector<uintptr_t> parts;
  auto add = [&](auto handle) {
    parts.push_back(reinterpret_cast<uintptr_t>(handle.getAsOpaquePointer()));
  };
  llvm::DenseMap<Value, uintptr_t> numbers;
  kernel.walk<mlir::WalkOrder::PreOrder>([&](Operation* op) {
    add(op->getName());
    add(op->getAttrDictionary());
    for (Value operand : op->getOperands()) parts.push_back(numbers.at(operand));
    for (Value result : op->getResults()) {
      add(result.getType());
      numbers.try_emplace(result, numbers.size());
    }
    for (mlir::Region& region : op->getRegions()) {
      for (Value argument : region.getArguments()) numbers.try_emplace(argument, numbers.size());
    }
  });
  return parts;
}

// Pairs of a result and an operand that is read only at the address about to be written.
Axes findOverwrites(kernel::FuncOp kernel, mlir::TypeRange buffers) {
  // Successive loops over a row have their own indices; the row's position is what counts.
  auto address = [](Operation* access) {
    Size at = access->getAttrOfType<SizeAttr>("at").getValue();
    auto loop = llvm::dyn_cast<kernel::ReduceOp>(access->getParentOp());
    if (!loop || loop.getIndices().empty()) return at;
    const Shape index = delinearize(Size::symbol("$"), loop.getExtents());
    for (auto [name, value] : llvm::zip(loop.getIndices(), index))
      at = at.substitute(name.asSymbol(), value);
    return at;
  };
  // By buffer: the one address of its loads, or null if there are several; and the last of them.
  llvm::MapVector<int64_t, std::pair<std::optional<Size>, size_t>> loads;
  llvm::SmallVector<std::pair<kernel::StoreOp, size_t>> stores;
  size_t time = 0;
  kernel.walk([&](Operation* op) {
    ++time;
    if (auto store = llvm::dyn_cast<kernel::StoreOp>(op)) stores.emplace_back(store, time);
    auto load = llvm::dyn_cast<kernel::LoadOp>(op);
    if (!load || load.getBuffer() >= kernel.getInputs()) return;
    const Size at = address(load);
    auto& [only, last] = loads.try_emplace(load.getBuffer(), at, time).first->second;
    if (only != at) only.reset();
    last = time;
  });

  Axes pairs;
  auto bytes = [&](int64_t buffer) {
    const auto type = llvm::cast<TensorType>(buffers[buffer]);
    return std::pair(type.elements(), byteWidth(type.getElement()));
  };
  for (auto [store, when] : stores) {
    const Size at = address(store);
    for (const auto& [buffer, load] : loads) {
      if (load.first == at && load.second < when && bytes(buffer) == bytes(store.getBuffer())) {
        pairs.append({store.getBuffer() - kernel.getInputs(), buffer});
      }
    }
  }
  return pairs;
}

std::string summarize(FusionOp fusion) {
  llvm::SmallSetVector<llvm::StringRef, 8> names;
  for (Operation& op : fusion.getBody()->without_terminator()) {
    if (!llvm::isa<View>(op) && op.getNumOperands() > 0) names.insert(op.getName().stripDialect());
  }
  return llvm::join(names, " ");
}

Size estimateCost(FusionOp fusion) {
  if (const std::optional<Shape> space = fusion.getSpace()) {
    int64_t each = fusion.getNumOperands() + fusion.getNumResults();
    for (Elemental op : fusion.getBody()->getOps<Elemental>()) {
      if (op->getNumOperands() > 0) each += op.elementCost();
    }
    // Vector instructions do several elements in the time of a scalar one.
    return floorDiv(product(*space) * each, 8);
  }
  Operation* root = fusion.getBody()->getTerminator()->getOperand(0).getDefiningOp();
  return typeOf(root->getOperands().back()).elements();
}

// Each buffer counts once, or as far as the kernel's accesses can reach. A loop whose length the
// data decides counts as one round. What a kernel reads back of a new result comes from the cache.
Size estimateBytes(kernel::FuncOp kernel, const Shape& values, llvm::ArrayRef<Size> elements,
                   bool updates) {
  const Shape names = kernel.getParameters();
  auto atLaunch = [&](const AtomRef& atom) -> std::optional<Size> {
    if (atom->kind != Atom::Kind::Symbol) return std::nullopt;
    const auto* parameter = llvm::find(names, Size(atom));
    if (parameter != names.end()) return values[parameter - names.begin()];
    return kernel::isSigned(atom->name) ? 1 : 0;
  };
  std::map<std::pair<int64_t, bool>, Size> accesses;  // by buffer, and whether they write
  kernel.walk([&](Operation* op) {
    if (!llvm::isa<kernel::LoadOp, kernel::StoreOp>(op)) return;
    const int64_t buffer = op->getAttrOfType<mlir::IntegerAttr>("buffer").getInt();
    const bool writes = llvm::isa<kernel::StoreOp>(op);
    if (!writes && buffer >= kernel.getInputs() && !updates) return;
    Size count = 1;
    for (Operation* loop = op->getParentOp(); loop; loop = loop->getParentOp())
      count *= product(kernel::extentsOf(loop)).rewrite(atLaunch);
    accesses[{buffer, writes}] += count;
  });
  Size bytes;
  for (const auto& [access, count] : accesses) {
    const mlir::Type element =
        llvm::cast<mlir::TypeAttr>(kernel.getBuffers()[access.first]).getValue();
    bytes += min(elements[access.first], count) * byteWidth(element);
  }
  return bytes;
}

class FusionLowerer {
 public:
  explicit FusionLowerer(Pass& pass) : b_(pass.b), module_(*pass.program->getBlock()) {}

  void run(ProgramOp program) {
    signs_ = KnownSizes(program).signs();
    for (FusionOp fusion : opsIn<FusionOp>(*program.getBody())) lower(fusion);
  }

 private:
  void lower(FusionOp fusion) {
    b_.moveBefore(fusion);
    const llvm::SmallVector<mlir::Type> results(fusion.getResultTypes());
    const Size cost = estimateCost(fusion);
    Shape elements;
    for (const mlir::Type type :
         llvm::concat<const mlir::Type>(llvm::to_vector(fusion.getOperandTypes()), results))
      elements.push_back(llvm::cast<TensorType>(type).elements());
    llvm::DenseMap<Operation*, mlir::Attribute> descriptions;
    for (Checking op : fusion.getBody()->getOps<Checking>()) descriptions[op] = describeCheck(op);

    Parameters parameters{signs_};
    // Tensors with these extents exist by the time that the kernel runs.
    fusion.walk([&](Operation* op) {
      for (Value x : op->getOperands()) {
        for (const Size& extent : typeOf(x).getShape()) {
          if (!extent.asSymbol().empty()) parameters.facts.assume(lessEqual(0, extent));
        }
      }
    });
    rewriteSizes(fusion, [&](const Size& size) { return parameters.abstract(size); });
    llvm::SmallVector<Checking> checks;
    mlir::OwningOpRef<kernel::FuncOp> kernel = emitKernel(fusion, parameters.names, checks);
    simplifyIndices(*kernel);
    shareAcrossLengths(*kernel, parameters);

    Operation* root = fusion.getBody()->getTerminator()->getOperand(0).getDefiningOp();
    const bool updates = root->hasTrait<UpdatesOperands>();
    Axes overwrites;
    if (updates) {
      const auto base = llvm::cast<mlir::BlockArgument>(baseOf(root->getOperand(0)));
      overwrites = {0, base.getArgNumber()};
    } else if (fusion.getSpace()) {
      overwrites =
          findOverwrites(*kernel, llvm::to_vector(llvm::concat<const mlir::Type>(
                                      llvm::to_vector(fusion.getOperandTypes()), results)));
    }
    const Size bytes = estimateBytes(*kernel, parameters.values, elements, updates);
    const auto described =
        llvm::map_to_vector(checks, [&](Checking op) { return descriptions.at(op); });
    auto launch = b_.make<LaunchOp>(
        fusion.getInputs(),
        {{"kernel", intern(std::move(kernel))},
         {"sizes", parameters.values},
         {"cost", cost},
         {"bytes", bytes},
         {"overwrites", overwrites},
         {"updates", b_.flag(updates)},
         {"checks", checks.empty() ? mlir::Attribute() : b_.getArrayAttr(described)},
         {"summary", b_.getStringAttr(summarize(fusion))}},
        results);
    fusion.replaceAllUsesWith(launch);
    fusion.erase();
  }

  mlir::Attribute describeCheck(Checking op) {
    mlir::NamedAttrList fields(op.describeFault());
    fields.set("source", mlir::LocationAttr(op->getLoc()));
    return fields.getDictionary(b_.getContext());
  }

  // A plain loop over one axis gains nothing from knowing its length. So the updates of all the
  // parameters, for one, share a kernel.
  static void shareAcrossLengths(kernel::FuncOp kernel, Parameters& parameters) {
    const Shape extents = kernel.getExtents();
    if (extents.size() != 1 || !extents[0].isConstant() || !parameters.values.empty()) return;
    parameters.values = extents;
    const auto length = ShapeAttr::get(kernel.getContext(), {Size::symbol("n0")});
    kernel.setParametersAttr(length);
    kernel.setExtentsAttr(length);
  }

  mlir::Attribute intern(mlir::OwningOpRef<kernel::FuncOp> kernel) {
    mlir::Attribute& symbol = kernels_[fingerprint(*kernel)];
    if (symbol) return symbol;
    kernel->setSymName("kernel" + std::to_string(kernels_.size() - 1));
    symbol = mlir::FlatSymbolRefAttr::get(kernel->getSymNameAttr());
    module_.push_back(kernel.release());
    return symbol;
  }

  Builder& b_;
  mlir::Block& module_;
  Facts signs_;
  std::map<std::vector<uintptr_t>, mlir::Attribute> kernels_;
};

}  // namespace

void lowerFusions(Pass& pass) {
  FusionLowerer lowerer(pass);
  for (ProgramOp program : pass.programs()) lowerer.run(program);
}

}  // namespace lockstep
