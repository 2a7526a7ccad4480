#include <array>
#include "runtime/backends/cpu/dense/gemm.h"
#include "runtime/backends/cpu/dense/partials.h"
#include "runtime/backends/cpu/dense/winograd.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense::winograd {
namespace {
// Each term of the filter is a sum over the tiles, which are spread a chunk at a time. With many
// tiles, each thread is a crew of its own, and sums its share of them. Otherwise all are one crew,
// which spreads the input together and divides the output's channels. Either way, no thread reads
// another's sums.
class FilterGradient final : public Call {
 public:
  FilterGradient(const Team& team, const Tiling& tiling)
      : routines_(team.routines),
        gemm_(routines_),
        t_(tiling),
        threads_(team.threads),
        in_(t_.from[3]),
        out_(t_.to[3]),
        crews_(t_.tiles >= threads_ * (out_ / kLine < threads_ ? kLeastShare : out_) ? threads_
                                                                                     : 1),
        members_(threads_ / crews_),
        share_(CeilDiv(t_.tiles, crews_)),
        chunk_(CeilDiv(share_, CeilDiv(share_, crews_ > 1 ? kChunk / 2 : kChunk))),
        slabs_(CeilDiv(CeilDiv(out_, members_), kSlab)) {
    Reserve(crews_ * t_.terms * input_term_);
    gradients_ = Reserve(threads_ * t_.terms * gradient_term_);
    sums_ = Reserve(threads_ * KeptSlabs() * t_.terms * sum_term_);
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
        t_.transforms.gather_filter(sums + row * in_ + c, sum_term_, count, taps.data(), kRun);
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
    float* spread = workspace + gradients_ + seat * t_.terms * gradient_term_;
    for (int64_t row = begin; row < end; row += kSlab) {
      const int64_t rows = std::min(kSlab, end - row);
      float* sums =
          workspace + sums_ +
          (seat * KeptSlabs() + (row - begin) / kSlab % KeptSlabs()) * t_.terms * sum_term_;
      for (int64_t i = 0; i < chunk.count; ++i) {
        t_.transforms.spread_gradient(
            t_.Outputs<const float>(chunk.first + i, gradient + row, workspace + zeros_).data(),
            rows, spread + i * kSlab, gradient_term_, rows, 0);
      }
      for (int64_t term = 0; term < t_.terms; ++term) {
        gemm_.Multiply({spread + term * gradient_term_, 1, kSlab},
                       Packed{chunk.input + term * input_term_, chunk_}, {rows, in_, chunk.count},
                       {sums + term * sum_term_, in_, !chunk.opens});
      }
      if (chunk.closes) Gather(sums, rows, filter + row * in_ * kTaps);
    }
  }

  void SumShare(int64_t crew, std::span<float* const> tensors, float* workspace) const {
    const int64_t begin = t_.tiles * crew / crews_;
    const int64_t end = t_.tiles * (crew + 1) / crews_;
    const int64_t panel = routines_.panel;
    float* input = workspace + crew * t_.terms * input_term_;
    float* filter =
        crew == 0 ? tensors[2] : workspace + partials_ + (crew - 1) * out_ * in_ * kTaps;
    for (int64_t first = begin; first < end; first += chunk_) {
      const Chunk chunk{first, std::min(chunk_, end - first), first == begin, first + chunk_ >= end,
                        input};
      ParallelFor(members_, chunk.count, [&](int, int64_t from, int64_t to) {
        for (int64_t i = from; i < to; ++i) {
          t_.transforms.spread_input(t_.Inputs(first + i, tensors[0], workspace + zeros_).data(),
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

std::shared_ptr<LibraryCall> PrepareFilterGradient(const Team& team, const Tiling& tiling) {
  return std::make_shared<FilterGradient>(team, tiling);
}

}  // namespace lockstep::runtime::dense::winograd
