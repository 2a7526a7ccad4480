#include <array>
#include "runtime/backends/cpu/dense/gemm.h"
#include "runtime/backends/cpu/dense/winograd.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense::winograd {
namespace {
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
        block_(
            RoundUp(CeilDiv(t_.tiles, CeilDiv(t_.tiles, in_ * out_ <= kGroup * kGroup ? 24 : 72)),
                    kSliver)) {
    Reserve(t_.terms * product_term_);
    own_ = Reserve(t_.terms * (shares_filter_ ? input_term_ : filter_term_));
    spare_ = Reserve(kGroup);
    each_ = Reserve(0);
    Reserve((threads_ - 1) * each_);
    shared_ = Reserve(t_.terms * (shares_filter_ ? groups_ * filter_term_ : blocks_ * input_term_));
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
      t_.transforms.spread_input(t_.Inputs(block * block_ + i, input, zeros).data(), in_,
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
          t_.transforms.spread_filter(&taps[(i * kTaps + (backward_ ? kTaps - 1 : 0)) * kGroup + j],
                                      backward_ ? -kGroup : kGroup, std::min(panel, count - j),
                                      to + j * in_ + (start + i) * panel, filter_term_);
        }
      }
    }
  }

  void Finish(const float* input, const float* filter, int64_t block, int64_t group, float* own,
              float* out) const {
    for (int64_t term = 0; term < t_.terms; ++term) {
      gemm_.Multiply(
          {input + term * input_term_, in_, 1}, Packed{filter + term * filter_term_, in_},
          {TilesIn(block), ChannelsIn(group), in_}, {own + term * product_term_, kGroup});
    }
    for (int64_t i = 0; i < TilesIn(block); ++i) {
      t_.transforms.gather_output(
          own + i * kGroup, product_term_, ChannelsIn(group),
          t_.Outputs(block * block_ + i, out + group * kGroup, own + spare_).data());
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
      return workspace + shared_ + part * t_.terms * (shares_filter_ ? filter_term_ : input_term_);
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

}  // namespace

std::shared_ptr<LibraryCall> PrepareConvolution(const Team& team, const Tiling& tiling,
                                                bool backward) {
  return std::make_shared<Convolution>(team, tiling, backward);
}

}  // namespace lockstep::runtime::dense::winograd
