// Two-dimensional convolutions in which each channel has a filter of its own, or is in a group that
// is narrower than a vector, a few pixels at a time.

#include "absl/container/fixed_array.h"
#include "runtime/backends/cpu/dense/calls.h"
#include "runtime/backends/cpu/dense/division.h"
#include "runtime/backends/cpu/dense/gemm.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense {
namespace {

using Kind = plan::ConvolutionKind;

constexpr int64_t kUsualTaps = 256;
constexpr int64_t kSummedAlone = 128;  // pixels

class Depthwise final : public Call {
 public:
  Depthwise(const Team& team, const ConvolutionShape& shape)
      : routines_(team.routines),
        s_(shape),
        channels_(s_.input[3]),
        members_(s_.filter[1]),
        taps_(s_.filter[2] * s_.filter[3]),
        weights_(members_ * taps_),
        row_(OddLines(channels_)),
        threads_(team.ThreadsFor(4.0 * ElementsOf(s_.output) * weights_)) {
    Reserve((s_.kind == Kind::FilterGradient ? 2 * parts_[2] : 1) * weights_ * row_);
    zeros_ = Reserve(row_);
    spares_ = Reserve(threads_ * row_);
  }

  [[nodiscard]] std::string_view algorithm() const override { return "depthwise"; }

 private:
  static constexpr int64_t kOutside = -1;

  // Some pixels along a row of the tensor that is walked, and what PixelBlock needs of them.
  struct Block {
    std::array<int64_t, kPixels> places;
    std::vector<int64_t> taps, reached;
    int64_t repeats = 1;
  };

  [[nodiscard]] const Dims& walked() const { return backward_ ? s_.input : s_.output; }
  [[nodiscard]] const Dims& other() const { return backward_ ? s_.output : s_.input; }

  // The place in the other tensor that a tap joins to one in the walked tensor.
  [[nodiscard]] int64_t Reach(size_t axis, int64_t place, int64_t tap) const {
    const int64_t shift = tap * s_.dilations[axis] - s_.padding[axis];
    if (backward_ && (place - shift) % s_.strides[axis] != 0) return kOutside;
    const int64_t reached =
        backward_ ? (place - shift) / s_.strides[axis] : place * s_.strides[axis] + shift;
    return reached >= 0 && reached < other()[axis + 1] ? reached : kOutside;
  }

  // Neighbouring pixels share what their taps reach, unless there are gaps.
  [[nodiscard]] int64_t RunWidth() const {
    if (s_.strides[1] != 1 || s_.dilations[1] != 1) return 1;
    int64_t width = members_ == 1 ? kWidestRun : kWidestGroupedRun;
    while (s_.filter[3] % width != 0) width -= 2;
    return width;
  }

  [[nodiscard]] Block BlockAt(int64_t first) const {
    Block block;
    for (int64_t p = 0; p < kPixels; ++p)
      block.places[p] =
          first + p * walked_step_ < walked()[2] ? first + p * walked_step_ : kOutside;
    // A pixel past the row's end reaches nothing of its own, since 0 times that might be NaN.
    const int64_t inside = kPixels - std::ranges::count(block.places, kOutside);
    for (int64_t start = 0; start < s_.filter[3]; start += width_) {
      const auto tap = [&](int64_t t) { return start + (backward_ ? width_ - 1 - t : t); };
      std::vector<int64_t> reached(width_ + kPixels - 1, kOutside);
      for (int64_t i = 0; i < width_ + inside - 1; ++i)
        reached[i] = Reach(1, first + i * walked_step_, tap(0));
      if (std::ranges::max(reached) == kOutside) continue;
      block.reached.insert(block.reached.end(), reached.begin(), reached.end());
      for (int64_t t = 0; t < width_; ++t) block.taps.push_back(tap(t));
    }
    return block;
  }

  // Whether `next` is what one more repeat of `block` would be.
  [[nodiscard]] bool Continues(const Block& block, const Block& next) const {
    const auto by = [&](int64_t step) {
      return [shift = block.repeats * kPixels * step](int64_t a, int64_t b) {
        return a != kOutside && b == a + shift;
      };
    };
    return block.taps == next.taps &&
           std::ranges::equal(block.places, next.places, by(walked_step_)) &&
           std::ranges::equal(block.reached, next.reached, by(other_step_));
  }

