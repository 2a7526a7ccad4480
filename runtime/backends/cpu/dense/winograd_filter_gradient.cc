#include <array>
#include <numeric>
#include "runtime/backends/cpu/dense/division.h"
#include "runtime/backends/cpu/dense/gemm.h"
#include "runtime/backends/cpu/dense/partials.h"
#include "runtime/backends/cpu/dense/winograd.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense::winograd {
namespace {
// Each term of the filter is a sum over the tiles, which are spread a chunk at a time. Each crew
// of threads sums a share of the tiles. Its members spread the input together, and divide the
// filter into bands of the output's channels and slices of the input's, so no thread reads
// another's sums. With many tiles each thread is a crew of its own, and with few all are one crew.
class FilterGradient final : public Call {
 public:
  FilterGradient(const Team& team, const Tiling& tiling)
      : routines_(team.routines),
        gemm_(routines_),
        t_(tiling),
        threads_(team.threads),
        in_(t_.from[3]),
        out_(t_.to[3]) {
    Reserve(crews_ * t_.terms * input_term_);
    gradients_ = Reserve(crews_ * members_ * t_.terms * gradient_term_);
    sums_ = Reserve(crews_ * members_ * KeptSlabs() * t_.terms * sum_term_);
    partials_ = Reserve((crews_ - 1) * out_ * in_ * kTaps);
    zeros_ = Reserve(std::max(in_, out_));
  }

  [[nodiscard]] std::string_view algorithm() const override { return "Winograd"; }

 private:
  static constexpr int64_t kChunk = 256;
  static constexpr int64_t kSlab = 48;  // of output channels

  struct Chunk {
    int64_t first, count;  // of tiles; a crew's last chunk may have none
    bool opens, closes;
    float* input;  // spread
  };

  // Into slices, bands and crews.
  [[nodiscard]] Division Divide() const {
    // In multiplications: spreading a value, reading one that another thread spread, and turning a
    // sum into the filter or into a partial one.
    constexpr int64_t kSpread = 24, kShare = 8, kGather = 16, kGatherPartial = 24;
    return Cheapest(threads_, {columns_.units(), rows_.units(), t_.tiles},
                    [&](int64_t slices, int64_t bands, int64_t crews) {
                      const int64_t rows = rows_.Longest(bands);
                      const int64_t columns = columns_.Longest(slices);
                      const int64_t members = slices * bands;
                      const int64_t tile = rows * columns + kSpread * (rows + in_ / members) +
                                           (members > 1 ? kShare * columns : 0);
                      return tiles_.Longest(crews) * tile +
                             (crews > 1 ? kGatherPartial : kGather) * rows * columns;
                    });
  }

  // If one chunk holds all the tiles, a slab's sums need not outlive it.
  [[nodiscard]] int64_t KeptSlabs() const { return chunk_ == share_ ? 1 : slabs_; }

