#include "compiler/driver/model_costs.h"

#include <set>

#include "compiler/driver/trial.h"
#include "llvm/ADT/StringExtras.h"
#include "ops/collectives.h"
#include "ops/core/addressing.h"
#include "ops/core/location.h"
#include "passes/analysis/parameters.h"
#include "passes/analysis/work.h"
#include "passes/sharding/sharding_choices.h"

namespace lockstep::driver {
namespace {

using mlir::Operation;
using mlir::Value;

// At this point shapes are still the whole model's, and placements say what the tensor axis
// divides.
constexpr llvm::StringLiteral kMeasuredStage = "place-tensor";
// About this share of the elementwise results is stored once they are fused.
constexpr double kStoredShare = 0.25;

// The module path up to its first number, such as "layers.3". Empty if it has none.
std::string blockOf(Operation* op) {
  const std::string path = sourceOf(op->getLoc()).module;
  for (const llvm::StringRef name : llvm::split(path, '.')) {
    if (!name.empty() && llvm::all_of(name, llvm::isDigit)) return {path.data(), name.end()};
  }
  return {};
}

std::string familyOf(llvm::StringRef block) {
  return block.contains('.') ? block.rsplit('.').first.str() + ".*" : "*";
}

class Surveyor {
 public:
  Surveyor(ProgramOp program, ModelCosts& costs) : body_(*program.getBody()), costs_(costs) {}

  void run() {
    bool backward = false;
    for (Operation& op : body_) {
      backward |= llvm::isa<OutputOp>(op);
      if (!backward) forward_.insert(&op);
    }
    findBlocks();
    for (Operation* op : opsIn(body_)) {
      if (auto state = llvm::dyn_cast<StateOp>(op)) {
        measure(state);
      } else if (llvm::isa<ReshardOp>(op)) {
        if (placementOf(op->getOperand(0)).isReplicated()) continue;
        // An all-reduce is two halves, of which the second is here the gather that follows.
        costs_.tensorTraffic +=
            bytesOf(op->getResult(0)) *
            (forward_.contains(op) && placementOf(op->getOperand(0)).isSplit() ? 2 : 1);
        ++costs_.tensorCollectives;
      } else if (op->getNumResults() > 0 && !llvm::isa<View>(op)) {
        measure(op);
      }
    }
  }

 private:
  // A size that only the data decides is taken at a typical value.
  double valueOf(const Size& size) const {
    return static_cast<double>(size.evaluate([&](llvm::StringRef symbol) {
      const auto found = costs_.sizes.find(symbol.str());
      return found == costs_.sizes.end() ? Size::symbol(symbol).typical() : found->second;
    }));
  }
  double bytesOf(Value value) const { return valueOf(typeOf(value).bytes()); }
  double workOf(Operation* op) const {
    return libraryWork(op, [&](const Size& size) { return valueOf(size); });
  }
  int64_t rowsOf(Value value) const {
    return placementOf(value).isSplit() ? static_cast<int64_t>(valueOf(placementOf(value).rows))
                                        : 0;
  }

  void findBlocks() {
    std::map<std::string, std::pair<double, std::set<std::string>>> families;
    for (Operation* op : opsIn(body_)) {
      if (const std::string block = blockOf(op); !block.empty() && llvm::isa<LibraryCall>(op)) {
        auto& [work, blocks] = families[familyOf(block)];
        work += workOf(op);
        blocks.insert(block);
      }
    }
    if (families.empty()) return;
    const auto most =
        std::ranges::max_element(families, {}, [](const auto& x) { return x.second.first; });
    costs_.blocks = most->first;
    costs_.blockCount = std::ssize(most->second.second);
  }

  void measure(StateOp state) {
    (state.getKind() == "optimizer" ? costs_.moments : costs_.weights)
        .add(bytesOf(state), rowsOf(state));
    if (state.getTrainable()) costs_.gradients.add(bytesOf(state), rowsOf(state));
  }

