// 3 by 3 convolutions by Winograd's F(2x2, 3x3). Each tile of 2 by 2 outputs takes 16
// multiplications a pair of channels in place of 36: the 4 by 4 inputs and the filter are each
// spread into 16 terms, which makes 16 independent products, and the outputs are gathered from
// those. The transforms only add and halve, so the rounding is about that of the direct sum. Larger
// tiles would lose digits.

#include <array>
#include "runtime/cpu/dense/calls.h"
#include "runtime/cpu/dense/gemm.h"
#include "runtime/cpu/parallel.h"

namespace lockstep::runtime::dense {
namespace {

using Kind = plan::ConvolutionKind;

constexpr int64_t kTerms = 16;
constexpr int64_t kTaps = 9;
// With fewer channels or tiles, the transforms cost more than they save.
constexpr int64_t kLeastChannels = 32;
constexpr int64_t kLeastTiles = 12;

// An odd number of lines, so that the terms do not evict each other.
int64_t TermStride(int64_t floats) { return RoundUp(floats, kLine) | kLine; }

// The tiles of a convolution from one tensor to another.
struct Tiling {
  // The pixels of a tile's square, which starts `before` up and to the left. Those outside are
  // `spare`.
  template <size_t kSide, typename T>
  std::array<T*, kSide * kSide> Square(int64_t tile, T* data, const Dims& shape,
                                       const std::array<int64_t, 2>& before, T* spare) const {
    const int64_t image = tile / (down * across);
    const int64_t top = tile / across % down * 2 - before[0];
    const int64_t left = tile % across * 2 - before[1];
    std::array<T*, kSide * kSide> pixels;
    for (size_t i = 0; i < pixels.size(); ++i) {
      const int64_t y = top + static_cast<int64_t>(i / kSide);
      const int64_t x = left + static_cast<int64_t>(i % kSide);
      const bool inside = y >= 0 && y < shape[1] && x >= 0 && x < shape[2];
      pixels[i] = inside ? data + ((image * shape[1] + y) * shape[2] + x) * shape[3] : spare;
    }
    return pixels;
  }

  Dims from, to;
  std::array<int64_t, 2> padding;
  int64_t down = CeilDiv(to[1], 2), across = CeilDiv(to[2], 2);
  int64_t tiles = to[0] * down * across;
};

// The input's gradient is a convolution too, with the filter turned over and its channels swapped.
Tiling TilingOf(const ConvolutionShape& s) {
  if (s.kind == Kind::InputGradient)
    return {s.output, s.input, {2 - s.padding[0], 2 - s.padding[1]}};
  return {s.input, s.output, {s.padding[0], s.padding[1]}};
}

// Works on a block of tiles and a group of the result's channels at a time. Whichever of the two
// operands is smaller is spread once for all threads, and the other as it is needed.
class Convolution final : public Call {
 public:
  Convolution(const Team& team, const ConvolutionShape& shape)
      : routines_(team.routines),
        gemm_(routines_),
        t_(TilingOf(shape)),
        backward_(shape.kind == Kind::InputGradient),
        threads_(team.threads),
        in_(t_.from[3]),
        out_(t_.to[3]),
        shares_filter_(out_ < t_.tiles),
        block_(
            RoundUp(CeilDiv(t_.tiles, CeilDiv(t_.tiles, in_ * out_ <= kGroup * kGroup ? 24 : 72)),
                    kSliver)) {
    Reserve(kTerms * product_term_);
    own_ = Reserve(kTerms * (shares_filter_ ? input_term_ : filter_term_));
    spare_ = Reserve(kGroup);
    each_ = Reserve(0);
    Reserve((threads_ - 1) * each_);
    shared_ = Reserve(kTerms * (shares_filter_ ? groups_ * filter_term_ : blocks_ * input_term_));
    zeros_ = Reserve(in_);
  }

  [[nodiscard]] std::string_view algorithm() const override { return "Winograd"; }

 private:
  static constexpr int64_t kGroup = 64;

  [[nodiscard]] int64_t TilesIn(int64_t block) const {
    return std::min(block_, t_.tiles - block * block_);
  }
  [[nodiscard]] int64_t ChannelsIn(int64_t group) const {
    return std::min(kGroup, out_ - group * kGroup);
  }

  void SpreadInput(const float* input, const float* zeros, int64_t block, float* to) const {
    for (int64_t i = 0; i < TilesIn(block); ++i) {
      routines_.spread_input(
          t_.Square<4>(block * block_ + i, input, t_.from, t_.padding, zeros).data(), in_,
          to + i * in_, input_term_, in_, 0);
    }
  }

