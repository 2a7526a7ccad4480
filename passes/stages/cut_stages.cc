// Makes a program for each stage of a pipeline, with the ops that are at home there (see homes.h)
// and the portable ones that those need. A value that another stage needs goes straight there, so
// skip connections, tied weights and the gradients' norm are all the same case.
//
// Both ends of a transfer stand where the value was made. So all stages follow the order of the one
// program, and since a send never waits, none can wait for another in a circle.
//
// A loop over micro-batches gets an ls.turn after the last of its early transfers. Those go to
// later stages, and need nothing from later ones, so stage s can safely be `stages - 1 - s` trips
// ahead with them. That is one forward and one backward pass in turn.

#include "mlir/IR/IRMapping.h"
#include "ops/control_flow.h"
#include "ops/mesh.h"
#include "passes/passes.h"
#include "passes/stages/homes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

using Stages = uint64_t;  // a bit for each
constexpr Stages kAll = ~Stages{0};
static_assert(kMostStages <= std::numeric_limits<Stages>::digits);

Stages only(int64_t stage) { return Stages{1} << stage; }

// Which stages run each op, and which need each value.
class Demand {
 public:
  explicit Demand(Pass& pass) : homes_(pass) {
    for (Operation* op : pass.ops()) {
      const llvm::StringRef symbol = definedSymbol(op);
      if (!symbol.empty() && !isControl(op->getParentOp())) definitions_[symbol] = op;
    }
    spreadBack(pass.body());
    for (LoopOp loop : pass.body().getOps<LoopOp>()) findEarly(*loop.getBody());
  }

  Home homeOf(Value value) const { return homes_.of(value); }
  bool runs(Operation* op, int64_t stage) const { return (runs_.lookup(op) & only(stage)) != 0; }
  bool needs(Value value, int64_t stage) const { return (needs_.lookup(value) & only(stage)) != 0; }
  // For an op in a loop: whether that stage can have its results without waiting for a later stage,
  // or for an earlier trip.
  bool isEarly(Operation* op, int64_t stage) const {
    return stage >= earlyFrom_.lookup_or(op, kMostStages);
  }

 private:
  // The ops that define the sizes which this one mentions.
  llvm::SmallSetVector<Operation*, 2> definitionsFor(Operation* op) const {
    llvm::SmallSetVector<Operation*, 2> found;
    if (definitions_.empty()) return found;
    const auto visit = [&](const Size& size) {
      for (const std::string& symbol : size.symbols()) {
        // A count of picked rows also defines each rank's own, under a longer name.
        for (const llvm::StringRef name :
             {llvm::StringRef(symbol), llvm::StringRef(symbol).rsplit('.').first}) {
          if (Operation* definition = definitions_.lookup(name); definition && definition != op)
            found.insert(definition);
        }
      }
    };
    forEachSize(op, visit);
    for (const Value input : inputsOf(op)) llvm::for_each(typeOf(input).getShape(), visit);
    return found;
  }

  Stages stagesOf(Operation* op) const {
    if (llvm::isa<InputOp, OutputOp, RequireOp, GuardOp>(op)) return kAll;
    const Home home = homes_.of(op);
    if (llvm::isa<DefinesSize>(op)) return runs_.lookup(op);
    if (!home.portable) return only(home.stage.value_or(0));
    if (llvm::isa<StateOp, UpdateOp>(op)) return kAll;
    Stages stages = 0;
    for (const Value result : op->getResults()) stages |= needs_.lookup(result);
    return stages != 0 ? stages : only(home.stage.value_or(0));
  }

  void spreadBack(mlir::Block& block) {
    for (Operation& op : llvm::reverse(block)) {
      if (llvm::isa<YieldOp>(op)) continue;
      if (auto loop = llvm::dyn_cast<LoopOp>(op)) {
        for (auto [initial, next] :
             llvm::zip(loop.getInitial(), loop.getBody()->back().getOperands())) {
          for (const Value end : {initial, next})
            needs_[end] |= only(homeOf(next).stage.value_or(0));
        }
        spreadBack(*loop.getBody());
        continue;
      }
      const Stages stages = runs_[&op] = stagesOf(&op);
      for (const Value input : inputsOf(&op)) needs_[input] |= stages;
      for (Operation* definition : definitionsFor(&op)) runs_[definition] |= stages;
    }
  }

  void findEarly(mlir::Block& body) {
    const auto from = [&](Operation* op) {
      return op->getBlock() == &body ? earlyFrom_.at(op) : 0;
    };
    for (Operation& op : body.without_terminator()) {
      int64_t first = 0;
      for (const Value input : inputsOf(&op))
        first = std::max(first, input.getDefiningOp() ? from(input.getDefiningOp()) : kMostStages);
      for (Operation* definition : definitionsFor(&op)) first = std::max(first, from(definition));
      if (const Home home = homes_.of(&op); !home.portable && !llvm::isa<DefinesSize>(op))
        first = first <= home.stage ? home.stage.value_or(0) : kMostStages;
      earlyFrom_[&op] = first;
    }
  }