  void measure(Operation* op) {
    const Value first = op->getResult(0);
    const int64_t rows = rowsOf(
        placementOf(first).isPartial() && op->getNumOperands() > 0 ? op->getOperand(0) : first);
    const std::string block = blockOf(op);
    const bool inBlock = !block.empty() && familyOf(block) == costs_.blocks;
    const double work = workOf(op);
    costs_.work.add(work, rows);
    if (!llvm::isa<LibraryCall>(op) && op->getNumOperands() > 0)
      costs_.streamed.add(kStoredShare * bytesOf(first), rows);
    if (!forward_.contains(op)) return;
    costs_.largestWork = std::max(costs_.largestWork, 3 * work);
    if (inBlock) costs_.forwardOfBlocks.add(work, rows);
    for (const Value result : op->getResults()) {
      if (!weighted_(result)) continue;
      const bool ofWeights = typeOf(result).elements().isConstant() && op->hasTrait<Conversion>();
      if (inBlock && !ofWeights && hasReader(result, [&](Operation* x) {
            return forward_.contains(x) && blockOf(x) != block;
          }))
        costs_.betweenBlocks.add(bytesOf(result), rowsOf(result));
      if (!hasReader(result, [&](Operation* x) { return !forward_.contains(x); }) || isRepeated(op))
        continue;
      (ofWeights ? costs_.keptWeights : costs_.kept).add(bytesOf(result), rowsOf(result));
      if (inBlock && !ofWeights) costs_.keptInBlocks.add(bytesOf(result), rowsOf(result));
    }
  }

  // Fusion computes a cheap function of one stored tensor again where it is needed.
  static bool isRepeated(Operation* op) {
    const Size elements = typeOf(op->getResult(0)).elements();
    const auto isWhole = [&](Value x) {
      return typeOf(baseOf(x)).elements() == elements &&
             producerOf(baseOf(x))->getNumOperands() > 0;
    };
    return op->hasTrait<Pointwise>() && llvm::count_if(op->getOperands(), isWhole) <= 1 &&
           llvm::none_of(op->getUsers(), llvm::IsaPred<View, LibraryCall, ReshardOp>);
  }

  bool hasReader(Value value, llvm::function_ref<bool(Operation*)> counts) const {
    return llvm::any_of(value.getUsers(), [&](Operation* user) {
      if (llvm::isa<View, ReshardOp>(user)) return hasReader(user->getResult(0), counts);
      return !llvm::isa<OutputOp, UpdateOp>(user) && counts(body_.findAncestorOpInBlock(*user));
    });
  }

  mlir::Block& body_;
  ModelCosts& costs_;
  llvm::DenseSet<Operation*> forward_;
  Dependence weighted_{isParameter};
};

void findSizes(ProgramOp program, const Model& model, const std::map<std::string, int64_t>& given,
               std::optional<int64_t> rows, ModelCosts& costs) {
  costs.sizes = given;
  const auto inputs = llvm::to_vector(program.getBody()->getOps<InputOp>());
  for (InputOp input : inputs) {
    const auto example = model.exampleShapes.find(input.getName().str());
    for (int64_t axis = 0; axis < input.getType().rank(); ++axis) {
      const std::string symbol = input.getType().dim(axis).asSymbol().str();
      if (symbol.empty()) continue;
      if (rows && input.getBatchAxis() == axis) costs.sizes[symbol] = *rows;
      if (example != model.exampleShapes.end())
        costs.sizes.try_emplace(symbol, example->second[axis]);
    }
  }
  const auto valueOf = [&](llvm::StringRef symbol) {
    expect(costs.sizes.contains(symbol.str()), "--mesh auto needs --size " + symbol + "=N");
    return costs.sizes.at(symbol.str());
  };
  for (InputOp input : inputs) {
    for (int64_t axis = 0; axis < input.getType().rank(); ++axis) {
      const int64_t extent = input.getType().dim(axis).evaluate(valueOf);
      if (input.getBatchAxis() == axis) costs.rows = std::max<int64_t>(1, extent);
    }
  }
}

}  // namespace

double Amount::on(int64_t ranks) const {
  double total = 0;
  for (const auto& [rows, amount] : parts_) {
    total += rows == 0 ? amount
                       : amount * static_cast<double>(llvm::divideCeil(rows, ranks)) /
                             static_cast<double>(rows);
  }
  return total;
}

std::optional<ModelCosts> measureCosts(const Model& model, Recipe recipe,
                                       const std::map<std::string, int64_t>& sizes,
                                       std::optional<int64_t> rows) {
  recipe.mesh = {.tensor = 2};
  recipe.contextAxes.clear();
  recipe.zero = 0;
  std::optional<ModelCosts> costs;
  compileForTrial(model, recipe, /*silent=*/false,
                  [&](mlir::ModuleOp module, llvm::StringRef stage) {
                    if (stage != kMeasuredStage) return mlir::success();
                    ModelCosts measured;
                    findSizes(findProgram(module), model, sizes, rows, measured);
                    Surveyor(findProgram(module), measured).run();
                    costs = std::move(measured);
                    return mlir::failure();
                  });
  return costs;
}

}  // namespace lockstep::driver