  // Each term comes out packed.
  void SpreadFilter(const float* filter, int64_t group, float* to) const {
    const int64_t panel = routines_.panel;
    const int64_t first = group * kGroup;
    const int64_t count = ChannelsIn(group);
    alignas(64) std::array<float, kLine * kTaps * kGroup> taps;
    for (int64_t start = 0; start < in_; start += kLine) {
      if (backward_) {
        for (int64_t i = 0; i < kLine; ++i)
          routines_.transpose(filter + ((start + i) * out_ + first) * kTaps, kTaps, count, kTaps,
                              &taps[i * kTaps * kGroup], kGroup);
      } else {
        routines_.transpose(filter + (first * in_ + start) * kTaps, in_ * kTaps, count,
                            kLine * kTaps, taps.data(), kGroup);
      }
      for (int64_t j = 0; j < count; j += panel) {
        for (int64_t i = 0; i < kLine; ++i) {
          routines_.spread_filter(&taps[(i * kTaps + (backward_ ? kTaps - 1 : 0)) * kGroup + j],
                                  backward_ ? -kGroup : kGroup, std::min(panel, count - j),
                                  to + j * in_ + (start + i) * panel, filter_term_);
        }
      }
    }
  }

  void Finish(const float* input, const float* filter, int64_t block, int64_t group, float* own,
              float* out) const {
    for (int64_t term = 0; term < kTerms; ++term) {
      gemm_.Multiply({input + term * input_term_, in_, 1}, {filter + term * filter_term_, in_},
                     {TilesIn(block), ChannelsIn(group), in_},
                     {own + term * product_term_, kGroup});
    }
    for (int64_t i = 0; i < TilesIn(block); ++i) {
      routines_.gather_output(
          own + i * kGroup, product_term_, ChannelsIn(group),
          t_.Square<2>(block * block_ + i, out + group * kGroup, t_.to, {}, own + spare_).data());
    }
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    std::fill_n(workspace + zeros_, in_, 0.0F);
    const auto spread = [&](bool filter, int64_t index, float* to) {
      filter ? SpreadFilter(tensors[backward_ ? 0 : 1], index, to)
             : SpreadInput(tensors[backward_ ? 1 : 0], workspace + zeros_, index, to);
    };
    const int64_t parts = shares_filter_ ? groups_ : blocks_;
    const auto shared = [&](int64_t part) {
      return workspace + shared_ + part * kTerms * (shares_filter_ ? filter_term_ : input_term_);
    };
    ParallelFor(threads_, parts, [&](int, int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) spread(shares_filter_, part, shared(part));
    });
    absl::InlinedVector<int64_t, 32> held(threads_, -1);  // what each thread has spread
    BalancedFor(threads_, blocks_ * groups_, [&](int thread, int64_t begin, int64_t end) {
      float* own = workspace + thread * each_;
      for (int64_t task = begin; task < end; ++task) {
        const auto [outer, part] = std::div(task, parts);
        if (std::exchange(held[thread], outer) != outer) spread(!shares_filter_, outer, own + own_);
        if (shares_filter_) {
          Finish(own + own_, shared(part), outer, part, own, tensors[2]);
        } else {
          Finish(shared(part), own + own_, part, outer, own, tensors[2]);
        }
      }
    });
  }

  const Routines& routines_;
  const Gemm gemm_;
  const Tiling t_;
  const bool backward_;
  const int threads_;
  const int64_t in_, out_;
  const bool shares_filter_;
  const int64_t block_;
  const int64_t blocks_ = CeilDiv(t_.tiles, block_), groups_ = CeilDiv(out_, kGroup);
  const int64_t input_term_ = TermStride(block_ * in_), filter_term_ = TermStride(in_ * kGroup),
                product_term_ = TermStride(block_ * kGroup);
  int64_t own_ = 0, spare_ = 0, each_ = 0;  // places in a thread's workspace, and its size
  int64_t shared_ = 0, zeros_ = 0;
};

// Each term of the filter is a sum over the tiles, which are spread a chunk at a time. If one chunk
// holds them all, the sums are taken a few output channels at a time, and stay in the cache.
class FilterGradient final : public Call {
 public:
  FilterGradient(const Team& team, const ConvolutionShape& shape)
      : routines_(team.routines),
        gemm_(routines_),
        t_(TilingOf(shape)),
        threads_(team.threads),
        in_(t_.from[3]),
        out_(t_.to[3]),
        chunk_(CeilDiv(t_.tiles, CeilDiv(t_.tiles, kChunk))),
        slab_(chunk_ == t_.tiles ? std::min(out_, kSlab) : out_) {
    Reserve(kTerms * input_term_);
    gradients_ = Reserve(kTerms * gradient_term_);
    sums_ = Reserve(kTerms * sum_term_);
    zeros_ = Reserve(std::max(in_, out_));
  }

