#include "compiler/plan/plan_writer.h"

#include "compiler/plan/buffer_uses.h"
#include "compiler/plan/collectives.h"
#include "compiler/plan/library_calls.h"
#include "compiler/plan/size_table.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/ADT/TypeSwitch.h"
#include "ops/collectives.h"
#include "ops/control_flow.h"
#include "ops/core/addressing.h"
#include "ops/core/blocks.h"
#include "ops/core/location.h"
#include "ops/fusion.h"
#include "ops/mesh.h"
#include "passes/analysis/known_sizes.h"

namespace lockstep {
namespace {

using mlir::Operation;
using mlir::Value;

template <typename T>
std::unique_ptr<T> boxed(T value) {
  return std::make_unique<T>(std::move(value));
}

std::unique_ptr<plan::SourceT> sourceFor(mlir::Location location) {
  const SourceLine source = sourceOf(location);
  return boxed(plan::SourceT{.file = source.file, .line = source.line, .module_ = source.module});
}

std::vector<std::string> strings(mlir::Attribute list) {
  std::vector<std::string> result;
  if (auto array = llvm::dyn_cast_if_present<mlir::ArrayAttr>(list)) {
    for (mlir::Attribute item : array) {
      if (auto text = llvm::dyn_cast<mlir::StringAttr>(item)) result.push_back(text.str());
    }
  }
  return result;
}

// What the stages of a pipeline have in common.
struct Tables {
  SizeTable sizes;
  llvm::StringMap<uint32_t> kernels;
  llvm::StringMap<uint32_t> inputs, states, outputs;  // their buffers, by name
};

// Writes one program.
class PlanWriter {
 public:
  PlanWriter(ProgramOp program, const Recipe& recipe, plan::ProgramT& plan, Tables& tables)
      : program_(program),
        recipe_(recipe),
        uses_(findUses(program)),
        plan_(plan),
        tables_(tables),
        sizes_(tables.sizes),
        known_(program) {}

  mlir::LogicalResult run() {
    declareSymbols();
    try {
      for (Operation* op : opsIn(*program_.getBody())) writeOp(op);
    } catch (const ProgramError& error) {
      return error.reportAt(current_->getLoc());
    }
    return mlir::success();
  }

 private:
  void writeOp(Operation* op) {
    current_ = op;
    if (op->hasTrait<Communicates>() && meshAxisOf(op) == MeshAxis::Data) expectEqualRounds(op);
    llvm::TypeSwitch<Operation*>(op)
        .Case<InputOp, StateOp, OutputOp, UpdateOp, RequireOp, ReadSizeOp, GuardOp, CommitOp,
              NoteOp, FreeOp, LaunchOp, AllReduceOp, SendOp, ReceiveOp, TurnOp, LoopOp, ScanOp,
              WhileOp, CondOp, YieldOp>([&](auto typed) { write(typed); })
        .Default([&](Operation* other) {
          if (llvm::isa<View, KeepOp>(other)) return;
          other->hasTrait<Communicates>() ? writeCollective(other) : writeLibraryCall(other);
        });
  }

  // A rank that ran a collective once more than the others would wait for ever.
  void expectEqualRounds(Operation* collective) {
    for (auto loop = collective->getParentOfType<LoopOp>(); loop;
         loop = loop->getParentOfType<LoopOp>()) {
      expect(known_.isSameOnAllRanks(loop.getRows()),
             "this needs a collective, but its loop runs over " + loop.getRows().str() +
                 " rows, which may differ among the ranks");
    }
  }

  template <typename Op>
  static Shape wholeShape(Op op, Value value) {
    return op.getWhole().value_or(Shape(typeOf(value).getShape()));
  }

  void declareSymbols() {
    if (recipe_.zero > 0) sizes_.declareRanks(kRanks, kRank, plan::MeshAxis::Data);
    if (recipe_.mesh.tensor > 0)
      sizes_.declareRanks(kTensorRanks, kTensorRanks.str() + kRankSuffix.str(),
                          plan::MeshAxis::Tensor);
    if (recipe_.mesh.context > 0)
      sizes_.declareRanks(kContextRanks, kContextRanks.str() + kRankSuffix.str(),
                          plan::MeshAxis::Context);
    for (auto [number, input] : llvm::enumerate(program_.getBody()->getOps<InputOp>())) {
      const Shape shape = wholeShape(input, input);
      for (auto [axis, extent] : llvm::enumerate(shape)) {
        if (!extent.asSymbol().empty()) {
          const uint32_t symbol =
              sizes_.declare(extent.asSymbol(), plan::SymbolKind::Input, number, axis);
          plan_.symbols[symbol]->ragged = known_.isRagged(extent);
        }
        if (input.getBatchAxis() != static_cast<int64_t>(axis)) continue;
        sizes_.declare(localRows(extent).asSymbol(), plan::SymbolKind::LocalRows);
        sizes_.declare(firstRow(extent).asSymbol(), plan::SymbolKind::FirstRow);
      }
    }
  }