  void Gather(const float* sums, int64_t rows, int64_t columns, float* filter) const {
    constexpr int64_t kRun = 128;
    alignas(64) std::array<float, kTaps * kRun> taps;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t c = 0; c < columns; c += kRun) {
        const int64_t count = std::min(kRun, columns - c);
        t_.transforms.gather_filter(sums + row * columns + c, sum_term_, count, taps.data(), kRun);
        routines_.transpose(taps.data(), kRun, kTaps, count, filter + (row * in_ + c) * kTaps,
                            kTaps);
      }
    }
  }

  // The one that begins `done` tiles into the crew's share.
  [[nodiscard]] Chunk ChunkOf(int64_t crew, int64_t done, float* workspace) const {
    const auto [first, count] = tiles_.PartOf(crew, crews_);
    return {first + done, std::min(chunk_, count - done), done == 0, done + chunk_ >= count,
            workspace + crew * t_.terms * input_term_};
  }

  void Spread(const Chunk& chunk, int64_t tile, const float* input, const float* zeros) const {
    const int64_t panel = routines_.panel;
    t_.transforms.spread_input(t_.Inputs(chunk.first + tile, input, zeros).data(), in_,
                               chunk.input + tile * panel, input_term_, panel, chunk_ * panel);
  }

  // `seat` numbers the members of all crews.
  void AddChunk(int64_t seat, int64_t done, std::span<float* const> tensors,
                float* workspace) const {
    const auto [crew, member] = std::div(seat, members_);
    const Chunk chunk = ChunkOf(crew, done, workspace);
    if (chunk.count == 0) return;
    const float* gradient = tensors[1];
    float* filter =
        crew == 0 ? tensors[2] : workspace + partials_ + (crew - 1) * out_ * in_ * kTaps;
    const auto [column, columns] = columns_.PartOf(member % slices_, slices_);
    const auto [begin, height] = rows_.PartOf(member / slices_, bands_);
    const int64_t end = begin + height;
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
                       Packed{chunk.input + term * input_term_ + column * chunk_, chunk_},
                       {rows, columns, chunk.count},
                       {sums + term * sum_term_, columns, !chunk.opens});
      }
      if (chunk.closes) Gather(sums, rows, columns, filter + (row * in_ + column) * kTaps);
    }
  }

  // A crew of one need not wait for anyone.
  void SumAlone(int64_t crew, std::span<float* const> tensors, float* workspace) const {
    for (int64_t done = 0; done < share_; done += chunk_) {
      const Chunk chunk = ChunkOf(crew, done, workspace);
      for (int64_t i = 0; i < chunk.count; ++i) Spread(chunk, i, tensors[0], workspace + zeros_);
      AddChunk(crew, done, tensors, workspace);
    }
  }

  void SumTogether(std::span<float* const> tensors, float* workspace) const {
    for (int64_t done = 0; done < share_; done += chunk_) {
      const int64_t most = std::min(chunk_, share_ - done);
      ForEach(threads_, crews_ * most, [&](int, int64_t item) {
        const auto [crew, i] = std::div(item, most);
        const Chunk chunk = ChunkOf(crew, done, workspace);
        if (i < chunk.count) Spread(chunk, i, tensors[0], workspace + zeros_);
      });
      ForEach(threads_, crews_ * members_,
              [&](int, int64_t seat) { AddChunk(seat, done, tensors, workspace); });
    }
  }

  void Compute(std::span<float* const> tensors, float* workspace) const override {
    std::fill_n(workspace + zeros_, std::max(in_, out_), 0.0F);
    if (members_ > 1) {
      SumTogether(tensors, workspace);
    } else {
      ForEach(threads_, crews_, [&](int, int64_t crew) { SumAlone(crew, tensors, workspace); });
    }
    AddPartials(threads_, workspace + partials_, crews_ - 1, out_ * in_ * kTaps, tensors[2]);
  }

  const Routines& routines_;
  const Gemm gemm_;
  const Tiling t_;
  const int threads_;
  const int64_t in_, out_;
  const Axis tiles_{t_.tiles}, rows_{out_, kLine}, columns_{in_, std::lcm(routines_.panel, kLine)};
  const Division parts_ = Divide();
  const int64_t slices_ = parts_[0], bands_ = parts_[1], crews_ = parts_[2];
  const int64_t members_ = slices_ * bands_;
  const int64_t share_ = tiles_.Longest(crews_);
  const int64_t chunk_ = Piece(share_, crews_ > 1 && members_ == 1 ? kChunk / 2 : kChunk, 1);
  const int64_t slabs_ = CeilDiv(rows_.Longest(bands_), kSlab);
  const int64_t input_term_ = OddLines(gemm_.PackedFloats(chunk_, in_)),
                gradient_term_ = OddLines(chunk_ * kSlab),
                sum_term_ = OddLines(kSlab * columns_.Longest(slices_));
  int64_t gradients_ = 0, sums_ = 0, partials_ = 0, zeros_ = 0;
};

}  // namespace

std::shared_ptr<LibraryCall> PrepareFilterGradient(const Team& team, const Tiling& tiling) {
  return std::make_shared<FilterGradient>(team, tiling);
}

}  // namespace lockstep::runtime::dense::winograd