  [[nodiscard]] std::vector<Block> Blocks() const {
    std::vector<Block> blocks;
    for (int64_t phase = 0; phase < walked_step_; ++phase) {
      for (int64_t first = phase; first < walked()[2]; first += kPixels * walked_step_) {
        Block block = BlockAt(first);
        if (!blocks.empty() && Continues(blocks.back(), block)) {
          ++blocks.back().repeats;
        } else {
          blocks.push_back(std::move(block));
        }
      }
    }
    return blocks;
  }

  // One tensor is written, and the others only read.
  struct Operands {
    float *walked, *other, *filter;
    const float* zeros;
    float* spare;      // stands for the pixels past a row's end
    int64_t channels;  // how many of each pixel's are taken
  };

  void WalkRow(int64_t row, const Operands& x, void (*routine)(const PixelBlock&)) const {
    const auto [image, y] = std::div(row, walked()[1]);
    // Of the other tensor, and of the filter.
    absl::InlinedVector<std::pair<const float*, float*>, 8> lines;
    for (int64_t tap = 0; tap < s_.filter[2]; ++tap) {
      if (const int64_t place = Reach(0, y, tap); place != kOutside)
        lines.emplace_back(x.other + (image * other()[1] + place) * other()[2] * channels_,
                           x.filter + tap * s_.filter[3] * row_);
    }
    if (backward_) std::ranges::reverse(lines);
    const int64_t ahead = kPixels * channels_;
    std::array<float*, kPixels> pixels;
    absl::FixedArray<const float*, kPixels * kUsualTaps> reached(kPixels * taps_);
    absl::FixedArray<float*, kUsualTaps> taps(taps_);
    for (const Block& block : blocks_) {
      for (int64_t p = 0; p < kPixels; ++p)
        pixels[p] = block.places[p] == kOutside
                        ? x.spare
                        : x.walked + (row * walked()[2] + block.places[p]) * channels_;
      const float** next = reached.data();
      int64_t count = 0;
      for (const auto& [line, filter] : lines) {
        for (const int64_t place : block.reached)
          *next++ = place == kOutside ? x.zeros : line + place * channels_;
        for (const int64_t tap : block.taps) taps[count++] = filter + tap * row_;
      }
      routine({pixels.data(), reached.data(), taps.data(), count / width_, width_, x.channels,
               members_, taps_ * row_, block.repeats, ahead * walked_step_, ahead * other_step_});
    }
  }

  // To [members, taps, channels], where the members are those of the other tensor.
  void Arrange(const float* filter, float* to) const {
    if (!backward_ || members_ == 1)
      return routines_.transpose(filter, weights_, channels_, weights_, to, row_);
    for (int64_t c = 0; c < channels_; ++c)
      routines_.transpose(filter + c * weights_, taps_, members_, taps_,
                          to + c % members_ * taps_ * row_ + c - c % members_, row_);
  }

  void Apply(float* from, const float* filter, float* to, float* workspace) const {
    Arrange(filter, workspace);
    BalancedFor(threads_, walked()[0] * walked()[1], [&](int thread, int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        WalkRow(row,
                {to, from, workspace, workspace + zeros_, workspace + spares_ + thread * row_,
                 channels_},
                routines_.sum_products);
    });
  }

  // For the filter's gradient: into slices of the channels, and shares of the rows. Each share has
  // sums of its own.
  [[nodiscard]] Division Divide() const {
    // Setting up a pixel takes as long as so many channels, and a share's sums as so many pixels.
    constexpr int64_t kChannels = 16, kSums = 16;
    constexpr double kSliced = 1.25;  // since other threads wrote most of a slice's rows
    return Cheapest(threads_, {1, columns_.units(), rows_.units()},
                    [&](int64_t, int64_t slices, int64_t shares) {
                      const int64_t channels = columns_.Longest(slices);
                      return (slices > 1 ? kSliced : 1) * rows_.Longest(shares) * walked()[2] *
                                 (channels + kChannels) +
                             kSums * channels;
                    });
  }