  template <typename Action>
  void command(Action action) {
    auto& made = *plan_.commands.emplace_back(std::make_unique<plan::CommandT>());
    if (!std::is_same_v<Action, plan::AllocateT> && !std::is_same_v<Action, plan::FreeT>) {
      made.source = sourceFor(current_->getLoc());
    }
    made.action.Set(std::move(action));
  }

  void command(plan::ActionUnion action) {
    expect(action.type != plan::Action::NONE,
           current_->getName().getStringRef() + " should have been lowered by now");
    auto& made = *plan_.commands.emplace_back(std::make_unique<plan::CommandT>());
    made.source = sourceFor(current_->getLoc());
    made.action = std::move(action);
  }

  // ------------------------------------------------------------------------------------- buffers

  uint32_t bufferOf(Value value) const { return buffers_.at(baseOf(value)); }

  uint32_t addBuffer(Value value) {
    plan_.buffers.push_back(
        boxed(plan::BufferT{.bytes = sizes_(typeOf(value).bytes()), .use = uses_.lookup(value)}));
    return plan_.buffers.size() - 1;
  }

  uint32_t allocate(Value like) {
    const uint32_t buffer = addBuffer(like);
    command(plan::AllocateT{.buffer = buffer});
    return buffer;
  }

  // The buffer for a result. If the op works in place, it starts as a copy of `initial`.
  uint32_t place(mlir::OpResult result, Value initial = nullptr) {
    auto inPlace = llvm::dyn_cast<InPlace>(current_);
    const llvm::ArrayRef<int64_t> reuses =
        inPlace ? inPlace.reusedOperands() : llvm::ArrayRef<int64_t>();
    const int64_t operand =
        result.getResultNumber() < reuses.size() ? reuses[result.getResultNumber()] : -1;
    if (operand >= 0 && operand < current_->getNumOperands()) {
      const uint32_t buffer = bufferOf(current_->getOperand(operand));
      return buffers_[result] = buffer;
    }
    const auto destination = destinations_.find(result);
    const uint32_t buffer =
        destination == destinations_.end() ? allocate(result) : destination->second;
    buffers_[result] = buffer;
    if (initial) command(plan::CopyT{.from = bufferOf(initial), .to = buffer});
    return buffer;
  }

  std::vector<std::unique_ptr<plan::ExtentT>> extents(llvm::ArrayRef<Size> shape) {
    std::vector<std::unique_ptr<plan::ExtentT>> result;
    for (const Size& size : shape)
      result.push_back(boxed(plan::ExtentT{.size = sizes_(size), .text = size.str()}));
    return result;
  }

  // --------------------------------------------------------------------------------------- frame

  // Finds the buffer that an earlier stage gave to this name, or else makes one and returns true.
  bool isNew(llvm::StringMap<uint32_t>& known, llvm::StringRef name, Value value) {
    const auto [entry, fresh] = known.try_emplace(name);
    if (fresh) entry->second = addBuffer(value);
    return fresh;
  }

  void write(InputOp op) {
    const bool fresh = isNew(tables_.inputs, op.getName(), op);
    buffers_[op] = tables_.inputs.at(op.getName());
    if (!fresh) return;
    plan::InputT input;
    input.name = op.getName().str();
    input.dtype = dtypeOf(op.getType().getElement());
    input.shape = extents(wholeShape(op, op));
    input.batch_axis = static_cast<int32_t>(op.getBatchAxis().value_or(-1));
    input.buffer = bufferOf(op);
    plan_.inputs.push_back(boxed(std::move(input)));
  }

  void write(StateOp op) {
    using Kind = plan::StateKind;
    const bool fresh = isNew(tables_.states, op.firstName(), op);
    buffers_[op] = tables_.states.at(op.firstName());
    if (!fresh) return;
    plan::StateT state{.names = strings(op.getNames()),
                       .kind = llvm::StringSwitch<Kind>(op.getKind())
                                   .Case("parameter", Kind::Parameter)
                                   .Case("buffer", Kind::Buffer)
                                   .Case("optimizer", Kind::Optimizer)
                                   .Case("hyperparameter", Kind::Hyperparameter)
                                   .Case("step", Kind::Step)
                                   .Case("seed", Kind::Seed)
                                   .Default(Kind::Constant),
                       .trainable = op.getTrainable(),
                       .dtype = dtypeOf(op.getType().getElement()),
                       .buffer = bufferOf(op),
                       .sharded = op.getWhole().has_value(),
                       .stage = static_cast<int32_t>(op.getStage().value_or(-1)),
                       .rows = op.getRows().value_or(0),
                       .inner = op.getInner().value_or(0)};
    for (const Size& extent : op.wholeType().getShape()) state.shape.push_back(extent.offset());
    plan_.states.push_back(boxed(std::move(state)));
  }

