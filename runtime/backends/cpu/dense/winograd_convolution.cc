#include <array>
#include <utility>
#include "runtime/backends/cpu/dense/gemm.h"
#include "runtime/backends/cpu/dense/winograd.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense::winograd {
namespace {

constexpr int64_t kGroup = 64;  // the most channels in a group

struct Task {
  int64_t tiles, channels;
};

// The largest that suits the cache, unless that would leave threads idle.
Task TaskFor(const Tiling& t, int threads, bool shares_filter) {
  // In multiplications: spreading an input and a weight, and reading each once it is spread.
  constexpr int64_t kSpreadInput = 24, kSpreadWeight = 16, kReadInput = 8, kReadWeight = 6;
  constexpr double kWorthwhile = 0.9;
  const int64_t out = t.to[3];
  const auto cost = [&](const Task& task) {
    const int64_t blocks = CeilDiv(t.tiles, task.tiles);
    const int64_t groups = CeilDiv(out, task.channels);
    const int64_t turns = CeilDiv(blocks * groups, threads);
    return turns * (task.tiles + kReadWeight) * (task.channels + kReadInput) +
           (shares_filter ? CeilDiv(turns, groups) * task.tiles * kSpreadInput
                          : CeilDiv(turns, blocks) * task.channels * kSpreadWeight);
  };
  const Task largest = {Piece(t.tiles, t.from[3] * out <= kGroup * kGroup ? 24 : 72, kSliver),
                        std::min(kGroup, out)};
  Task best = largest;
  for (int64_t channels = largest.channels; channels > 0; channels -= kLine) {
    for (int64_t tiles = largest.tiles; tiles > 0; tiles -= kSliver) {
      if (cost({tiles, channels}) < cost(best)) best = {tiles, channels};
    }
  }
  return threads > 1 && cost(best) < kWorthwhile * cost(largest) ? best : largest;
}

// Works on a block of tiles and a group of the result's channels at a time. Whichever of the two
// operands is smaller is spread once for all threads, and the other as it is needed.
class Convolution final : public Call {
 public:
  Convolution(const Team& team, const Tiling& tiling, bool backward)
      : routines_(team.routines),
        gemm_(routines_),
        t_(tiling),
        backward_(backward),
        threads_(team.threads),
        in_(t_.from[3]),
        out_(t_.to[3]),
        shares_filter_(out_ < t_.tiles),
        task_(TaskFor(t_, threads_, shares_filter_)) {
    Reserve(t_.terms * product_term_);
    own_ = Reserve(t_.terms * (shares_filter_ ? input_term_ : filter_term_));
    spare_ = Reserve(kGroup);
    each_ = Reserve(0);
    Reserve((std::min<int64_t>(threads_, blocks_ * groups_) - 1) * each_);
    shared_ = Reserve(t_.terms * (shares_filter_ ? groups_ * filter_term_ : blocks_ * input_term_));
    zeros_ = Reserve(in_);
  }

  [[nodiscard]] std::string_view algorithm() const override { return "Winograd"; }

 private:
  [[nodiscard]] int64_t TilesIn(int64_t block) const {
    return std::min(block_, t_.tiles - block * block_);
  }
  [[nodiscard]] int64_t ChannelsIn(int64_t group) const {
    return std::min(group_, out_ - group * group_);
  }

  // `to` is the place of the tile's block.
  void SpreadInput(const float* input, const float* zeros, int64_t tile, float* to) const {
    t_.transforms.spread_input(t_.Inputs(tile, input, zeros).data(), in_, to + tile % block_ * in_,
                               input_term_, in_, 0);
  }

  // For a line of the input's channels. `to` is the group's place, where each term comes out
  // packed.
  void SpreadFilter(const float* filter, int64_t group, int64_t start, float* to) const {
    const int64_t first = group * group_;
    const int64_t count = ChannelsIn(group);
    alignas(64) std::array<float, kLine * kTaps * kGroup> taps;
    if (backward_) {
      for (int64_t i = 0; i < kLine; ++i)
        routines_.transpose(filter + ((start + i) * out_ + first) * kTaps, kTaps, count, kTaps,
                            &taps[i * kTaps * kGroup], kGroup);
    } else {
      routines_.transpose(filter + (first * in_ + start) * kTaps, in_ * kTaps, count, kLine * kTaps,
                          taps.data(), kGroup);
    }
    for (int64_t j = 0; j < count; j += panel_) {
      for (int64_t i = 0; i < kLine; ++i) {
        t_.transforms.spread_filter(&taps[(i * kTaps + (backward_ ? kTaps - 1 : 0)) * kGroup + j],
                                    backward_ ? -kGroup : kGroup, std::min(panel_, count - j),
                                    to + j * in_ + (start + i) * panel_, filter_term_);
      }
    }
  }

