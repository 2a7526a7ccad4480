#include "runtime/executor/library_command.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include <tuple>
#include "runtime/backends/common/routine_tensors.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {
namespace {

// Kernels count the places of attention in 32 bits.
constexpr int64_t kMostPlaces = int64_t{1} << 30;
// LAPACK and cuSOLVER count the elements of a matrix in 32 bits.
constexpr int64_t kMostMatrixElements = INT32_MAX;

Dims Evaluate(const flatbuffers::Vector<uint32_t>& list, const Sizes& sizes) {
  Dims values;
  for (const uint32_t size : list) values.push_back(sizes[size]);
  return values;
}

double OperationsOf(const MatMulShape& s) { return 2.0 * ElementsOf(s.batch) * s.m * s.n * s.k; }
double OperationsOf(const ConvolutionShape& s) {
  return 2.0 * ElementsOf(s.output) * ElementsOf(s.filter) / s.filter[0];
}
double OperationsOf(const AttentionShape& s) {
  const double diagonal = s.causal ? static_cast<double>(std::min(s.queries, s.keys)) : 0;
  const double pairs = s.causal ? diagonal * (s.queries - (diagonal - 1) / 2)
                                : static_cast<double>(s.queries) * s.keys;
  // The gradient has four products of its own, and computes the scores again.
  return (s.gradient ? 10.0 : 4.0) * s.batch * s.heads * pairs * s.width;
}
// The leading term for a square matrix. The iterations of the last two depend on the values.
double OperationsOf(const RoutineShape& s) {
  using plan::RoutineKind;
  const double places = 1.0 * s.batch * s.rows;
  const double cube = places * s.columns * s.shorter();
  switch (s.kind) {
    case RoutineKind::Fft:
    case RoutineKind::InverseFft:
      return 5 * places * std::log2(s.rows);
    case RoutineKind::RealFft:
    case RoutineKind::InverseRealFft:
      return 2.5 * places * std::log2(s.rows);
    case RoutineKind::Cholesky:
      return cube / 3;
    case RoutineKind::Lu:
      return cube * 2 / 3;
    case RoutineKind::LuSolve:
      return 2 * places * s.rows * s.columns;
    case RoutineKind::TriangularSolve:
      return places * s.rows * s.columns;
    case RoutineKind::Qr:
      return cube * 8 / 3;
    case RoutineKind::Eigh:
      return 9 * cube;
    case RoutineKind::Svd:
      return 21 * cube;
  }
  return 0;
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

absl::Status LibraryCommand::Resolve(const Sizes& sizes, DeviceModel& device) {
  if (version_ == sizes.version()) return absl::OkStatus();
  call_ = nullptr;
  windows_.clear();
  operations_ = bytes_ = 0;
  if (const plan::MatMul* matmul = command_->action_as_MatMul()) {
    LOCKSTEP_RETURN_IF_ERROR(Resolve(*matmul, sizes, device));
  } else if (const plan::Convolution* convolution = command_->action_as_Convolution()) {
    LOCKSTEP_RETURN_IF_ERROR(Resolve(*convolution, sizes, device));
  } else if (const plan::Routine* routine = command_->action_as_Routine()) {
    LOCKSTEP_RETURN_IF_ERROR(Resolve(*routine, sizes, device));
  } else {
    LOCKSTEP_RETURN_IF_ERROR(Resolve(*command_->action_as_Attention(), sizes, device));
  }
  workspace_bytes_ = call_ == nullptr ? 0 : call_->workspace_bytes();
  version_ = sizes.version();
  return absl::OkStatus();
}

absl::Status LibraryCommand::AddDense(uint32_t buffer, plan::DType dtype, const Dims& shape) {
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t bytes, Bytes(dtype, shape));
  windows_.push_back({buffer, 0, bytes});
  bytes_ += static_cast<double>(bytes);
  return absl::OkStatus();
}

absl::Status LibraryCommand::AddStrided(const plan::Strided& tensor, plan::DType dtype,
                                        const Dims& shape, const Sizes& sizes) {
  return AddStrided(tensor.buffer(), dtype, shape, sizes[tensor.offset()],
                    Evaluate(*tensor.strides(), sizes));
}

absl::Status LibraryCommand::AddStrided(uint32_t buffer, plan::DType dtype, const Dims& shape,
                                        int64_t offset, const Dims& strides) {
  LOCKSTEP_ASSIGN_OR_RETURN(const auto reach, Reach(dtype, offset, shape, strides));
  windows_.push_back({buffer, reach.first, reach.second});
  bytes_ += static_cast<double>(std::min(reach.second - reach.first, *Bytes(dtype, shape)));
  return absl::OkStatus();
}

template <typename Shape>
absl::Status LibraryCommand::Prepare(const Shape& shape, DeviceModel& device) {
  if (std::ranges::any_of(windows_, [](const Window& window) { return window.end == 0; })) {
    return absl::OkStatus();
  }
  LOCKSTEP_ASSIGN_OR_RETURN(call_, device.Prepare(shape));
  operations_ = OperationsOf(shape);
  return absl::OkStatus();
}

absl::Status LibraryCommand::Resolve(const plan::MatMul& matmul, const Sizes& sizes,
                                     DeviceModel& device) {
  const MatMulShape shape{.dtype = matmul.dtype(),
                          .batch = Evaluate(*matmul.batch(), sizes),
                          .m = sizes[matmul.m()],
                          .n = sizes[matmul.n()],
                          .k = sizes[matmul.k()],
                          .a_strides = Evaluate(*matmul.a()->strides(), sizes),
                          .b_strides = Evaluate(*matmul.b()->strides(), sizes),
                          .tf32 = matmul.tf32(),
                          .bias = matmul.bias() >= 0,
                          .relu = matmul.relu(),
                          .wide = matmul.wide(),
                          .addend = matmul.addend() >= 0,
                          .epilogue = matmul.epilogue(),
                          .packed = matmul.packed()};
  LOCKSTEP_RETURN_IF_ERROR(
      AddStrided(*matmul.a(), shape.dtype, Matrices(shape.batch, shape.m, shape.k), sizes));
  LOCKSTEP_RETURN_IF_ERROR(
      shape.packed
          ? AddDense(matmul.b()->buffer(), shape.dtype,
                     {shape.n / kPackedStrip + (shape.n % kPackedStrip != 0 ? 1 : 0), shape.k,
                      kPackedStrip})
          : AddStrided(*matmul.b(), shape.dtype, Matrices(shape.batch, shape.k, shape.n), sizes));
  const Dims result = Matrices(shape.batch, shape.m, shape.n);
  if (shape.bias)
    LOCKSTEP_RETURN_IF_ERROR(AddDense(matmul.bias(), shape.result_dtype(), {shape.n}));
  if (shape.addend) LOCKSTEP_RETURN_IF_ERROR(AddDense(matmul.addend(), plan::DType::F32, result));
  using plan::Epilogue;
  if (shape.epilogue != Epilogue::None) {
    LOCKSTEP_RETURN_IF_ERROR(AddDense(matmul.auxiliary(), shape.result_dtype(),
                                      shape.epilogue == Epilogue::SumsOfA   ? Dims{shape.m}
                                      : shape.epilogue == Epilogue::SumsOfB ? Dims{shape.n}
                                                                            : result));
  }
  LOCKSTEP_RETURN_IF_ERROR(AddDense(matmul.out(), shape.result_dtype(), result));
  results_ = shape.epilogue == Epilogue::None || shape.epilogue == Epilogue::GeluGradient ? 1 : 2;
  adds_ = shape.addend;
  return Prepare(shape, device);
}

absl::Status LibraryCommand::Resolve(const plan::Convolution& convolution, const Sizes& sizes,
                                     DeviceModel& device) {
  ConvolutionShape shape{.kind = convolution.kind(),
                         .dtype = convolution.dtype(),
                         .input = Evaluate(*convolution.input_shape(), sizes),
                         .filter = Evaluate(*convolution.filter_shape(), sizes),
                         .output = Evaluate(*convolution.output_shape(), sizes),
                         .strides = ToDims(*convolution.strides()),
                         .padding = ToDims(*convolution.padding()),
                         .dilations = ToDims(*convolution.dilations()),
                         .groups = convolution.groups(),
                         .tf32 = convolution.tf32(),
                         .filter_channels_last = convolution.filter_channels_last()};
  if (shape.groups == 0 && shape.input.back() > 0 && shape.filter[1] > 0) {
    shape.groups = shape.input.back() / shape.filter[1];
    if (shape.input.back() % shape.filter[1] != 0 || shape.filter[0] % shape.groups != 0)
      return absl::InternalError("a convolution's channels do not make whole groups");
  }
  LOCKSTEP_RETURN_IF_ERROR(AddDense(convolution.input(), shape.dtype, shape.input));
  LOCKSTEP_RETURN_IF_ERROR(AddDense(convolution.filter(), shape.dtype, shape.filter));
  LOCKSTEP_RETURN_IF_ERROR(AddDense(convolution.output(), shape.dtype, shape.output));
  ToCallOrder(shape.kind, std::span(windows_));
  return Prepare(shape, device);
}

absl::Status LibraryCommand::Resolve(const plan::Attention& attention, const Sizes& sizes,
                                     DeviceModel& device) {
  const std::span<const uint32_t> gradients = SpanOf(attention.gradients());
  const bool biased = attention.bias() >= 0;
  const AttentionShape shape{.dtype = attention.dtype(),
                             .batch = sizes[attention.batch()],
                             .heads = sizes[attention.heads()],
                             .queries = sizes[attention.queries()],
                             .keys = sizes[attention.keys()],
                             .width = sizes[attention.width()],
                             .scale = attention.scale(),
                             .causal = attention.causal(),
                             .gradient = !gradients.empty(),
                             .query_strides = Evaluate(*attention.query()->strides(), sizes),
                             .key_strides = Evaluate(*attention.key()->strides(), sizes),
                             .value_strides = Evaluate(*attention.value()->strides(), sizes),
                             .bias_batch = biased ? sizes[attention.bias_batch()] : 0,
                             .bias_heads = biased ? sizes[attention.bias_heads()] : 0,
                             .bias_shared = attention.bias_shared(),
                             .wide_bias = attention.wide_bias(),
                             .group = attention.group(),
                             .spans = attention.spans() >= 0,
                             .segments = attention.query_segments() >= 0,
                             .dropout = attention.dropout(),
                             .joined = gradients.size() == 2};
  if (shape.heads % shape.group != 0 || std::max(shape.queries, shape.keys) > kMostPlaces) {
    return Invalid("attention takes whole groups of heads, and at most ", FormatCount(kMostPlaces),
                   " queries and keys");
  }
  const Dims queries = {shape.batch, shape.queries, shape.heads, shape.width};
  const Dims keys = {shape.batch, shape.keys, shape.key_heads(), shape.width};
  LOCKSTEP_RETURN_IF_ERROR(AddStrided(*attention.query(), shape.dtype, queries, sizes));
  LOCKSTEP_RETURN_IF_ERROR(AddStrided(*attention.key(), shape.dtype, keys, sizes));
  LOCKSTEP_RETURN_IF_ERROR(AddStrided(*attention.value(), shape.dtype, keys, sizes));
  using plan::DType;
  for (const auto& [buffer, dtype, dims] : std::initializer_list<std::tuple<int64_t, DType, Dims>>{
           {attention.bias(),
            shape.wide_bias ? DType::F32 : shape.dtype,
            {shape.bias_batch, shape.bias_heads, shape.bias_rows(), shape.keys}},
           {attention.spans(), DType::I32, {shape.batch, shape.queries, 2}},
           {attention.query_segments(), DType::I64, {shape.batch, shape.queries}},
           {attention.key_segments(), DType::I64, {shape.batch, shape.keys}},
           {attention.streams(), DType::I64, {shape.batch}},
           {attention.out(), shape.dtype, queries},
           {attention.statistics(), DType::F32, {shape.batch, shape.heads, shape.queries}}}) {
    if (buffer >= 0) LOCKSTEP_RETURN_IF_ERROR(AddDense(buffer, dtype, dims));
  }
  results_ = shape.gradient ? 3 : 2;
  if (shape.gradient) LOCKSTEP_RETURN_IF_ERROR(AddDense(gradients[0], shape.dtype, queries));
  for (int64_t i = 0, offset = 0; shape.gradient && i < 3; ++i) {
    const Dims& own = i == 0 ? queries : keys;
    const int64_t row = shape.gradient_row(own[2]);
    LOCKSTEP_RETURN_IF_ERROR(AddStrided(gradients[shape.joined ? 1 : 1 + i], shape.dtype, own,
                                        offset, {own[1] * row, row, shape.width, 1}));
    if (shape.joined) offset += own[2] * shape.width;
  }
  return Prepare(shape, device);
}

absl::Status LibraryCommand::Resolve(const plan::Routine& routine, const Sizes& sizes,
                                     DeviceModel& device) {
  const RoutineShape shape{.kind = routine.kind(),
                           .dtype = routine.dtype(),
                           .batch = sizes[routine.batch()],
                           .rows = sizes[routine.rows()],
                           .columns = sizes[routine.columns()],
                           .upper = routine.upper(),
                           .unit = routine.unit(),
                           .transposed = routine.transposed(),
                           .full = routine.full()};
  const RoutineTensors tensors = TensorsOf(shape);
  const std::vector<uint32_t> buffers = BuffersOf(*command_);
  results_ = routine.results()->size();
  if (buffers.size() != tensors.all.size() || routine.operands()->size() != tensors.operands ||
      (shape.kind == plan::RoutineKind::Qr && shape.columns > shape.rows)) {
    return absl::InternalError("a routine's tensors do not suit its kind");
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    Dims extents = tensors.all[i].shape;
    LOCKSTEP_RETURN_IF_ERROR(Bytes(shape.dtype, extents).status());
    if (!shape.is_fft() && ElementsOf(extents) > kMostMatrixElements) {
      return Invalid("linear algebra takes matrices of at most ", FormatCount(kMostMatrixElements),
                     " elements");
    }
    extents.insert(extents.begin(), shape.batch);
    LOCKSTEP_RETURN_IF_ERROR(AddDense(buffers[i], tensors.all[i].dtype, extents));
  }
  return Prepare(shape, device);
}

absl::Status LibraryCommand::Run(std::span<const Allocation> buffers, Device& device,
                                 BinAllocator& allocator) {
  absl::InlinedVector<std::byte*, 14> addresses;
  for (const Window& window : windows_) {
    const Allocation& buffer = buffers[window.buffer];
    if (window.end > buffer.bytes) {
      return absl::InternalError(absl::StrCat("a library call needs ", window.end,
                                              " bytes of a buffer that has ", buffer.bytes));
    }
    addresses.push_back(buffer.data + window.begin);
  }
  if (call_ == nullptr) {
    if (adds_) return device.Copy(addresses.end()[-2], addresses.back(), windows_.back().end);
    for (size_t i = windows_.size() - results_; i < windows_.size(); ++i) {
      LOCKSTEP_RETURN_IF_ERROR(device.Zero(addresses[i], windows_[i].end));
    }
    return absl::OkStatus();
  }
  Allocation workspace;
  if (workspace_bytes_ > 0) {
    LOCKSTEP_ASSIGN_OR_RETURN(workspace, allocator.Allocate(workspace_bytes_));
  }
  absl::Status status = call_->Run(addresses, workspace.data);
  allocator.Free(workspace);
  return status;
}

}  // namespace lockstep::runtime
