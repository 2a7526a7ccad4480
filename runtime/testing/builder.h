// Writes the tables and commands of the test programs.

#ifndef RUNTIME_TESTING_BUILDER_H_
#define RUNTIME_TESTING_BUILDER_H_

#include <memory>
#include <string>
#include <vector>

#include "runtime/io/files.h"
#include "runtime/testing/programs.h"

namespace lockstep::runtime::building {

using plan::DType;
using plan::SizeOp;
using plan::SymbolKind;
using Indices = std::vector<uint32_t>;
using Shape = std::vector<std::pair<uint32_t, std::string>>;

// In the order of kernels.cc.
enum Kernel : uint8_t { kResidual, kDescend, kTotal, kCountUp, kTake, kClear, kAdd };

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

inline std::unique_ptr<plan::SourceT> Line(uint32_t line) {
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
    for (const char* name : {"residual", "descend", "total", "count_up", "take", "clear", "add"}) {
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
  uint32_t Symbol(const std::string& name, SymbolKind kind,
                  plan::MeshAxis over = plan::MeshAxis::Data) {
    plan::SymbolT symbol;
    symbol.over = over;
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

  // The commands that follow are those of the next stage.
  void BeginStage() { mesh().stages.push_back(program_.commands.size()); }

  plan::MeshT& mesh() {
    if (program_.mesh == nullptr) program_.mesh = std::make_unique<plan::MeshT>();
    return *program_.mesh;
  }

  uint32_t Buffer(uint32_t bytes) {
    return Append(program_.buffers, plan::BufferT{.bytes = bytes});
  }

  void Free(const Indices& buffers) {
    for (const uint32_t buffer : buffers) Do(plan::FreeT{.buffer = buffer});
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

}  // namespace lockstep::runtime::building

#endif  // RUNTIME_TESTING_BUILDER_H_
