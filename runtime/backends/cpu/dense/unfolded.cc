// The filter's gradient of a convolution, as a product for each group. The windows of a few pixels
// at a time are copied into the rows of a matrix, tap by tap, which stays in the cache while it is
// multiplied. oneDNN is as fast for the other two directions, and for very few channels.

#include <algorithm>
#include "runtime/backends/cpu/dense/calls.h"
#include "runtime/backends/cpu/dense/division.h"
#include "runtime/backends/cpu/dense/partials.h"
#include "runtime/backends/cpu/dense/sparse_gemm.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense {
namespace {

// Of all the shares together. The workspace is up to three times as large.
constexpr int64_t kMostSums = 32 << 20;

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
      : routines_(routines),
        images_(images),
        down_(down),
        across_(across),
        channels_(channels),
        pitch_(channels) {}

  // With only the first few channels of each pixel.
  [[nodiscard]] Windows Narrowed(int64_t channels) const {
    Windows narrow = *this;
    narrow.channels_ = channels;
    return narrow;
  }

  [[nodiscard]] int64_t rows() const { return images_ * down_.pixels * across_.pixels; }
  [[nodiscard]] int64_t columns() const { return down_.taps * across_.taps * channels_; }
  [[nodiscard]] int64_t stride() const { return OddLines(columns()); }

  void Unfold(const float* tensor, int64_t first, int64_t count, float* to) const {
    const int64_t length = across_.taps * channels_;
    for (int64_t done = 0; done < count;) {
      const auto [line, begin] = std::div(first + done, across_.pixels);
      const int64_t end = std::min(across_.pixels, begin + count - done);
      const float* image = tensor + line / down_.pixels * down_.extent * across_.extent * pitch_;
      for (int64_t tap = 0; tap < down_.taps; ++tap) {
        const int64_t y = line % down_.pixels * down_.stride + tap * down_.gap + down_.shift;
        float* out = to + done * stride() + tap * length;
        if (y < 0 || y >= down_.extent) {
          routines_.copy_pieces(nullptr, 0, end - begin, length, out, stride());
        } else {
          UnfoldLine(image + y * across_.extent * pitch_, begin, end, out);
        }
      }
      done += end - begin;
    }
  }