  // Moves some channels of every tap from one set of sums to another.
  void MoveSums(float* from, float* to, int64_t channels) const {
    for (int64_t first = 0; first < weights_ * row_; first += row_) {
      for (int64_t i = first; i < first + channels; ++i) to[i] += std::exchange(from[i], 0.0F);
    }
  }

  // A few rows are summed by themselves first, which keeps the rounding small.
  void FindFilter(float* input, float* gradient, float* filter, float* workspace) const {
    constexpr int64_t kParallelSums = 32 * 1024;
    const int64_t size = weights_ * row_;
    const int64_t slices = parts_[1];
    const int64_t shares = parts_[2];
    ForEach(threads_, shares * slices, [&](int, int64_t task) {
      const auto [channel, channels] = columns_.PartOf(task % slices, slices);
      const auto [first, rows] = rows_.PartOf(task / slices, shares);
      float* total = workspace + 2 * (task / slices) * size + channel;
      routines_.copy_pieces(nullptr, 0, 2 * weights_, channels, total, row_);
      for (int64_t row = 0; row < rows; ++row) {
        WalkRow(first + row,
                {gradient + channel, input + channel, total + size, workspace + zeros_,
                 workspace + zeros_, channels},
                routines_.add_products);
        if ((rows - 1 - row) % CeilDiv(kSummedAlone, walked()[2]) == 0)
          MoveSums(total + size, total, channels);
      }
    });
    ParallelFor(shares * size < kParallelSums ? 1 : threads_, columns_.units(),
                [&](int, int64_t begin, int64_t end) {
                  const int64_t channels = std::min(end * kLine, channels_) - begin * kLine;
                  float* total = workspace + begin * kLine;
                  for (int64_t share = 1; share < shares; ++share)
                    MoveSums(total + 2 * share * size, total, channels);
                  routines_.transpose(total, row_, weights_, channels,
                                      filter + begin * kLine * weights_, weights_);
                });
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    std::fill_n(workspace + zeros_, row_, 0.0F);
    if (s_.kind == Kind::FilterGradient)
      return FindFilter(tensors[0], tensors[1], tensors[2], workspace);
    const size_t filter = s_.kind == Kind::Forward ? 1 : 0;
    Apply(tensors[1 - filter], tensors[filter], tensors[2], workspace);
  }

  const Routines& routines_;
  const ConvolutionShape s_;
  const int64_t channels_, members_;  // in all, and in a group
  const int64_t taps_, weights_;      // of a channel
  const int64_t row_;
  const int threads_;
  const bool backward_ = s_.kind == Kind::InputGradient;
  const int64_t width_ = RunWidth();
  // From one pixel of a block to the next. Those of the input have the same taps a stride apart.
  const int64_t walked_step_ = backward_ ? s_.strides[1] : 1,
                other_step_ = backward_ ? 1 : s_.strides[1];
  const std::vector<Block> blocks_ = Blocks();
  const Axis rows_{walked()[0] * walked()[1]}, columns_{channels_, kLine};
  const Division parts_ = Divide();
  int64_t zeros_ = 0, spares_ = 0;
};

}  // namespace

std::shared_ptr<LibraryCall> PrepareDepthwise(const Team& team, const ConvolutionShape& shape) {
  if (shape.input.size() != 4 || shape.groups == 1 || shape.input[3] != shape.output[3])
    return nullptr;
  // oneDNN is as fast once a group fills a vector.
  const int64_t members = shape.filter[1];
  if (members > 1 && (team.routines.lanes / 2 % members != 0 || shape.filter_channels_last))
    return nullptr;
  // Each pixel that reaches the padding has its own list of taps.
  constexpr int64_t kMostListed = 1 << 18;
  if (shape.filter[3] * std::min(shape.padding[1], shape.output[2]) > kMostListed) return nullptr;
  // oneDNN is faster where an image is halved by a small window.
  const bool halves = members == 1 && shape.strides == Dims{2, 2} &&
                      ElementsOf(shape.dilations) == 1 && shape.filter[2] == shape.filter[3] &&
                      shape.filter[3] <= 5 &&
                      std::ranges::max(shape.padding) <= shape.filter[3] / 2;
  return !halves || shape.kind == Kind::FilterGradient ? std::make_shared<Depthwise>(team, shape)
                                                       : nullptr;
}

}  // namespace lockstep::runtime::dense
