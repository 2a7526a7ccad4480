#include "runtime/backends/cpu/long_sums.h"

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>
#include <vector>

#include "runtime/base/rounding.h"
#include "runtime/base/status.h"
#include "runtime/plan/elements.h"

namespace lockstep::runtime {
namespace {

using Prepared = absl::StatusOr<std::shared_ptr<LibraryCall>>;

// Our own calls sum a few hundred terms at a time, and then a few hundred of those sums.
constexpr int64_t kMostTerms = 65'536;
constexpr int64_t kMostSequentialTerms = 4096;

// One call on a part of each of the two operands. Places and lengths are in elements.
struct Piece {
  std::shared_ptr<LibraryCall> call;
  int64_t first = 0, second = 0;  // where the parts start
  // If there are any of these zeros, the call reads a copy of `length` elements between them.
  int64_t zeros_before = 0, length = 0, zeros_after = 0;
};

// What follows the sum of a product.
struct Epilogue {
  int64_t bias_length = 0;  // 0 for no bias
  bool relu = false;
};

int64_t WorkspaceFor(int64_t elements, int64_t width) {
  return RoundUp(elements * width, kBlockAlignment);
}

// The workspace is the totals, a piece's result unless the call's own can hold it, the padded copy,
// and then the pieces' own.
template <typename Element>
class SumOfPieces final : public LibraryCall {
 public:
  SumOfPieces(std::vector<Piece> pieces, int64_t results, Epilogue epilogue)
      : pieces_(std::move(pieces)), results_(results), epilogue_(epilogue) {
    for (const Piece& piece : pieces_) {
      own_bytes_ = std::max(own_bytes_, piece.call->workspace_bytes());
      const int64_t zeros = piece.zeros_before + piece.zeros_after;
      if (zeros > 0)
        copy_bytes_ = std::max(copy_bytes_, WorkspaceFor(zeros + piece.length, sizeof(Element)));
    }
  }

  [[nodiscard]] int64_t workspace_bytes() const override {
    return WorkspaceFor(results_, sizeof(double)) + result_bytes_ + copy_bytes_ + own_bytes_;
  }

  [[nodiscard]] std::string_view algorithm() const override { return pieces_[0].call->algorithm(); }

  absl::Status Run(std::span<std::byte* const> tensors, std::byte* workspace) override {
    auto* totals = reinterpret_cast<double*>(workspace);
    std::byte* spare = workspace + WorkspaceFor(results_, sizeof(double));
    std::byte* result = result_bytes_ > 0 ? spare : tensors.back();
    std::byte* copy = spare + result_bytes_;
    std::fill_n(totals, results_, 0.0);
    for (const Piece& piece : pieces_) {
      std::array parts = {tensors[0] + piece.first * sizeof(Element),
                          tensors[1] + piece.second * sizeof(Element), result};
      if (piece.zeros_before + piece.zeros_after > 0) {
        Element* to = std::fill_n(reinterpret_cast<Element*>(copy), piece.zeros_before, Element{});
        to = std::copy_n(reinterpret_cast<const Element*>(parts[0]), piece.length, to);
        std::fill_n(to, piece.zeros_after, Element{});
        parts[0] = copy;
      }
      LOCKSTEP_RETURN_IF_ERROR(piece.call->Run(parts, copy + copy_bytes_));
      const auto* sums = reinterpret_cast<const float*>(result);
      for (int64_t i = 0; i < results_; ++i) totals[i] += sums[i];
    }
    const auto* bias = reinterpret_cast<const Element*>(tensors[2]);
    auto* out = reinterpret_cast<Element*>(tensors.back());
    for (int64_t i = 0; i < results_; ++i) {
      if (epilogue_.bias_length > 0)
        totals[i] += static_cast<double>(bias[i % epilogue_.bias_length]);
      out[i] = static_cast<Element>(epilogue_.relu && totals[i] < 0 ? 0 : totals[i]);
    }
    return absl::OkStatus();
  }