  void write(OutputOp op) {
    const TensorType local = op.getValue().getType();
    const Shape whole = wholeShape(op, op.getValue());
    plan::OutputT output;
    output.buffer = bufferOf(op.getValue());
    // Every stage leaves it in the same buffer.
    if (program_.getPipelineStage()) {
      const bool fresh = isNew(tables_.outputs, op.getName(), op.getValue());
      const plan::CopyT copy{.from = output.buffer, .to = tables_.outputs.at(op.getName())};
      command(plan::AllocateT{.buffer = output.buffer = copy.to});
      command(copy);
      if (!fresh) return;
    }
    output.name = op.getName().str();
    output.dtype = dtypeOf(local.getElement());
    output.shape = extents(whole);
    if (const std::optional<int64_t> axis = op.getBatchAxis();
        axis && *axis >= 0 && *axis < local.rank()) {
      output.batch_axis = static_cast<int32_t>(*axis);
      if (local.getShape() != llvm::ArrayRef(whole))
        output.local_extent = static_cast<int32_t>(sizes_(local.dim(*axis)));
    }
    plan_.outputs.push_back(boxed(std::move(output)));
  }

  void write(UpdateOp op) {
    const plan::CopyT copy{.from = bufferOf(op.getValue()), .to = bufferOf(op.getState())};
    if (copy.from != copy.to) command(copy);
  }

  void write(RequireOp op) {
    const Condition condition = op.getCondition();
    auto made = std::make_unique<plan::ConditionT>();
    made->holds = sizes_(condition);
    made->text = condition.str();
    made->reason = op.getReason().str();
    made->source = sourceFor(op.getLoc());
    if (!known_.dependsOnData(condition) && !isControl(op->getParentOp())) {
      if (program_.getPipelineStage().value_or(0) == 0) plan_.conditions.push_back(std::move(made));
      return;
    }
    plan::RequireT require;
    require.condition = std::move(made);
    command(std::move(require));
  }

  void write(ReadSizeOp op) {
    const std::optional<Size> bound = known_.boundOf(op);
    command(plan::ReadSizeT{.buffer = bufferOf(op.getValue()),
                            .symbol = sizes_.declare(op.getSymbol(), plan::SymbolKind::Data),
                            .bound = bound ? static_cast<int32_t>(sizes_(*bound)) : -1});
  }

  void write(GuardOp op) {
    expect(!isControl(op->getParentOp()),
           "Python branches on a tensor's value inside a loop or a branch of the plan; use "
           "torch.cond");
    expect(op->getParentOp() == program_,
           "each micro-batch could take another side of this branch on a tensor's value; compile "
           "without --inexact-micro-batch");
    command(plan::GuardT{.buffer = bufferOf(op.getValue()),
                         .expected = op.getExpected(),
                         .number = static_cast<uint32_t>(op.getNumber())});
  }

  void write(CommitOp op) { command(plan::CommitT{.guarded = op.getGuarded()}); }

  void write(NoteOp op) {
    plan::NoteT& note = *plan_.notes.emplace_back(std::make_unique<plan::NoteT>());
    note.text = op.getText().str();
    note.source = sourceFor(op.getLoc());
  }

  // -------------------------------------------------------------------------------------- bodies

  // A body that is being written.
  struct Body {
    llvm::SmallVector<uint32_t> targets;  // the buffer for each value that it yields
    llvm::SmallVector<uint32_t> slices;   // those of a scan, which end with it
  };

  // Each carry's argument has the buffer of the result that it becomes.
  Body placeCarries(Operation* op) {
    Body body;
    for (size_t i = 0; i < carriesOf(op); ++i) {
      body.targets.push_back(place(op->getOpResult(i), op->getOperand(i)));
      buffers_[op->getRegion(0).getArgument(i)] = body.targets.back();
    }
    return body;
  }

