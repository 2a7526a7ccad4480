// Two-dimensional convolutions in which each channel has a filter of its own, a few pixels at a
// time.

#include "runtime/cpu/dense/calls.h"
#include "runtime/cpu/dense/gemm.h"
#include "runtime/cpu/parallel.h"

namespace lockstep::runtime::dense {
namespace {

using Kind = plan::ConvolutionKind;

constexpr int64_t kMostTaps = 256;

class Depthwise final : public Call {
 public:
  Depthwise(const Team& team, const ConvolutionShape& shape)
      : routines_(team.routines),
        s_(shape),
        channels_(s_.groups),
        taps_(s_.filter[2] * s_.filter[3]),
        row_(RoundUp(channels_, kLine) | kLine),
        threads_(team.ThreadsFor(4.0 * ElementsOf(s_.output) * taps_)) {
    Reserve((s_.kind == Kind::FilterGradient ? 2 * threads_ : 1) * taps_ * row_);
  }

  [[nodiscard]] std::string_view algorithm() const override { return "depthwise"; }

 private:
  struct Tap {
    int64_t tap, place;
  };

  // For each place along one axis of the tensor that is walked, the taps that reach the other one.
  [[nodiscard]] std::vector<std::vector<Tap>> TapsAlong(size_t axis) const {
    const bool backward = s_.kind == Kind::InputGradient;
    std::vector<std::vector<Tap>> taps((backward ? s_.input : s_.output)[axis + 1]);
    for (int64_t out = 0; out < s_.output[axis + 1]; ++out) {
      for (int64_t tap = 0; tap < s_.filter[axis + 2]; ++tap) {
        const int64_t in = out * s_.strides[axis] + tap * s_.dilations[axis] - s_.padding[axis];
        if (in >= 0 && in < s_.input[axis + 1])
          taps[backward ? in : out].push_back({tap, backward ? out : in});
      }
    }
    return taps;
  }

  // How many pixels from each place along a row have its taps, each `stride_` further on.
  [[nodiscard]] std::vector<int64_t> RunLengths() const {
    std::vector<int64_t> lengths(across_.size(), 1);
    const auto follows = [&](const Tap& a, const Tap& b) {
      return b.tap == a.tap && b.place == a.place + stride_;
    };
    for (int64_t x = std::ssize(across_) - 2; x >= 0; --x) {
      if (std::ranges::equal(across_[x], across_[x + 1], follows)) lengths[x] += lengths[x + 1];
    }
    return lengths;
  }

  // `visit` gets each run of a row of the walked tensor, and for each of its taps the pixel of
  // `other` and the row of `filter`.
  template <typename Visit>
  void WalkRow(int64_t row, const float* other, float* filter, const Visit& visit) const {
    const Dims& extents = s_.kind == Kind::InputGradient ? s_.output : s_.input;
    const float* image = other + row / std::ssize(down_) * extents[1] * extents[2] * channels_;
    std::array<const float*, kMostTaps> pixels;
    std::array<float*, kMostTaps> weights;
    for (int64_t x = 0; x < std::ssize(across_); x += runs_[x]) {
      int64_t count = 0;
      for (const Tap& i : down_[row % std::ssize(down_)]) {
        for (const Tap& j : across_[x]) {
          pixels[count] = image + (i.place * extents[2] + j.place) * channels_;
          weights[count++] = filter + (i.tap * s_.filter[3] + j.tap) * row_;
        }
      }
      visit((row * std::ssize(across_) + x) * channels_, pixels.data(), weights.data(),
            PixelRun{runs_[x], count, channels_, stride_ * channels_});
    }
  }

  void Apply(const float* from, const float* filter, float* to, float* workspace) const {
    routines_.transpose(filter, taps_, channels_, taps_, workspace, row_);
    BalancedFor(threads_, s_.input[0] * std::ssize(down_), [&](int, int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        WalkRow(
            row, from, workspace,
            [&](int64_t place, const float* const* pixels, float* const* weights,
                const PixelRun& run) { routines_.sum_products(pixels, weights, run, to + place); });
      }
    });
  }

  // Each row of the image is summed by itself first, which keeps the rounding small.
  void FindFilter(const float* input, const float* gradient, float* filter,
                  float* workspace) const {
    const int64_t size = taps_ * row_;
    const auto add = [&](float* from, float* to) {
      for (int64_t i = 0; i < size; ++i) to[i] += std::exchange(from[i], 0.0F);
    };
    std::fill_n(workspace, 2 * threads_ * size, 0.0F);
    ParallelFor(threads_, s_.input[0] * std::ssize(down_),
                [&](int thread, int64_t begin, int64_t end) {
                  float* total = workspace + 2 * thread * size;
                  for (int64_t row = begin; row < end; ++row) {
                    WalkRow(row, input, total + size,
                            [&](int64_t place, const float* const* pixels, float* const* sums,
                                const PixelRun& run) {
                              routines_.add_products(pixels, gradient + place, run, sums);
                            });
                    add(total + size, total);
                  }
                });
    for (int thread = 1; thread < threads_; ++thread) add(workspace + 2 * thread * size, workspace);
    routines_.transpose(workspace, row_, taps_, channels_, filter, taps_);
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    if (s_.kind == Kind::FilterGradient)
      return FindFilter(tensors[0], tensors[1], tensors[2], workspace);
    const size_t filter = s_.kind == Kind::Forward ? 1 : 0;
    Apply(tensors[1 - filter], tensors[filter], tensors[2], workspace);
  }

  const Routines& routines_;
  const ConvolutionShape s_;
  const int64_t channels_, taps_, row_;
  const int threads_;
  const std::vector<std::vector<Tap>> down_ = TapsAlong(0), across_ = TapsAlong(1);
  const int64_t stride_ = s_.kind == Kind::InputGradient ? 1 : s_.strides[1];
  const std::vector<int64_t> runs_ = RunLengths();
};

}  // namespace

std::shared_ptr<LibraryCall> PrepareDepthwise(const Team& team, const ConvolutionShape& shape) {
  const bool suits = shape.input.size() == 4 && shape.groups > 1 &&
                     shape.input[3] == shape.groups && shape.output[3] == shape.groups &&
                     shape.filter[2] * shape.filter[3] <= kMostTaps;
  return suits ? std::make_shared<Depthwise>(team, shape) : nullptr;
}

}  // namespace lockstep::runtime::dense