 private:
  void UnfoldLine(const float* line, int64_t begin, int64_t end, float* to) const {
    // Taps without gaps are one piece.
    const int64_t together = across_.gap == 1 && channels_ == pitch_ ? across_.taps : 1;
    for (int64_t tap = 0; tap < across_.taps; tap += together, to += together * channels_) {
      const auto place = [&](int64_t pixel) {
        return pixel * across_.stride + tap * across_.gap + across_.shift;
      };
      const auto [low, high] = across_.Inside(tap, tap + together - 1, begin, end);
      if (low < high) {
        routines_.copy_pieces(line + place(low) * pitch_, across_.stride * pitch_, high - low,
                              together * channels_, to + (low - begin) * stride(), stride());
      }
      const auto at_edge = [&](int64_t pixel) {
        float* out = to + (pixel - begin) * stride();
        const int64_t from = std::max<int64_t>(place(pixel), 0);
        const int64_t inside = std::min(place(pixel) + together, across_.extent) - from;
        routines_.copy_pieces(nullptr, 0, 1, together * channels_, out, 0);
        if (inside > 0)
          routines_.copy_pieces(line + from * pitch_, 0, 1, inside * channels_,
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
  int64_t pitch_;  // from one pixel of the tensor to the next
};

Windows WindowsOf(const Routines& routines, const ConvolutionShape& s) {
  const auto along = [&](size_t axis) {
    return Reach{s.output[axis + 1], s.filter[axis + 2], s.strides[axis],
                 s.dilations[axis],  -s.padding[axis],   s.input[axis + 1]};
  };
  return {routines, s.input[0], along(0), along(1), s.input[3]};
}

// The pixels are cut into shares, but none so small that its sums outweigh its windows. Threads
// that have the same share divide the filter into bands of the output's channels and slices of the
// input's, and each unfolds its slice for itself.
class FilterGradient final : public Call {
 public:
  FilterGradient(const Team& team, const ConvolutionShape& shape)
      : routines_(team.routines),
        gemm_(routines_),
        groups_(shape.groups),
        in_(shape.input[3] / groups_),
        out_(shape.output[3] / groups_),
        windows_(WindowsOf(routines_, shape).Narrowed(in_)),
        threads_(team.ThreadsFor(1.0 * groups_ * windows_.rows() * windows_.columns() * out_)) {
    const Windows widest = windows_.Narrowed(inputs_.Longest(slices_));
    Reserve(chunk_ * widest.stride());
    by_channel_ = Reserve(outputs_.Longest(bands_) * widest.stride());
    sums_ = Reserve(OddLines(outputs_.Longest(bands_)) * widest.columns());
    each_ = Reserve(0);
    Reserve((slices_ * bands_ * shares_ - 1) * each_);
    partials_ = Reserve((shares_ - 1) * weights_);
  }

  [[nodiscard]] std::string_view algorithm() const override { return "unfolded"; }

 private:
  // Pixels in a chunk. With few channels the windows are read little, so they must be near.
  static constexpr int64_t kChunk = 256, kShortChunk = 96, kFewChannels = 128;

  // Into slices, bands and shares.
  [[nodiscard]] Division Divide() const {
    // In multiplications: copying a value, doing so from another thread's pixels, and putting a sum
    // in its place.
    constexpr int64_t kCopy = 16, kCopyShared = 24, kPlace = 16;
    const int64_t most_shares = std::min(windows_.rows() / out_, kMostSums / weights_);
    return Cheapest(threads_,
                    {inputs_.units(), outputs_.units(), std::max<int64_t>(most_shares, 1)},
                    [&](int64_t slices, int64_t bands, int64_t shares) {
                      const int64_t depth = taps_ * inputs_.Longest(slices);
                      const int64_t rows = outputs_.Longest(bands);
                      const int64_t copy = slices * bands > 1 ? kCopyShared : kCopy;
                      return pixels_.Longest(shares) * (depth * rows + copy * (depth + rows)) +
                             kPlace * depth * rows;
                    });
  }

  void Sum(int64_t task, int64_t group, std::span<float* const> tensors, float* workspace) const {
    float* own = workspace + task * each_;
    const int64_t share = task / slices_ / bands_;
    const auto [row, rows] = outputs_.PartOf(task / slices_ % bands_, bands_);
    const auto [channel, channels] = inputs_.PartOf(task % slices_, slices_);
    const auto [begin, pixels] = pixels_.PartOf(share, shares_);
    const Windows windows = windows_.Narrowed(channels);
    const int64_t depth = windows.columns();
    for (int64_t first = begin; first < begin + pixels; first += chunk_) {
      const int64_t count = std::min(chunk_, begin + pixels - first);
      windows.Unfold(tensors[0] + group * in_ + channel, first, count, own);
      gemm_.Multiply({own, 1, windows.stride()},
                     {tensors[1] + (first * groups_ + group) * out_ + row, groups_ * out_, 1},
                     {depth, rows, count}, {own + sums_, OddLines(rows), first > begin});
    }
    routines_.transpose(own + sums_, OddLines(rows), depth, rows, own + by_channel_,
                        windows.stride());
    float* filter = share == 0 ? tensors[2] : workspace + partials_ + (share - 1) * weights_;
    for (int64_t i = 0; i < rows; ++i)
      routines_.transpose(own + by_channel_ + i * windows.stride(), channels, taps_, channels,
                          filter + ((group * out_ + row + i) * in_ + channel) * taps_, taps_);
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    ForEach(threads_, slices_ * bands_ * shares_, [&](int, int64_t task) {
      for (int64_t group = 0; group < groups_; ++group) Sum(task, group, tensors, workspace);
    });
    AddPartials(threads_, workspace + partials_, shares_ - 1, weights_, tensors[2]);
  }

  const Routines& routines_;
  const SparseGemm gemm_;
  const int64_t groups_;
  const int64_t in_, out_;  // channels of a group
  const Windows windows_;
  const int threads_;
  const int64_t taps_ = windows_.columns() / in_;
  const int64_t weights_ = groups_ * out_ * in_ * taps_;
  const Axis inputs_{in_, kLine}, outputs_{out_, kLine}, pixels_{windows_.rows()};
  const Division parts_ = Divide();
  const int64_t slices_ = parts_[0], bands_ = parts_[1], shares_ = parts_[2];
  const int64_t chunk_ =
      std::min(out_ <= kFewChannels ? kShortChunk : kChunk, pixels_.Longest(shares_));
  // Places in a task's workspace, and its size.
  int64_t by_channel_ = 0, sums_ = 0, each_ = 0;
  int64_t partials_ = 0;
};

}  // namespace

std::shared_ptr<LibraryCall> PrepareUnfolded(const Team& team, const ConvolutionShape& shape) {
  const int64_t least_channels = std::max(kLine, 2 * team.routines.lanes);
  const bool suits = shape.kind == plan::ConvolutionKind::FilterGradient &&
                     shape.input.size() == 4 && !shape.filter_channels_last &&
                     shape.output[3] / shape.groups >= least_channels &&
                     ElementsOf(shape.filter) <= kMostSums;
  return suits ? std::make_shared<FilterGradient>(team, shape) : nullptr;
}

}  // namespace lockstep::runtime::dense
