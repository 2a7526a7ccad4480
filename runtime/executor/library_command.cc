#include "runtime/executor/library_command.h"

#include <algorithm>
#include <optional>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {
namespace {

Dims Evaluate(const flatbuffers::Vector<uint32_t>& list, const Sizes& sizes) {
  Dims values;
  for (const uint32_t size : list) values.push_back(sizes[size]);
  return values;
}

Dims ToDims(const flatbuffers::Vector<int64_t>& list) { return {list.begin(), list.end()}; }

Dims Matrices(Dims batch, int64_t rows, int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

absl::StatusOr<int64_t> Bytes(plan::DType dtype, const Dims& shape) {
  const std::optional<int64_t> bytes = DenseBytes(ByteWidth(dtype), shape);
  if (!bytes) return Invalid("a tensor would have the impossible shape ", FormatShape(shape));
  return *bytes;
}

// The bytes from a strided tensor's buffer up to its first element, and to the end of its last.
absl::StatusOr<std::pair<int64_t, int64_t>> Reach(plan::DType dtype, int64_t offset,
                                                  const Dims& shape, const Dims& strides) {
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t bytes, Bytes(dtype, shape));
  if (bytes == 0) return std::pair<int64_t, int64_t>();
  int64_t end = 0;
  bool valid = offset >= 0 && !__builtin_add_overflow(offset, 1, &end);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    int64_t step = 0;
    valid = valid && !__builtin_mul_overflow(shape[axis] - 1, strides[axis], &step) && step >= 0 &&
            !__builtin_add_overflow(end, step, &end);
  }
  if (!valid || __builtin_mul_overflow(end, ByteWidth(dtype), &end)) {
    return absl::InternalError("a matrix has the impossible strides " + FormatShape(strides));
  }
  return std::pair(offset * ByteWidth(dtype), end);
}

}  // namespace

absl::Status LibraryCommand::Resolve(const Sizes& sizes, Device& device) {
  if (version_ == sizes.version()) return absl::OkStatus();
  call_ = nullptr;
  const plan::MatMul* matmul = command_->action_as_MatMul();
  LOCKSTEP_RETURN_IF_ERROR(matmul != nullptr
                               ? Resolve(*matmul, sizes, device)
                               : Resolve(*command_->action_as_Convolution(), sizes, device));
  workspace_bytes_ = call_ == nullptr ? 0 : call_->workspace_bytes();
  version_ = sizes.version();
  return absl::OkStatus();
}

absl::Status LibraryCommand::Resolve(const plan::MatMul& matmul, const Sizes& sizes,
                                     Device& device) {
  const MatMulShape shape{.dtype = matmul.dtype(),
                          .batch = Evaluate(*matmul.batch(), sizes),
                          .m = sizes[matmul.m()],
                          .n = sizes[matmul.n()],
                          .k = sizes[matmul.k()],
                          .a_strides = Evaluate(*matmul.a()->strides(), sizes),
                          .b_strides = Evaluate(*matmul.b()->strides(), sizes)};
  LOCKSTEP_ASSIGN_OR_RETURN(const auto a,
                            Reach(shape.dtype, sizes[matmul.a()->offset()],
                                  Matrices(shape.batch, shape.m, shape.k), shape.a_strides));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto b,
                            Reach(shape.dtype, sizes[matmul.b()->offset()],
                                  Matrices(shape.batch, shape.k, shape.n), shape.b_strides));
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t out,
                            Bytes(shape.dtype, Matrices(shape.batch, shape.m, shape.n)));
  windows_ = {{{matmul.a()->buffer(), a.first, a.second},
               {matmul.b()->buffer(), b.first, b.second},
               {matmul.out(), 0, out}}};
  if (HasEmptyTensor()) return absl::OkStatus();
  LOCKSTEP_ASSIGN_OR_RETURN(call_, device.Prepare(shape));
  return absl::OkStatus();
}

absl::Status LibraryCommand::Resolve(const plan::Convolution& convolution, const Sizes& sizes,
                                     Device& device) {
  const ConvolutionShape shape{.kind = convolution.kind(),
                               .dtype = convolution.dtype(),
                               .input = Evaluate(*convolution.input_shape(), sizes),
                               .filter = Evaluate(*convolution.filter_shape(), sizes),
                               .output = Evaluate(*convolution.output_shape(), sizes),
                               .strides = ToDims(*convolution.strides()),
                               .padding = ToDims(*convolution.padding()),
                               .dilations = ToDims(*convolution.dilations()),
                               .groups = convolution.groups()};
  Window input{convolution.input()};
  Window filter{convolution.filter()};
  Window output{convolution.output()};
  LOCKSTEP_ASSIGN_OR_RETURN(input.end, Bytes(shape.dtype, shape.input));
  LOCKSTEP_ASSIGN_OR_RETURN(filter.end, Bytes(shape.dtype, shape.filter));
  LOCKSTEP_ASSIGN_OR_RETURN(output.end, Bytes(shape.dtype, shape.output));
  switch (shape.kind) {
    case plan::ConvolutionKind::Forward:
      windows_ = {input, filter, output};
      break;
    case plan::ConvolutionKind::InputGradient:
      windows_ = {filter, output, input};
      break;
    case plan::ConvolutionKind::FilterGradient:
      windows_ = {input, output, filter};
      break;
  }
  if (HasEmptyTensor()) return absl::OkStatus();
  LOCKSTEP_ASSIGN_OR_RETURN(call_, device.Prepare(shape));
  return absl::OkStatus();
}

bool LibraryCommand::HasEmptyTensor() const {
  return std::ranges::any_of(windows_, [](const Window& window) { return window.end == 0; });
}

absl::Status LibraryCommand::Run(std::span<const Allocation> buffers, Device& device,
                                 BinAllocator& allocator) {
  std::array<std::byte*, 3> addresses{};
  for (size_t i = 0; i < windows_.size(); ++i) {
    const Allocation& buffer = buffers[windows_[i].buffer];
    if (windows_[i].end > buffer.bytes) {
      return absl::InternalError(absl::StrCat("a library call needs ", windows_[i].end,
                                              " bytes of a buffer that has ", buffer.bytes));
    }
    addresses[i] = buffer.data + windows_[i].begin;
  }
  if (call_ == nullptr) return device.Zero(addresses[2], windows_[2].end);

  Allocation workspace;
  if (workspace_bytes_ > 0) {
    LOCKSTEP_ASSIGN_OR_RETURN(workspace, allocator.Allocate(workspace_bytes_));
  }
  absl::Status status = call_->Run(addresses[0], addresses[1], addresses[2], workspace.data);
  allocator.Free(workspace);
  return status;
}

}  // namespace lockstep::runtime
