// Chooses whether a convolution takes Winograd's method, and with which tiles.

#include "runtime/backends/cpu/dense/winograd.h"

namespace lockstep::runtime::dense {
namespace {

using Kind = plan::ConvolutionKind;
using winograd::Tiling;

// With fewer channels or tiles, the transforms cost more than they save.
constexpr int64_t kLeastChannels = 32;
constexpr int64_t kLeastTiles = 12;

// The input's gradient is a convolution too, with the filter turned over and its channels swapped.
Tiling TilingOf(const ConvolutionShape& s, const Transforms& transforms) {
  if (s.kind == Kind::InputGradient)
    return {transforms, s.output, s.input, {2 - s.padding[0], 2 - s.padding[1]}};
  return {transforms, s.input, s.output, {s.padding[0], s.padding[1]}};
}

int64_t Cost(const Tiling& tiling) {
  constexpr int64_t kFilter = 16;  // Its transform takes as long as so many tiles.
  return tiling.terms * (tiling.tiles + kFilter);
}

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
  const Tiling square = TilingOf(shape, team.routines.square);
  if (square.tiles < kLeastTiles || std::min(square.to[1], square.to[2]) < 2) return nullptr;
  const Tiling tall = TilingOf(shape, team.routines.tall);
  const Tiling& tiling = shape.kind != Kind::Forward && Cost(tall) < Cost(square) ? tall : square;
  if (shape.kind == Kind::FilterGradient) return winograd::PrepareFilterGradient(team, tiling);
  return winograd::PrepareConvolution(team, tiling, shape.kind == Kind::InputGradient);
}

}  // namespace lockstep::runtime::dense