  // One term of a block by one of a group.
  void Multiply(const float* input, const float* filter, const Extents& size,
                const Result& product) const {
    if (panel_ == routines_.panel)
      return gemm_.Multiply({input, in_, 1}, Packed{filter, in_}, size, product);
    constexpr int64_t kMostDepth = 256;
    const int64_t depth = Piece(in_, kMostDepth, 1);
    for (int64_t i = 0; i < in_; i += depth) {
      routines_.multiply({input + i, in_, 1, kSliver * in_, filter + i * panel_, 0, panel_,
                          product.Part(i == 0, i + depth >= in_), size.m, size.n,
                          std::min(depth, in_ - i)});
    }
  }

  void Finish(const float* input, const float* filter, int64_t block, int64_t group, float* own,
              float* out) const {
    for (int64_t term = 0; term < t_.terms; ++term) {
      Multiply(input + term * input_term_, filter + term * filter_term_,
               {TilesIn(block), ChannelsIn(group), in_}, {own + term * product_term_, kGroup});
    }
    for (int64_t i = 0; i < TilesIn(block); ++i) {
      t_.transforms.gather_output(
          own + i * kGroup, product_term_, ChannelsIn(group),
          t_.Outputs(block * block_ + i, out + group * group_, own + spare_).data());
    }
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    std::fill_n(workspace + zeros_, in_, 0.0F);
    // An operand is spread in steps, which are a group's lines or a block's tiles.
    const auto steps_in_part = [&](bool filter) { return filter ? in_ / kLine : block_; };
    const auto spread = [&](bool filter, int64_t part, int64_t step, float* to) {
      if (filter) {
        SpreadFilter(tensors[backward_ ? 0 : 1], part, step * kLine, to);
      } else if (step < TilesIn(part)) {
        SpreadInput(tensors[backward_ ? 1 : 0], workspace + zeros_, part * block_ + step, to);
      }
    };
    const int64_t parts = shares_filter_ ? groups_ : blocks_;
    const auto shared = [&](int64_t part) {
      return workspace + shared_ + part * t_.terms * (shares_filter_ ? filter_term_ : input_term_);
    };
    ForEach(threads_, shares_filter_ ? groups_ * in_ / kLine : t_.tiles, [&](int, int64_t item) {
      const auto [part, step] = std::div(item, steps_in_part(shares_filter_));
      spread(shares_filter_, part, step, shared(part));
    });
    absl::InlinedVector<int64_t, 32> held(threads_, -1);  // what each thread has spread
    BalancedFor(threads_, blocks_ * groups_, [&](int thread, int64_t begin, int64_t end) {
      float* own = workspace + thread * each_;
      for (int64_t task = begin; task < end; ++task) {
        const auto [outer, part] = std::div(task, parts);
        if (std::exchange(held[thread], outer) != outer) {
          for (int64_t step = 0; step < steps_in_part(!shares_filter_); ++step)
            spread(!shares_filter_, outer, step, own + own_);
        }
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
  const Task task_;
  const int64_t block_ = task_.tiles, group_ = task_.channels;
  const int64_t blocks_ = CeilDiv(t_.tiles, block_), groups_ = CeilDiv(out_, group_);
  // A narrow group is packed without gaps, so that it takes less of the cache.
  const int64_t panel_ = std::min(routines_.panel, group_);
  const int64_t input_term_ = OddLines(block_ * in_),
                filter_term_ = OddLines(in_ * RoundUp(group_, panel_)),
                product_term_ = OddLines(block_ * kGroup);
  int64_t own_ = 0, spare_ = 0, each_ = 0;  // places in a thread's workspace, and its size
  int64_t shared_ = 0, zeros_ = 0;
};

}  // namespace

std::shared_ptr<LibraryCall> PrepareConvolution(const Team& team, const Tiling& tiling,
                                                bool backward) {
  return std::make_shared<Convolution>(team, tiling, backward);
}

}  // namespace lockstep::runtime::dense::winograd
