#include "runtime/plan/share.h"

#include <algorithm>

#include "runtime/plan/dtype.h"

namespace lockstep::runtime {
namespace {

using plan::MeshAxis;

constexpr int64_t kChunkBytes = int64_t{4} << 20;

}  // namespace

Share::Share(int64_t period, Shard window, Shard run) : run_(run) {
  if (window.bytes == period || run.bytes == 0) return;
  period_ = period;
  window_ = window;
}

int64_t Share::Before(int64_t offset) const {
  const int64_t in_window =
      std::clamp<int64_t>(offset % period_ - window_.offset, 0, window_.bytes);
  return std::clamp<int64_t>(offset / period_ * window_.bytes + in_window - run_.offset, 0,
                             run_.bytes);
}

int64_t Share::OffsetInWhole(int64_t byte) const {
  const int64_t left = run_.offset + byte;
  return left / window_.bytes * period_ + window_.offset + left % window_.bytes;
}

Share Share::Part(int64_t offset, int64_t bytes) const {
  return {period_, window_, {run_.offset + offset, bytes}};
}

Shard Share::Extent() const {
  if (empty()) return {};
  return {OffsetInWhole(0), OffsetInWhole(bytes() - 1) + 1 - OffsetInWhole(0)};
}

Share Share::Within(Shard range) const {
  const int64_t first = Before(range.offset);
  return Part(first, Before(range.offset + range.bytes) - first);
}

bool Share::Contains(const Share& part) const {
  const Shard extent = part.Extent();
  if (Within(extent).bytes() != part.bytes()) return false;
  return extent.bytes == part.bytes() || (period_ == part.period_ && window_ == part.window_);
}

std::vector<Share> Share::Chunks() const {
  std::vector<Share> chunks;
  for (int64_t offset = 0; offset < bytes(); offset += kChunkBytes)
    chunks.push_back(Part(offset, std::min(kChunkBytes, bytes() - offset)));
  return chunks;
}

Share Share::WithWidth(int64_t from, int64_t to) const {
  const auto scaled = [&](Shard range) {
    return Shard{range.offset / from * to, range.bytes / from * to};
  };
  if (!strided()) return Share(scaled(run_));
  return {period_ / from * to, scaled(window_), scaled(run_)};
}

void Share::ForEachRange(absl::FunctionRef<void(Shard)> visit) const {
  for (int64_t done = 0; done < bytes();) {
    const int64_t room = strided() ? window_.bytes - (run_.offset + done) % window_.bytes : bytes();
    const Shard range{OffsetInWhole(done), std::min(room, bytes() - done)};
    visit(range);
    done += range.bytes;
  }
}

int64_t CopyCommon(const Share& from, std::span<const std::byte> source, const Share& to,
                   std::span<std::byte> target) {
  if (from.Contains(to)) {
    std::copy_n(source.data() + from.OffsetOf(to), to.bytes(), target.data());
    return to.bytes();
  }
  int64_t copied = 0;
  to.Within(from.Extent()).ForEachRange([&](Shard wanted) {
    from.Within(wanted).ForEachRange([&](Shard common) {
      std::copy_n(source.data() + from.Before(common.offset), common.bytes,
                  target.data() + to.Before(common.offset));
      copied += common.bytes;
    });
  });
  return copied;
}

bool Division::Suits(int64_t elements) const {
  if (stage < -1 || rows < 0 || inner < 0) return false;
  if (rows == 0 || elements == 0) return true;
  return inner > 0 && elements % rows == 0 && elements / rows % inner == 0;
}

Share ShareOf(int64_t bytes, int64_t width, const Division& division, const MeshPlace& place) {
  if (bytes == 0 || (division.stage >= 0 && division.stage != place.Along(MeshAxis::Pipeline).rank))
    return {};
  int64_t period = bytes;
  Shard window{0, bytes};
  if (division.rows > 0) {
    period = division.rows * division.inner * width;
    window = EvenShard(period, division.inner * width, place.Along(MeshAxis::Tensor));
  }
  const int64_t left = bytes / period * window.bytes;
  const Shard run =
      division.sharded ? EvenShard(left, width, place.Along(MeshAxis::Data)) : Shard{0, left};
  if (period == bytes) return Share({window.offset + run.offset, run.bytes});
  return {period, window, run};
}

Share ShareOf(const plan::State& state, const MeshPlace& place) {
  return ShareOf(BytesOf(state), ByteWidth(state.dtype()), DivisionOf(state), place);
}

bool HoldsFirstCopy(const Division& division, const MeshPlace& place) {
  const auto first = [&](MeshAxis axis) { return place.Along(axis).rank == 0; };
  return first(MeshAxis::Context) && (division.stage >= 0 || first(MeshAxis::Pipeline)) &&
         (division.rows > 0 || first(MeshAxis::Tensor)) &&
         (division.sharded || first(MeshAxis::Data));
}

}  // namespace lockstep::runtime
