// The test programs that have a mesh.

#include <numeric>

#include "runtime/plan/dtype.h"
#include "runtime/testing/builder.h"

namespace lockstep::runtime {
namespace {

using namespace building;  // NOLINT(google-build-using-namespace)
using plan::MeshAxis;
using plan::StateKind;

class Pipeline {
 public:
  Pipeline(int stages, int64_t micro_batch) : last_(stages - 1), step_(b_.Constant(micro_batch)) {}

  TestProgram Build() {
    b_.program().states[0]->stage = 0;
    First();
    for (uint32_t stage = 1; stage < last_; ++stage) Middle(stage);
    Last();
    b_.Output("loss", DType::F32, {}, loss_);
    return b_.Finish();
  }

 private:
  void Repeat(uint32_t stage) {
    b_.Do(plan::RepeatT{
        .rows = rows_, .step = step_, .offset = 1, .count = 2, .ahead = last_ - stage});
  }

  uint32_t Receive(uint32_t stage, bool early) {
    const uint32_t buffer = b_.Allocate(b_.Times(4, count_));
    b_.Do(plan::ReceiveT{.buffer = buffer, .stage = stage, .early = early});
    return buffer;
  }

  void SendAndFree(uint32_t buffer, uint32_t stage, bool early) {
    b_.Do(plan::SendT{.buffer = buffer, .stage = stage, .early = early});
    b_.Free({buffer});
  }

  uint32_t TakeRows(uint32_t input, int64_t words) {
    const uint32_t rows = b_.Allocate(b_.Times(4 * words, count_));
    b_.Launch(kTake, {input, rows}, {b_.Times(words, offset_)}, b_.Times(words, count_));
    return rows;
  }

  void ReceiveLossAndCommit() {
    b_.Do(plan::AllocateT{.buffer = loss_});
    b_.Do(plan::ReceiveT{.buffer = loss_, .stage = last_});
    b_.Do(plan::CommitT{});
  }

  void First() {
    b_.BeginStage();
    const uint32_t gradient = b_.Allocate(b_.Constant(12));
    b_.Launch(kClear, {gradient}, {}, three_);
    Repeat(0);
    const uint32_t x = TakeRows(x_, 3);
    SendAndFree(b_.TimesColumn(x, count_, three_, {three_, one_}, w_), 1, /*early=*/true);
    b_.Do(plan::TurnT{});
    const uint32_t error = Receive(1, /*early=*/false);
    const uint32_t term = b_.TimesColumn(x, three_, count_, {one_, three_}, error);
    b_.Launch(kAdd, {gradient, term}, {}, three_);
    b_.Free({x, error, term});
    b_.Do(plan::EndT{});
    b_.Do(plan::AllReduceT{.parts = {{gradient, DType::F32, plan::Reduction::Sum}}});
    ReceiveLossAndCommit();
    b_.Launch(kDescend, {w_, gradient}, {}, three_);
    b_.Free({gradient});
  }

  void Middle(uint32_t stage) {
    b_.BeginStage();
    Repeat(stage);
    SendAndFree(Receive(stage - 1, /*early=*/true), stage + 1, /*early=*/true);
    b_.Do(plan::TurnT{});
    SendAndFree(Receive(stage + 1, /*early=*/false), stage - 1, /*early=*/false);
    b_.Do(plan::EndT{});
    ReceiveLossAndCommit();
  }

  // Its loop has no Turn.
  void Last() {
    b_.BeginStage();
    b_.Do(plan::AllocateT{.buffer = loss_});
    b_.Launch(kClear, {loss_}, {}, one_);
    Repeat(last_);
    const uint32_t prediction = Receive(last_ - 1, /*early=*/true);
    const uint32_t y = TakeRows(y_, 2);
    const uint32_t error = b_.Allocate(b_.Times(4, count_));
    const uint32_t classes = b_.Constant(10);
    plan::CheckT check;
    check.what = "label";
    check.lower = b_.Constant(0);
    check.upper = classes;
    b_.Launch(kResidual, {prediction, y, error}, {classes}, count_,
              {Append(b_.program().checks, std::move(check))});
    const uint32_t term = b_.TimesColumn(error, one_, count_, {count_, one_}, error);
    b_.Launch(kAdd, {loss_, term}, {}, one_);
    b_.Free({prediction, y, term});
    SendAndFree(error, last_ - 1, /*early=*/false);
    b_.Do(plan::EndT{});
    b_.Do(plan::AllReduceT{.parts = {{loss_, DType::F32, plan::Reduction::Sum}}});
    for (uint32_t stage = 0; stage < last_; ++stage)
      b_.Do(plan::SendT{.buffer = loss_, .stage = stage});
    b_.Do(plan::CommitT{});
  }