  void open(Operation* op, Body body) {
    for (mlir::Block* block : bodiesOf(op)) {
      for (size_t i = carriesOf(op); i < body.targets.size(); ++i) {
        Value made = baseOf(block->back().getOperand(i));
        if (made.getParentBlock() == block) destinations_.try_emplace(made, body.targets[i]);
      }
    }
    bodies_.push_back(std::move(body));
  }

  void write(LoopOp op) {
    int64_t ahead = 0;
    for (TurnOp turn : op.getBody()->getOps<TurnOp>()) ahead = turn.getAhead();
    open(op, placeCarries(op));
    command(plan::RepeatT{.rows = sizes_(op.getRows()),
                          .step = sizes_(Size(op.getStep())),
                          .offset = sizes_.declare(op.getOffset(), plan::SymbolKind::Data),
                          .count = sizes_.declare(op.getCount(), plan::SymbolKind::Data),
                          .ahead = static_cast<uint32_t>(ahead)});
  }

  void write(TurnOp op) {
    expect(op.getAhead() == recipe_.mesh.pipeline - 1 - program_.getPipelineStage().value_or(0),
           "a stage must be `ahead` by as many trips as there are stages after it");
    command(plan::TurnT{});
  }

  void write(WhileOp op) {
    open(op, placeCarries(op));
    command(plan::WhileT{.buffer = bodies_.back().targets.front()});
  }

  void write(ScanOp op) {
    Body body = placeCarries(op);
    plan::ScanT scan{.length = sizes_(op.getLength()), .reverse = op.getReverse()};
    for (const mlir::BlockArgument slice :
         op.getBody()->getArguments().drop_front(op.getCarries())) {
      body.slices.push_back(buffers_[slice] = allocate(slice));
      scan.reads.emplace_back(bufferOf(op->getOperand(slice.getArgNumber())), body.slices.back());
    }
    for (const mlir::OpResult stack : op->getOpResults().drop_front(op.getCarries())) {
      body.slices.push_back(allocate(op.getBody()->back().getOperand(stack.getResultNumber())));
      body.targets.push_back(body.slices.back());
      scan.writes.emplace_back(place(stack), body.slices.back());
    }
    open(op, std::move(body));
    command(std::move(scan));
  }

  void write(CondOp op) {
    open(op, {llvm::map_to_vector(op->getOpResults(), [&](auto x) { return place(x); })});
    command(plan::BranchT{.buffer = bufferOf(op.getPredicate())});
  }

  void write(YieldOp op) {
    expect(!bodies_.empty(), "only a body can yield");
    const Body& body = bodies_.back();
    llvm::SmallSetVector<uint32_t, 4> own;
    for (auto [value, target] : llvm::zip(op.getValues(), body.targets)) {
      const plan::CopyT copy{.from = bufferOf(value), .to = target};
      if (copy.from != copy.to) command(copy);
      if (baseOf(value).getParentBlock() == op->getBlock()) own.insert(copy.from);
    }
    own.set_subtract(body.targets);
    for (const uint32_t buffer : own) command(plan::FreeT{.buffer = buffer});
    if (llvm::isa<CondOp>(op->getParentOp()) && op->getParentRegion()->getRegionNumber() == 0)
      return command(plan::OtherwiseT{});
    command(plan::EndT{});
    for (const uint32_t buffer : body.slices) command(plan::FreeT{.buffer = buffer});
    bodies_.pop_back();
  }

  void write(FreeOp op) { command(plan::FreeT{.buffer = bufferOf(op.getValue())}); }

  // ---------------------------------------------------------------------------------------- work

  uint32_t addCheck(mlir::DictionaryAttr check) {
    const auto what = check.getAs<mlir::StringAttr>("what");
    const auto lower = check.getAs<SizeAttr>("lower");
    const auto upper = check.getAs<SizeAttr>("upper");
    const auto source = check.getAs<mlir::LocationAttr>("source");
    expect(what && lower && upper && source, "a check needs `what`, `lower`, `upper` and `source`");
    plan::CheckT made;
    made.what = what.str();
    made.inputs = strings(check.get("inputs"));
    made.lower = sizes_(lower.getValue());
    made.upper = sizes_(upper.getValue());
    made.source = sourceFor(source);
    if (const auto message = check.getAs<mlir::StringAttr>("message")) made.message = message.str();
    plan_.checks.push_back(boxed(std::move(made)));
    return plan_.checks.size() - 1;
  }

