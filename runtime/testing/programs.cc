#include "runtime/testing/programs.h"

#include <memory>
#include <string>

#include "runtime/base/status.h"
#include "runtime/io/files.h"

namespace lockstep::runtime {
namespace {

using plan::DType;
using plan::SizeOp;
using plan::SymbolKind;
using Indices = std::vector<uint32_t>;
using Shape = std::vector<std::pair<uint32_t, std::string>>;

// In the order of kernels.cc.
enum Kernel : uint8_t { kResidual, kDescend, kTotal, kCountUp };

template <typename T>
uint32_t Append(std::vector<std::unique_ptr<T>>& list, T item) {
  list.push_back(std::make_unique<T>(std::move(item)));
  return list.size() - 1;
}

template <typename T>
Tensor TensorOf(DType dtype, std::vector<int64_t> shape, const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {dtype, std::move(shape), {bytes.begin(), bytes.end()}};
}

std::unique_ptr<plan::SourceT> Line(uint32_t line) {
  auto source = std::make_unique<plan::SourceT>();
  source->file = "model.py";
  source->line = line;
  source->module_ = "head";
  return source;
}

class Builder {
 public:
  explicit Builder(bool training) {
    program_.producer = "a test";
    program_.training = training;
    program_.target = std::make_unique<plan::TargetT>();
    program_.target->name = "portable";
    for (const char* name : {"residual", "descend", "total", "count_up"}) {
      plan::KernelT kernel;
      kernel.name = name;
      Append(program_.kernels, std::move(kernel));
    }
    const MappedFile code = MappedFile::Open("runtime/testing/libkernels.so").value();
    program_.code.assign(AsText(code.bytes()).begin(), AsText(code.bytes()).end());
  }

  uint32_t Size(SizeOp op, int64_t a, int64_t b = 0) {
    program_.sizes.emplace_back(op, a, b);
    return program_.sizes.size() - 1;
  }
  uint32_t Constant(int64_t value) { return Size(SizeOp::Constant, value); }
  uint32_t Times(int64_t factor, uint32_t size) {
    return Size(SizeOp::Multiply, Constant(factor), size);
  }

  // An Input symbol is axis 0 of the first input.
  uint32_t Symbol(const std::string& name, SymbolKind kind) {
    plan::SymbolT symbol;
    symbol.name = name;
    symbol.kind = kind;
    return Size(SizeOp::Symbol, Append(program_.symbols, std::move(symbol)));
  }

  plan::ConditionT AtMost(uint32_t size, int64_t most, const std::string& text) {
    plan::ConditionT condition;
    condition.holds = Size(SizeOp::LessEqual, size, Constant(most));
    condition.text = text;
    condition.reason = "a table is that long";
    condition.source = Line(7);
    return condition;
  }

  uint32_t Input(const std::string& name, DType dtype, const Shape& shape, uint32_t bytes) {
    auto input = Named<plan::InputT>(name, dtype, shape, Buffer(bytes));
    input.batch_axis = 0;
    return program_.inputs[Append(program_.inputs, std::move(input))]->buffer;
  }

  plan::OutputT& Output(const std::string& name, DType dtype, const Shape& shape, uint32_t buffer) {
    Append(program_.outputs, Named<plan::OutputT>(name, dtype, shape, buffer));
    return *program_.outputs.back();
  }

  uint32_t State(std::vector<std::string> names, plan::StateKind kind, Tensor value) {
    plan::StateT state;
    state.names = std::move(names);
    state.kind = kind;
    state.trainable = kind == plan::StateKind::Parameter;
    state.dtype = value.dtype;
    state.shape = value.shape;
    state.buffer = Buffer(Constant(std::ssize(value.bytes)));
    values_.push_back(std::move(value));
    return program_.states[Append(program_.states, std::move(state))]->buffer;
  }

  template <typename Action>
  void Do(Action action) {
    plan::CommandT command;
    command.action.Set(std::move(action));
    command.source = Line(30);
    Append(program_.commands, std::move(command));
  }

  uint32_t Allocate(uint32_t bytes) {
    const uint32_t buffer = Buffer(bytes);
    Do(plan::AllocateT{.buffer = buffer});
    return buffer;
  }

  void Launch(Kernel kernel, Indices buffers, Indices sizes, uint32_t items, Indices checks = {}) {
    // The cost is high enough for the threads to share the items.
    Do(plan::LaunchT{{},
                     kernel,
                     std::move(buffers),
                     std::move(sizes),
                     items,
                     Constant(1 << 20),
                     std::move(checks)});
  }

  // [m, k] with the given strides, times a dense column.
  uint32_t TimesColumn(uint32_t a, uint32_t m, uint32_t k, Indices strides, uint32_t column) {
    plan::MatMulT matmul;
    matmul.m = m;
    matmul.n = Constant(1);
    matmul.k = k;
    matmul.a =
        std::make_unique<plan::StridedT>(plan::StridedT{{}, a, Constant(0), std::move(strides)});
    matmul.b = std::make_unique<plan::StridedT>(
        plan::StridedT{{}, column, Constant(0), {Constant(1), Constant(1)}});
    const uint32_t out = matmul.out = Allocate(Times(4, m));
    Do(std::move(matmul));
    return out;
  }

  plan::ProgramT& program() { return program_; }
  TestProgram Finish() { return {std::move(program_), std::move(values_)}; }

 private:
  uint32_t Buffer(uint32_t bytes) {
    return Append(program_.buffers, plan::BufferT{.bytes = bytes});
  }

  template <typename T>
  static T Named(const std::string& name, DType dtype, const Shape& shape, uint32_t buffer) {
    T tensor;
    tensor.name = name;
    tensor.dtype = dtype;
    tensor.buffer = buffer;
    for (const auto& [size, text] : shape) Append(tensor.shape, plan::ExtentT{{}, size, text});
    return tensor;
  }

  plan::ProgramT program_;
  std::vector<Tensor> values_;
};

}  // namespace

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
