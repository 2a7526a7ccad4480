// The filter's gradient of a strided convolution, as a product. The windows of a few pixels at a
// time are copied into the rows of a matrix, tap by tap, which stays in the cache while it is
// multiplied. oneDNN is as fast for the other two directions, for a stride of 1, and for very few
// channels.

#include <algorithm>
#include "runtime/backends/cpu/dense/calls.h"
#include "runtime/backends/cpu/dense/partials.h"
#include "runtime/backends/cpu/dense/sparse_gemm.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense {
namespace {

// Along one axis, tap t of pixel p reads the place p*stride + t*gap + shift.
struct Reach {
  int64_t pixels, taps, stride, gap, shift;
  int64_t extent;  // of what is read

  // The pixels in [begin, end) whose taps from `first` to `last` are all inside.
  [[nodiscard]] std::pair<int64_t, int64_t> Inside(int64_t first, int64_t last, int64_t begin,
                                                   int64_t end) const {
    const auto from = [&](int64_t place) {
      return std::clamp(CeilDiv(std::max<int64_t>(place - shift, 0), stride), begin, end);
    };
    const int64_t low = from(-first * gap);
    return {low, std::max(low, from(extent - last * gap))};
  }
};

// The matrix with a row for each pixel, and a column for each tap and channel.
class Windows {
 public:
  Windows(const Routines& routines, int64_t images, const Reach& down, const Reach& across,
          int64_t channels)
      : routines_(routines), images_(images), down_(down), across_(across), channels_(channels) {}

  [[nodiscard]] int64_t rows() const { return images_ * down_.pixels * across_.pixels; }
  [[nodiscard]] int64_t columns() const { return down_.taps * across_.taps * channels_; }
  [[nodiscard]] int64_t stride() const { return OddLines(columns()); }

  void Unfold(const float* tensor, int64_t first, int64_t count, float* to) const {
    const int64_t length = across_.taps * channels_;
    for (int64_t done = 0; done < count;) {
      const auto [line, begin] = std::div(first + done, across_.pixels);
      const int64_t end = std::min(across_.pixels, begin + count - done);
      const float* image = tensor + line / down_.pixels * down_.extent * across_.extent * channels_;
      for (int64_t tap = 0; tap < down_.taps; ++tap) {
        const int64_t y = line % down_.pixels * down_.stride + tap * down_.gap + down_.shift;
        float* out = to + done * stride() + tap * length;
        if (y < 0 || y >= down_.extent) {
          routines_.copy_pieces(nullptr, 0, end - begin, length, out, stride());
        } else {
          UnfoldLine(image + y * across_.extent * channels_, begin, end, out);
        }
      }
      done += end - begin;
    }
  }

 private:
  void UnfoldLine(const float* line, int64_t begin, int64_t end, float* to) const {
    // Taps without gaps are one piece.
    const int64_t together = across_.gap == 1 ? across_.taps : 1;
    for (int64_t tap = 0; tap < across_.taps; tap += together, to += together * channels_) {
      const auto place = [&](int64_t pixel) {
        return pixel * across_.stride + tap * across_.gap + across_.shift;
      };
      const auto [low, high] = across_.Inside(tap, tap + together - 1, begin, end);
      if (low < high) {
        routines_.copy_pieces(line + place(low) * channels_, across_.stride * channels_, high - low,
                              together * channels_, to + (low - begin) * stride(), stride());
      }
      const auto at_edge = [&](int64_t pixel) {
        float* out = to + (pixel - begin) * stride();
        const int64_t from = std::max<int64_t>(place(pixel), 0);
        const int64_t inside = std::min(place(pixel) + together, across_.extent) - from;
        routines_.copy_pieces(nullptr, 0, 1, together * channels_, out, 0);
        if (inside > 0)
          routines_.copy_pieces(line + from * channels_, 0, 1, inside * channels_,
                                out + (from - place(pixel)) * channels_, 0);
      };
      for (int64_t pixel = begin; pixel < low; ++pixel) at_edge(pixel);
      for (int64_t pixel = high; pixel < end; ++pixel) at_edge(pixel);
    }
  }