  const Homes homes_;
  llvm::StringMap<Operation*> definitions_;
  llvm::DenseMap<Operation*, Stages> runs_;
  llvm::DenseMap<Value, Stages> needs_;
  llvm::DenseMap<Operation*, int64_t> earlyFrom_;  // the first stage at which it is early
};

// Writes one stage's program at the Builder's place.
class StageWriter {
 public:
  StageWriter(Pass& pass, const Demand& demand, int64_t stage)
      : b_(pass.b), demand_(demand), stage_(stage), stages_(pass.recipe.mesh.pipeline) {}

  void write(mlir::Block& block) {
    for (Operation& op : block) {
      if (auto loop = llvm::dyn_cast<LoopOp>(op)) {
        write(loop);
      } else if (demand_.runs(&op, stage_)) {
        note(b_.clone(op, mapping_), demand_.isEarly(&op, stage_));
      }
      for (const Value result : op.getResults()) transfer(result);
    }
  }

 private:
  void note(Operation* made, bool early) {
    if (early) early_.insert(made);
    if (early && llvm::isa<SendOp, ReceiveOp>(made)) lastEarly_ = made;
  }

  void transfer(Value value) {
    const Home home = demand_.homeOf(value);
    if (home.portable) return;
    b_.setLocation(value.getLoc());
    for (int64_t to = 0; to < stages_; ++to) {
      if (to == home.stage || !demand_.needs(value, to)) continue;
      const bool early = demand_.isEarly(value.getDefiningOp(), to);
      if (stage_ == home.stage) {
        note(
            b_.make<SendOp>(mapping_.lookup(value), {{"stage", to}, {"early", b_.flag(early)}}, {}),
            early);
      } else if (stage_ == to) {
        auto received = b_.make<ReceiveOp>(
            {}, {{"stage", home.stage.value_or(0)}, {"early", b_.flag(early)}}, value.getType());
        mapping_.map(value, received.getResult());
        note(received, early);
      }
    }
  }

  void write(LoopOp loop) {
    auto body = std::make_unique<mlir::Block>();
    llvm::SmallVector<Value> initial, next, finals;
    for (const mlir::BlockArgument argument : loop.getBody()->getArguments()) {
      if (demand_.homeOf(argument).stage != stage_) continue;
      const unsigned number = argument.getArgNumber();
      mapping_.map(argument, body->addArgument(argument.getType(), argument.getLoc()));
      initial.push_back(mapping_.lookup(loop.getOperand(number)));
      next.push_back(loop.getBody()->back().getOperand(number));
      finals.push_back(loop.getResult(number));
    }
    {
      const mlir::OpBuilder::InsertionGuard guard(b_);
      b_.setInsertionPointToEnd(body.get());
      lastEarly_ = nullptr;
      write(*loop.getBody());
      if (body->empty()) return;
      for (Value& value : next) value = mapping_.lookup(value);
      b_.setLocation(loop.getLoc());
      b_.make<YieldOp>(next, {}, {});
      if (lastEarly_) addTurn(*body);
    }
    mlir::OperationState state(loop.getLoc(), LoopOp::getOperationName(), initial,
                               mlir::ValueRange(initial).getTypes(), loop->getAttrs());
    state.addRegion()->push_back(body.release());
    mapping_.map(finals, b_.create(state)->getResults());
  }

  void addTurn(mlir::Block& body) {
    b_.setInsertionPointAfter(lastEarly_);
    Operation* turn = b_.make<TurnOp>({}, {{"ahead", stages_ - 1 - stage_}}, {});
    Operation* rest = turn->getNextNode();
    for (Operation* op : ownOps(body)) {
      if (op == turn) break;
      if (!early_.contains(op)) op->moveBefore(rest);
    }
  }

  Builder& b_;
  const Demand& demand_;
  const int64_t stage_, stages_;
  mlir::IRMapping mapping_;
  llvm::DenseSet<Operation*> early_;
  Operation* lastEarly_ = nullptr;
};

}  // namespace

void cutStages(Pass& pass) {
  if (pass.program.getPipelineStage()) pass.fail(pass.program, "this pipeline is already cut");
  applyLayouts(pass);
  const Demand demand(pass);
  for (int64_t stage = 0; stage < pass.recipe.mesh.pipeline; ++stage) {
    pass.b.setInsertionPoint(pass.program);
    auto program = llvm::cast<ProgramOp>(pass.b.cloneWithoutRegions(*pass.program.getOperation()));
    program.setPipelineStageAttr(pass.b.getI64IntegerAttr(stage));
    pass.b.setInsertionPointToEnd(&program.getRegion().emplaceBlock());
    StageWriter(pass, demand, stage).write(pass.body());
  }
  pass.program.erase();
}

}  // namespace lockstep
