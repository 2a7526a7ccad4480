#include "runtime/testing/programs.h"

#include <memory>
#include <string>

#include "runtime/base/status.h"
#include "runtime/testing/builder.h"

namespace lockstep::runtime {

using namespace building;  // NOLINT(google-build-using-namespace)

absl::Status TestProgram::Write(const std::filesystem::path& path) const {
  std::vector<std::span<const std::byte>> values;
  values.reserve(initial_values.size());
  for (const Tensor& value : initial_values) values.emplace_back(value.bytes);
  return WritePlan(path, program, values);
}

absl::StatusOr<Plan> TestProgram::WriteAndLoad(const std::filesystem::path& path) const {
  LOCKSTEP_RETURN_IF_ERROR(Write(path));
  return Plan::Load(path);
}

TestProgram Regression(bool training) {
  Builder b(training);
  const uint32_t n = b.Symbol("n", SymbolKind::Input);
  const uint32_t rows = b.Symbol("rows", SymbolKind::LocalRows);
  const uint32_t one = b.Constant(1);
  const uint32_t three = b.Constant(3);
  const uint32_t classes = b.Constant(10);
  Append(b.program().conditions, b.AtMost(n, 100, "n <= 100"));
  const uint32_t x = b.Input("x", DType::F32, {{n, "n"}, {three, "3"}}, b.Times(12, rows));
  const uint32_t y = b.Input("y", DType::I64, {{n, "n"}}, b.Times(8, rows));
  const uint32_t w = b.State({"w", "tied.w"}, plan::StateKind::Parameter,
                             TensorOf<float>(DType::F32, {3}, {1, 0, -1}));
  b.State({"seen"}, plan::StateKind::Buffer, TensorOf<int64_t>(DType::I64, {}, {5}));

  plan::CheckT check;
  check.what = "label";
  check.inputs = {"y"};
  check.lower = b.Constant(0);
  check.upper = classes;
  check.source = Line(41);

  const uint32_t prediction = b.TimesColumn(x, rows, three, {three, one}, w);
  const uint32_t error = b.Allocate(b.Times(4, rows));
  b.Launch(kResidual, {prediction, y, error}, {classes}, rows,
           {Append(b.program().checks, std::move(check))});
  const uint32_t loss = b.TimesColumn(error, one, rows, {rows, one}, error);
  const uint32_t gradient = b.TimesColumn(x, three, rows, {one, three}, error);
  b.Do(plan::FreeT{.buffer = error});
  b.Do(plan::AllReduceT{.parts = {{loss, DType::F32, plan::Reduction::Sum},
                                  {gradient, DType::F32, plan::Reduction::Sum}}});
  b.Do(plan::CommitT{});
  if (training) b.Launch(kDescend, {w, gradient}, {}, three);
  b.Do(plan::FreeT{.buffer = gradient});

  b.Output("loss", DType::F32, {}, loss);
  plan::OutputT& output = b.Output("prediction", DType::F32, {{n, "n"}}, prediction);
  output.batch_axis = 0;
  output.local_extent = static_cast<int32_t>(rows);
  return b.Finish();
}

TensorSet RegressionRows(int64_t first, int64_t count) {
  std::vector<float> x;
  std::vector<int64_t> y;
  for (int64_t row = first; row < first + count; ++row) {
    x.insert(x.end(), {static_cast<float>(row) / 10, 1, static_cast<float>(-row) / 5});
    y.push_back(row % 10);
  }
  TensorSet batch;
  batch.Keep("x", TensorOf(DType::F32, {count, 3}, x));
  batch.Keep("y", TensorOf(DType::I64, {count}, y));
  return batch;
}

TestProgram Counting() {
  Builder b(/*training=*/false);
  const uint32_t kept = b.Symbol("kept", SymbolKind::Data);
  const uint32_t n = b.Symbol("n", SymbolKind::Input);
  const uint32_t rows = b.Symbol("rows", SymbolKind::LocalRows);
  const uint32_t first = b.Symbol("first", SymbolKind::FirstRow);
  const uint32_t counts = b.Input("counts", DType::I64, {{n, "n"}}, b.Times(8, rows));
  const uint32_t seed = b.State({}, plan::StateKind::Seed, TensorOf<int64_t>(DType::I64, {}, {0}));

  const uint32_t sum = b.Allocate(b.Constant(8));
  b.Launch(kTotal, {counts, sum}, {rows}, b.Constant(1));
  b.Do(plan::ReadSizeT{.buffer = sum, .symbol = 0});
  b.Do(plan::FreeT{.buffer = sum});
  plan::RequireT require;
  require.condition = std::make_unique<plan::ConditionT>(b.AtMost(kept, 50, "kept <= 50"));
  b.Do(std::move(require));
  const uint32_t numbers = b.Allocate(b.Times(8, kept));
  b.Launch(kCountUp, {numbers}, {b.Times(100, first)}, kept);
  const uint32_t gathered = b.Allocate(b.Times(8, n));
  b.Do(plan::AllGatherT{{}, counts, gathered, b.Constant(1), b.Times(8, rows)});
  const uint32_t seed_copy = b.Allocate(b.Constant(8));
  b.Do(plan::CopyT{.from = seed, .to = seed_copy});
  b.Do(plan::CommitT{});

  plan::OutputT& split = b.Output("numbers", DType::I64, {{kept, "kept"}}, numbers);
  split.batch_axis = 0;
  split.local_extent = static_cast<int32_t>(kept);
  b.Output("gathered", DType::I64, {{n, "n"}}, gathered).batch_axis = 0;
  b.Output("seed", DType::I64, {}, seed_copy);
  return b.Finish();
}

TestProgram Matching() {
  Builder b(/*training=*/false);
  const uint32_t n = b.Symbol("n", SymbolKind::Input);
  const uint32_t rows = b.Symbol("rows", SymbolKind::LocalRows);
  const uint32_t two = b.Constant(2);
  const uint32_t cost =
      b.Input("cost", DType::F32, {{n, "n"}, {two, "2"}, {two, "2"}}, b.Times(16, rows));
  const uint32_t count = b.Input("count", DType::I64, {{n, "n"}}, b.Times(8, rows));
  const uint32_t chosen = b.Allocate(b.Times(16, rows));
  b.Do(plan::AssignT{{}, cost, count, chosen, rows, two, two});
  b.Do(plan::CommitT{});

  plan::OutputT& output = b.Output("chosen", DType::I64, {{n, "n"}, {two, "2"}}, chosen);
  output.batch_axis = 0;
  output.local_extent = static_cast<int32_t>(rows);
  return b.Finish();
}

}  // namespace lockstep::runtime