  const Routines& routines_;
  int64_t images_;
  Reach down_, across_;
  int64_t channels_;
};

Windows WindowsOf(const Routines& routines, const ConvolutionShape& s) {
  const auto along = [&](size_t axis) {
    return Reach{s.output[axis + 1], s.filter[axis + 2], s.strides[axis],
                 s.dilations[axis],  -s.padding[axis],   s.input[axis + 1]};
  };
  return {routines, s.input[0], along(0), along(1), s.input[3]};
}

// The pixels are cut into shares, but none so small that its sums outweigh its windows. Threads
// that have the same share divide the output's channels, and each unfolds for itself.
class FilterGradient final : public Call {
 public:
  FilterGradient(const Team& team, const ConvolutionShape& shape)
      : routines_(team.routines),
        gemm_(routines_),
        windows_(WindowsOf(routines_, shape)),
        in_(shape.input[3]),
        out_(shape.output[3]),
        threads_(team.ThreadsFor(1.0 * windows_.rows() * windows_.columns() * out_)),
        shares_(std::clamp<int64_t>(windows_.rows() / out_, 1, threads_)),
        slab_(CeilDiv(out_, threads_ / shares_)),
        chunk_(std::min<int64_t>(out_ <= kFewChannels ? kShortChunk : kChunk,
                                 CeilDiv(windows_.rows(), shares_))) {
    Reserve(chunk_ * windows_.stride());
    by_channel_ = Reserve(slab_ * windows_.stride());
    sums_ = Reserve(OddLines(slab_) * windows_.columns());
    each_ = Reserve(0);
    Reserve((threads_ - 1) * each_);
    partials_ = Reserve((shares_ - 1) * out_ * windows_.columns());
  }

  [[nodiscard]] std::string_view algorithm() const override { return "unfolded"; }

 private:
  // Pixels in a chunk. With few channels the windows are read little, so they must be near.
  static constexpr int64_t kChunk = 256, kShortChunk = 96, kFewChannels = 128;

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    const int64_t depth = windows_.columns();
    const int64_t taps = depth / in_;
    ForEach(threads_, shares_ * CeilDiv(out_, slab_), [&](int thread, int64_t task) {
      float* own = workspace + thread * each_;
      const int64_t share = task % shares_;
      const int64_t row = task / shares_ * slab_;
      const int64_t rows = std::min(slab_, out_ - row);
      const int64_t begin = windows_.rows() * share / shares_;
      const int64_t end = windows_.rows() * (share + 1) / shares_;
      for (int64_t first = begin; first < end; first += chunk_) {
        const int64_t count = std::min(chunk_, end - first);
        windows_.Unfold(tensors[0], first, count, own);
        gemm_.Multiply({own, 1, windows_.stride()}, {tensors[1] + first * out_ + row, out_, 1},
                       {depth, rows, count}, {own + sums_, OddLines(rows), first > begin});
      }
      routines_.transpose(own + sums_, OddLines(rows), depth, rows, own + by_channel_,
                          windows_.stride());
      float* filter = share == 0 ? tensors[2] : workspace + partials_ + (share - 1) * out_ * depth;
      for (int64_t i = 0; i < rows; ++i)
        routines_.transpose(own + by_channel_ + i * windows_.stride(), in_, taps, in_,
                            filter + (row + i) * depth, taps);
    });
    AddPartials(threads_, workspace + partials_, shares_ - 1, out_ * depth, tensors[2]);
  }

  const Routines& routines_;
  const SparseGemm gemm_;
  const Windows windows_;
  const int64_t in_, out_;
  const int threads_;
  const int64_t shares_, slab_, chunk_;
  // Places in a thread's workspace, and its size.
  int64_t by_channel_ = 0, sums_ = 0, each_ = 0;
  int64_t partials_ = 0;
};

}  // namespace

std::shared_ptr<LibraryCall> PrepareUnfolded(const Team& team, const ConvolutionShape& shape) {
  constexpr int64_t kLeastChannels = 32;
  const bool suits = shape.kind == plan::ConvolutionKind::FilterGradient &&
                     shape.input.size() == 4 && shape.groups == 1 && !shape.filter_channels_last &&
                     ElementsOf(shape.strides) > 1 && shape.output[3] >= kLeastChannels;
  return suits ? std::make_shared<FilterGradient>(team, shape) : nullptr;
}

}  // namespace lockstep::runtime::dense