 private:
  const std::vector<Piece> pieces_;
  const int64_t results_;
  const Epilogue epilogue_;
  const int64_t result_bytes_ =
      std::is_same_v<Element, float> ? 0 : WorkspaceFor(results_, sizeof(float));
  int64_t copy_bytes_ = 0, own_bytes_ = 0;
};

Prepared Sum(plan::DType dtype, std::vector<Piece> pieces, int64_t results, Epilogue epilogue) {
  if (dtype == plan::DType::BF16)
    return std::make_shared<SumOfPieces<BFloat16>>(std::move(pieces), results, epilogue);
  return std::make_shared<SumOfPieces<float>>(std::move(pieces), results, epilogue);
}

// Cuts `extent` into the fewest runs of at most `most`. Only the last is shorter than the others.
// `shape_of` gives a run's shape from its length, and `place` its piece from its start and length.
template <typename Shape>
absl::StatusOr<std::vector<Piece>> Cut(int64_t extent, int64_t most, PrepareWhole<Shape> prepare,
                                       const auto& shape_of, const auto& place) {
  const int64_t run = CeilDiv(extent, CeilDiv(extent, most));
  std::vector<Piece> pieces;
  std::shared_ptr<LibraryCall> call;
  for (int64_t start = 0; start < extent; start += run) {
    const int64_t length = std::min(run, extent - start);
    if (start == 0 || length < run) {
      LOCKSTEP_ASSIGN_OR_RETURN(call, prepare(shape_of(length)));
    }
    pieces.emplace_back(place(start, length)).call = call;
  }
  return pieces;
}

// The elements from one place along `axis` to the next.
int64_t StrideOf(const Dims& shape, size_t axis) {
  return ElementsOf({shape.begin() + axis + 1, shape.end()});
}

absl::StatusOr<std::vector<Piece>> CutBatch(const ConvolutionShape& shape, int64_t most_images,
                                            PrepareWhole<ConvolutionShape> prepare) {
  const auto shape_of = [&](int64_t images) {
    ConvolutionShape part = shape;
    part.input[0] = part.output[0] = images;
    return part;
  };
  return Cut(shape.input[0], most_images, prepare, shape_of, [&](int64_t start, int64_t) {
    return Piece{.first = start * StrideOf(shape.input, 0),
                 .second = start * StrideOf(shape.output, 0)};
  });
}

// Cuts each image into bands along its outermost axis that has several places. A band takes its
// padding along that axis from its neighbours, or at the image's edges from a copy.
absl::StatusOr<std::vector<Piece>> CutImages(const ConvolutionShape& shape, int64_t most_pixels,
                                             PrepareWhole<ConvolutionShape> prepare) {
  size_t axis = 1;
  while (shape.input[axis] == 1 && shape.output[axis] == 1) ++axis;
  const int64_t stride = shape.strides[axis - 1];
  const int64_t input_line = StrideOf(shape.input, axis);
  const int64_t output_line = StrideOf(shape.output, axis);
  const auto lines_read = [&](int64_t lines) {
    return (lines - 1) * stride + (shape.filter[axis + 1] - 1) * shape.dilations[axis - 1] + 1;
  };
  const auto shape_of = [&](int64_t lines) {
    ConvolutionShape part = shape;
    part.input[0] = part.output[0] = 1;
    part.input[axis] = lines_read(lines);
    part.output[axis] = lines;
    part.padding[axis - 1] = 0;
    return part;
  };
  const auto place = [&](int64_t start, int64_t lines) {
    const int64_t begin = start * stride - shape.padding[axis - 1];
    const int64_t read = lines_read(lines);
    const int64_t first = std::clamp<int64_t>(begin, 0, shape.input[axis]);
    const int64_t inside = std::clamp<int64_t>(begin + read, 0, shape.input[axis]) - first;
    const int64_t before = std::clamp<int64_t>(-begin, 0, read);
    return Piece{.first = first * input_line,
                 .second = start * output_line,
                 .zeros_before = before * input_line,
                 .length = inside * input_line,
                 .zeros_after = (read - before - inside) * input_line};
  };
  const int64_t most_lines = std::max<int64_t>(1, most_pixels * shape.output.back() / output_line);
  LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<Piece> bands,
                            Cut(shape.output[axis], most_lines, prepare, shape_of, place));
  std::vector<Piece> pieces;
  for (int64_t image = 0; image < shape.input[0]; ++image) {
    for (Piece band : bands) {
      band.first += image * StrideOf(shape.input, 0);
      band.second += image * StrideOf(shape.output, 0);
      pieces.push_back(std::move(band));
    }
  }
  return pieces;
}

}  // namespace

bool HasLongSums(const MatMulShape& shape) { return shape.k > kMostTerms; }

bool HasLongSums(const ConvolutionShape& shape) {
  return shape.kind == plan::ConvolutionKind::FilterGradient &&
         ElementsOf(shape.output) / shape.output.back() > kMostTerms;
}

Prepared SplitLongSums(const MatMulShape& shape, PrepareWhole<MatMulShape> prepare) {
  if (!HasLongSums(shape)) return prepare(shape);
  const auto shape_of = [&](int64_t depth) {
    MatMulShape part = shape;
    part.k = depth;
    part.bias = part.relu = false;
    return part;
  };
  const auto place = [&](int64_t start, int64_t) {
    return Piece{.first = start * shape.a_strides.back(),
                 .second = start * shape.b_strides[shape.batch.size()]};
  };
  LOCKSTEP_ASSIGN_OR_RETURN(std::vector<Piece> pieces,
                            Cut(shape.k, kMostTerms, prepare, shape_of, place));
  return Sum(shape.dtype, std::move(pieces), ElementsOf(shape.batch) * shape.m * shape.n,
             Epilogue{shape.bias ? shape.n : 0, shape.relu});
}

Prepared SplitLongSums(const ConvolutionShape& shape, bool sequential,
                       PrepareWhole<ConvolutionShape> prepare) {
  if (!HasLongSums(shape)) return prepare(shape);
  const int64_t pixels = StrideOf(shape.output, 0) / shape.output.back();  // of an image
  const int64_t most = sequential ? kMostSequentialTerms : kMostTerms;
  LOCKSTEP_ASSIGN_OR_RETURN(std::vector<Piece> pieces, pixels <= most
                                                           ? CutBatch(shape, most / pixels, prepare)
                                                           : CutImages(shape, most, prepare));
  return Sum(shape.dtype, std::move(pieces), ElementsOf(shape.filter), Epilogue{});
}

}  // namespace lockstep::runtime
