// 3 by 3 convolutions by Winograd's F(2x2, 3x3). Each tile of 2 by 2 outputs takes 16
// multiplications a pair of channels in place of 36: the 4 by 4 inputs and the filter are each
// spread into 16 terms, which makes 16 independent products, and the outputs are gathered from
// those. The transforms only add and halve, so the rounding is about that of the direct sum. Larger
// tiles would lose digits.

#include <array>
#include "runtime/cpu/dense/calls.h"
#include "runtime/cpu/dense/gemm.h"
#include "runtime/cpu/dense/partials.h"
#include "runtime/cpu/parallel.h"

namespace lockstep::runtime::dense {
namespace {

using Kind = plan::ConvolutionKind;

constexpr int64_t kTerms = 16;
constexpr int64_t kTaps = 9;
// With fewer channels or tiles, the transforms cost more than they save.
constexpr int64_t kLeastChannels = 32;
constexpr int64_t kLeastTiles = 12;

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
  const int64_t input_term_ = OddLines(block_ * in_), filter_term_ = OddLines(in_ * kGroup),
                product_term_ = OddLines(block_ * kGroup);
  int64_t own_ = 0, spare_ = 0, each_ = 0;  // places in a thread's workspace, and its size
  int64_t shared_ = 0, zeros_ = 0;
};

// Each term of the filter is a sum over the tiles, which are spread a chunk at a time. With many
// tiles, each thread is a crew of its own, and sums its share of them. Otherwise all are one crew,
// which spreads the input together and divides the output's channels. Either way, no thread reads
// another's sums.
class FilterGradient final : public Call {
 public:
  FilterGradient(const Team& team, const ConvolutionShape& shape)
      : routines_(team.routines),
        gemm_(routines_),
        t_(TilingOf(shape)),
        threads_(team.threads),
        in_(t_.from[3]),
        out_(t_.to[3]),
        crews_(t_.tiles >= threads_ * (out_ / kLine < threads_ ? kLeastShare : 2 * out_) ? threads_
                                                                                         : 1),
        members_(threads_ / crews_),
        share_(CeilDiv(t_.tiles, crews_)),
        chunk_(CeilDiv(share_, CeilDiv(share_, crews_ > 1 ? kChunk / 2 : kChunk))),
        slabs_(CeilDiv(CeilDiv(out_, members_), kSlab)) {
    Reserve(crews_ * kTerms * input_term_);
    gradients_ = Reserve(threads_ * kTerms * gradient_term_);
    sums_ = Reserve(threads_ * KeptSlabs() * kTerms * sum_term_);
    partials_ = Reserve((crews_ - 1) * out_ * in_ * kTaps);
    zeros_ = Reserve(std::max(in_, out_));
  }

  [[nodiscard]] std::string_view algorithm() const override { return "Winograd"; }

 private:
  static constexpr int64_t kChunk = 256;
  static constexpr int64_t kSlab = 48;  // of output channels
  // Of tiles, where there are too few channels for one crew to keep every thread busy.
  static constexpr int64_t kLeastShare = 32;

  struct Chunk {
    int64_t first, count;  // of tiles
    bool opens, closes;
    const float* input;  // spread
  };

  // If one chunk holds all the tiles, a slab's sums need not outlive it.
  [[nodiscard]] int64_t KeptSlabs() const { return chunk_ == share_ ? 1 : slabs_; }

  void Gather(const float* sums, int64_t rows, float* filter) const {
    constexpr int64_t kRun = 128;
    alignas(64) std::array<float, kTaps * kRun> taps;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t c = 0; c < in_; c += kRun) {
        const int64_t count = std::min(kRun, in_ - c);
        routines_.gather_filter(sums + row * in_ + c, sum_term_, count, taps.data(), kRun);
        routines_.transpose(taps.data(), kRun, kTaps, count, filter + (row * in_ + c) * kTaps,
                            kTaps);
      }
    }
  }

  // `seat` numbers the members of all crews.
  void AddChunk(const Chunk& chunk, int64_t seat, const float* gradient, float* filter,
                float* workspace) const {
    const auto bound = [&](int64_t member) { return out_ / kLine * member / members_ * kLine; };
    const int64_t begin = bound(seat % members_);
    const int64_t end = bound(seat % members_ + 1);
    float* spread = workspace + gradients_ + seat * kTerms * gradient_term_;
    for (int64_t row = begin; row < end; row += kSlab) {
      const int64_t rows = std::min(kSlab, end - row);
      float* sums = workspace + sums_ +
                    (seat * KeptSlabs() + (row - begin) / kSlab % KeptSlabs()) * kTerms * sum_term_;
      for (int64_t i = 0; i < chunk.count; ++i) {
        routines_.spread_gradient(t_.Square<2, const float>(chunk.first + i, gradient + row, t_.to,
                                                            {}, workspace + zeros_)
                                      .data(),
                                  rows, spread + i * kSlab, gradient_term_, rows, 0);
      }
      for (int64_t term = 0; term < kTerms; ++term) {
        gemm_.Multiply({spread + term * gradient_term_, 1, kSlab},
                       {chunk.input + term * input_term_, chunk_}, {rows, in_, chunk.count},
                       {sums + term * sum_term_, in_, !chunk.opens});
      }
      if (chunk.closes) Gather(sums, rows, filter + row * in_ * kTaps);
    }
  }

  void SumShare(int64_t crew, std::span<float* const> tensors, float* workspace) const {
    const int64_t begin = t_.tiles * crew / crews_;
    const int64_t end = t_.tiles * (crew + 1) / crews_;
    const int64_t panel = routines_.panel;
    float* input = workspace + crew * kTerms * input_term_;
    float* filter =
        crew == 0 ? tensors[2] : workspace + partials_ + (crew - 1) * out_ * in_ * kTaps;
    for (int64_t first = begin; first < end; first += chunk_) {
      const Chunk chunk{first, std::min(chunk_, end - first), first == begin, first + chunk_ >= end,
                        input};
      ParallelFor(members_, chunk.count, [&](int, int64_t from, int64_t to) {
        for (int64_t i = from; i < to; ++i) {
          routines_.spread_input(t_.Square<4, const float>(first + i, tensors[0], t_.from,
                                                           t_.padding, workspace + zeros_)
                                     .data(),
                                 in_, input + i * panel, input_term_, panel, chunk_ * panel);
        }
      });
      ForEach(members_, members_, [&](int, int64_t member) {
        AddChunk(chunk, crew * members_ + member, tensors[1], filter, workspace);
      });
    }
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    std::fill_n(workspace + zeros_, std::max(in_, out_), 0.0F);
    ForEach(crews_, crews_, [&](int, int64_t crew) { SumShare(crew, tensors, workspace); });
    AddPartials(threads_, workspace + partials_, crews_ - 1, out_ * in_ * kTaps, tensors[2]);
  }

  const Routines& routines_;
  const Gemm gemm_;
  const Tiling t_;
  const int threads_;
  const int64_t in_, out_;
  const int crews_, members_;
  const int64_t share_, chunk_, slabs_;
  const int64_t input_term_ = OddLines(gemm_.PackedFloats(chunk_, in_)),
                gradient_term_ = OddLines(chunk_ * kSlab), sum_term_ = OddLines(kSlab * in_);
  int64_t gradients_ = 0, sums_ = 0, partials_ = 0, zeros_ = 0;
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