  Builder b_{/*training=*/true};
  const uint32_t last_;
  const uint32_t step_;
  const uint32_t one_ = b_.Constant(1);
  const uint32_t three_ = b_.Constant(3);
  const uint32_t n_ = b_.Symbol("n", SymbolKind::Input);
  const uint32_t offset_ = b_.Symbol("offset", SymbolKind::Data);
  const uint32_t count_ = b_.Symbol("count", SymbolKind::Data);
  const uint32_t rows_ = b_.Symbol("rows", SymbolKind::LocalRows);
  const uint32_t x_ = b_.Input("x", DType::F32, {{n_, "n"}, {three_, "3"}}, b_.Times(12, rows_));
  const uint32_t y_ = b_.Input("y", DType::I64, {{n_, "n"}}, b_.Times(8, rows_));
  const uint32_t w_ =
      b_.State({"w", "tied.w"}, StateKind::Parameter, TensorOf<float>(DType::F32, {3}, {1, 0, -1}));
  const uint32_t loss_ = b_.Buffer(b_.Constant(4));
};

plan::StateT& CountingState(Builder& b, std::vector<std::string> names, StateKind kind,
                            std::vector<int64_t> shape, float first) {
  std::vector<float> values(*DenseBytes(1, shape));
  std::iota(values.begin(), values.end(), first);
  b.State(std::move(names), kind, TensorOf(DType::F32, std::move(shape), values));
  return *b.program().states.back();
}

// A rank's part of `count` things that are divided evenly along the tensor axis.
uint32_t EvenCount(Builder& b, int64_t count, uint32_t rank, uint32_t ranks) {
  const uint32_t run =
      b.Size(SizeOp::FloorDivide, b.Size(SizeOp::Add, ranks, b.Constant(count - 1)), ranks);
  const uint32_t left =
      b.Size(SizeOp::Add, b.Constant(count), b.Times(-1, b.Size(SizeOp::Multiply, rank, run)));
  return b.Size(SizeOp::Max, b.Constant(0), b.Size(SizeOp::Min, run, left));
}

}  // namespace

TestProgram PipelinedRegression(int stages, int64_t micro_batch) {
  return Pipeline(stages, micro_batch).Build();
}

TestProgram DividedStates(bool on_mesh) {
  Builder b(/*training=*/false);
  const uint32_t n = b.Symbol("n", SymbolKind::Input);
  const uint32_t local = b.Symbol("rows", SymbolKind::LocalRows);
  const uint32_t x = b.Input("x", DType::I64, {{n, "n"}}, b.Times(8, local));
  plan::StateT& columns = CountingState(b, {"columns"}, StateKind::Parameter, {2, 5, 3}, 100);
  plan::StateT& rows = CountingState(b, {"rows"}, StateKind::Parameter, {3, 2}, 200);
  CountingState(b, {"whole", "tied"}, StateKind::Buffer, {4}, 300);
  plan::StateT& moment = CountingState(b, {"moment"}, StateKind::Optimizer, {4, 3}, 400);
  plan::OutputT& copy = b.Output("copy", DType::I64, {{n, "n"}}, x);
  copy.batch_axis = 0;
  copy.local_extent = static_cast<int32_t>(local);
  if (!on_mesh) {
    b.Do(plan::CommitT{});
    return b.Finish();
  }

  b.mesh().tensor = 2;
  b.mesh().context = 1;
  std::tie(columns.rows, columns.inner) = std::tuple(5, 3);
  std::tie(rows.stage, rows.rows, rows.inner) = std::tuple(1, 3, 2);
  std::tie(moment.stage, moment.rows, moment.inner, moment.sharded) = std::tuple(0, 3, 1, true);
  const uint32_t rank = b.Symbol("rank", SymbolKind::Rank, MeshAxis::Tensor);
  const uint32_t ranks = b.Symbol("ranks", SymbolKind::Ranks, MeshAxis::Tensor);
  const auto output = [&](const std::string& name, uint32_t elements) {
    return b.Output(name, DType::F32, {{elements, "some"}}, b.Buffer(b.Times(4, elements))).buffer;
  };
  const uint32_t gathered = output("gathered", b.Constant(30));
  const uint32_t halo = output("halo", b.Constant(12));
  const uint32_t exchanged = output("exchanged", b.Times(15, EvenCount(b, 2, rank, ranks)));
  const uint32_t two = b.Constant(2);
  const uint32_t five = b.Constant(5);
  const uint32_t unit = b.Constant(12);
  for (int stage = 0; stage < 2; ++stage) {
    b.BeginStage();
    for (const uint32_t buffer : {gathered, halo, exchanged}) b.Do(plan::AllocateT{{}, buffer});
    b.Do(plan::AllGatherT{.from = columns.buffer,
                          .to = gathered,
                          .outer = two,
                          .piece = b.Times(12, EvenCount(b, 5, rank, ranks)),
                          .over = MeshAxis::Tensor,
                          .unit = static_cast<int32_t>(unit)});
    b.Do(plan::HaloT{
        {}, columns.buffer, halo, two, five, unit, two, b.Constant(0), two, MeshAxis::Tensor});
    b.Do(plan::AllToAllT{{}, columns.buffer, exchanged, two, five, unit, MeshAxis::Tensor});
    b.Do(plan::CommitT{});
  }
  return b.Finish();
}

}  // namespace lockstep::runtime