  [[nodiscard]] std::string_view algorithm() const override { return "Winograd"; }

 private:
  static constexpr int64_t kChunk = 256;
  static constexpr int64_t kSlab = 96;

  void Spread(const float* input, const float* gradient, int64_t first, int64_t count,
              float* workspace) const {
    const float* zeros = workspace + zeros_;
    const int64_t panel = routines_.panel;
    ParallelFor(threads_, count, [&](int, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        routines_.spread_input(t_.Square<4>(first + i, input, t_.from, t_.padding, zeros).data(),
                               in_, workspace + i * panel, input_term_, panel, chunk_ * panel);
        routines_.spread_gradient(t_.Square<2>(first + i, gradient, t_.to, {}, zeros).data(), out_,
                                  workspace + gradients_ + i * out_, gradient_term_, out_, 0);
      }
    });
  }

  void Gather(const float* sums, int64_t rows, float* filter) const {
    constexpr int64_t kRun = 128;
    ParallelFor(threads_, rows, [&](int, int64_t begin, int64_t end) {
      alignas(64) std::array<float, kTaps * kRun> taps;
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t c = 0; c < in_; c += kRun) {
          const int64_t count = std::min(kRun, in_ - c);
          routines_.gather_filter(sums + row * in_ + c, sum_term_, count, taps.data(), kRun);
          routines_.transpose(taps.data(), kRun, kTaps, count, filter + (row * in_ + c) * kTaps,
                              kTaps);
        }
      }
    });
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    std::fill_n(workspace + zeros_, std::max(in_, out_), 0.0F);
    for (int64_t row = 0; row < out_; row += slab_) {
      const int64_t rows = std::min(slab_, out_ - row);
      for (int64_t first = 0; first < t_.tiles; first += chunk_) {
        const int64_t count = std::min(chunk_, t_.tiles - first);
        if (row == 0) Spread(tensors[0], tensors[1], first, count, workspace);
        BalancedFor(threads_, kTerms, [&](int, int64_t begin, int64_t end) {
          for (int64_t term = begin; term < end; ++term) {
            gemm_.Multiply({workspace + gradients_ + term * gradient_term_ + row, 1, out_},
                           {workspace + term * input_term_, chunk_}, {rows, in_, count},
                           {workspace + sums_ + term * sum_term_, in_, first > 0});
          }
        });
      }
      Gather(workspace + sums_, rows, tensors[2] + row * in_ * kTaps);
    }
  }

  const Routines& routines_;
  const Gemm gemm_;
  const Tiling t_;
  const int threads_;
  const int64_t in_, out_, chunk_, slab_;
  const int64_t input_term_ = TermStride(gemm_.PackedFloats(chunk_, in_)),
                gradient_term_ = TermStride(chunk_ * out_), sum_term_ = TermStride(slab_ * in_);
  int64_t gradients_ = 0, sums_ = 0, zeros_ = 0;
};

}  // namespace

std::shared_ptr<LibraryCall> PrepareWinograd(const Team& team, const ConvolutionShape& shape) {
  const auto suits = [](int64_t channels) {
    return channels >= kLeastChannels && channels % kLine == 0;
  };
  if (shape.filter.size() != 4 || shape.filter[2] != 3 || shape.filter[3] != 3 ||
      shape.groups != 1 || shape.filter_channels_last || ElementsOf(shape.strides) != 1 ||
      ElementsOf(shape.dilations) != 1 || !suits(shape.filter[0]) || !suits(shape.filter[1])) {
    return nullptr;
  }
  // Tiles that are mostly outside the image save nothing.
  const Tiling tiling = TilingOf(shape);
  if (tiling.tiles < kLeastTiles || std::min(tiling.to[1], tiling.to[2]) < 2) return nullptr;
  if (shape.kind == Kind::FilterGradient) return std::make_shared<FilterGradient>(team, shape);
  return std::make_shared<Convolution>(team, shape);
}

}  // namespace lockstep::runtime::dense