  void write(LaunchOp op) {
    const auto [kernel, fresh] = tables_.kernels.try_emplace(op.getKernel(), plan_.kernels.size());
    if (fresh) {
      plan_.kernels.push_back(
          boxed(plan::KernelT{.name = op.getKernel().str(),
                              .summary = op.getSummary().value_or("").str(),
                              .threads = static_cast<uint32_t>(op.getThreads().value_or(0)),
                              .words = static_cast<uint32_t>(op.getWords().value_or(0))}));
    }
    expect(op.getWorkItems().has_value(), "this launch has not been through a back end");
    plan::LaunchT launch{
        .kernel = kernel->second,
        .sizes = sizes_(op.getSizes()),
        .work_items = sizes_(op.getWorkItems().value_or(0)),
        .cost = sizes_(op.getCost()),
        .bytes = op.getBytes() ? static_cast<int32_t>(sizes_(*op.getBytes())) : -1};
    for (Value input : op.getInputs()) launch.buffers.push_back(bufferOf(input));
    for (mlir::OpResult result : op->getResults()) {
      launch.buffers.push_back(
          place(result, op.getUpdates() ? op.getOperand(op.getOverwrites()[1]) : Value()));
    }
    if (const mlir::ArrayAttr checks = op.getChecksAttr()) {
      for (auto check : checks.getAsRange<mlir::DictionaryAttr>())
        launch.checks.push_back(addCheck(check));
    }
    command(std::move(launch));
  }

  void writeLibraryCall(Operation* op) {
    auto read = [&](Value x) { return bufferOf(x); };
    auto written = [&](mlir::OpResult x) { return place(x); };
    command(libraryCallFor(op, {sizes_, read, written, recipe_.tf32}));
  }

  void write(AllReduceOp op) {
    plan::AllReduceT bucket{.over = planAxisOf(op)};
    for (auto [part, total, kind] :
         llvm::zip(op.getParts(), op->getResults(), strings(op.getKinds()))) {
      bucket.parts.emplace_back(place(total, part), dtypeOf(typeOf(part).getElement()),
                                reductionNamed(kind));
    }
    command(std::move(bucket));
  }

  void writeCollective(Operation* op) {
    const mlir::OpResult result = op->getOpResult(0);
    if (const auto state = op->getAttrOfType<mlir::StringAttr>("fills")) {
      expect(tables_.states.contains(state), "there is no state '" + state.getValue() + "'");
      buffers_[result] = tables_.states.at(state);
    } else {
      place(result);
    }
    command(collectiveFor(op, sizes_, bufferOf(op->getOperand(0)), bufferOf(result)));
  }

  void write(SendOp op) {
    command(plan::SendT{.buffer = bufferOf(op.getValue()),
                        .stage = static_cast<uint32_t>(op.getStage()),
                        .early = op.getEarly()});
  }

  void write(ReceiveOp op) {
    command(plan::ReceiveT{.buffer = place(op->getOpResult(0)),
                           .stage = static_cast<uint32_t>(op.getStage()),
                           .early = op.getEarly()});
  }

  ProgramOp program_;
  const Recipe& recipe_;
  const llvm::DenseMap<Value, plan::Use> uses_;

  plan::ProgramT& plan_;
  Tables& tables_;
  SizeTable& sizes_;
  const KnownSizes known_;
  Operation* current_ = nullptr;
  llvm::DenseMap<Value, uint32_t> buffers_;
  std::vector<Body> bodies_;                      // the innermost last
  llvm::DenseMap<Value, uint32_t> destinations_;  // of what is computed straight into a result
};

}  // namespace

plan::DType dtypeOf(mlir::Type element) {
  using plan::DType;
  if (isHalf(element)) return element.isF16() ? DType::F16 : DType::BF16;
  if (isFloat(element)) return element.isF64() ? DType::F64 : DType::F32;
  if (isUnsigned(element)) return isBool(element) ? DType::Bool : DType::U8;
  switch (element.getIntOrFloatBitWidth()) {
    case 8:
      return DType::I8;
    case 16:
      return DType::I16;
    case 32:
      return DType::I32;
    default:
      return DType::I64;
  }
}

mlir::LogicalResult writeCommands(mlir::ModuleOp module, const Recipe& recipe,
                                  plan::ProgramT& plan) {
  if (recipe.mesh != Recipe::Mesh()) {
    plan.mesh = boxed(plan::MeshT{.tensor = static_cast<uint32_t>(recipe.mesh.tensor),
                                  .context = static_cast<uint32_t>(recipe.mesh.context)});
  }
  Tables tables{SizeTable(plan)};
  for (ProgramOp program : module.getOps<ProgramOp>()) {
    if (plan.mesh && program.getPipelineStage()) plan.mesh->stages.push_back(plan.commands.size());
    if (failed(PlanWriter(program, recipe, plan, tables).run())) return mlir::failure();
  }
  return mlir::success();
}

}  // namespace lockstep
