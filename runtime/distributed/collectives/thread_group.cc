#include "runtime/distributed/collectives/thread_group.h"

#include <algorithm>

#include "runtime/distributed/collectives/blocks.h"
#include "runtime/distributed/collectives/reduce.h"
#include "runtime/distributed/job/transport.h"

namespace lockstep::runtime {
namespace {

constexpr int64_t kCacheLineBytes = 64;

// A buffer smaller than this is reduced whole, by one rank.
constexpr int64_t kSharedReductionBytes = 4096;

// Where a rank's piece lies in a row of all the pieces.
template <typename Buffer>
Strided PieceOf(Posted<Buffer> all, int rank) {
  Strided piece;
  for (int other = 0; other < std::ssize(all); ++other) {
    if (other == rank) piece.offset = piece.pitch;
    piece.pitch += all[other]->piece;
  }
  return piece;
}

template <typename Buffer>
void FetchBlocks(Posted<Buffer> all, int rank) {
  const int ranks = static_cast<int>(all.size());
  for (int sender = 0; sender < ranks; ++sender) {
    CopyBlock(BlockOf(*all[rank], sender, rank, ranks), all[sender]->from, all[rank]->to);
  }
}

absl::Status DoShare(Posted<ReducedBuffers> all, int rank) {
  const int64_t ranks = std::ssize(all);
  std::vector<std::byte*> copies(ranks);
  for (int64_t i = 0; ranks > 1 && i < std::ssize(*all[rank]); ++i) {
    const ReducedBuffer& own = (*all[rank])[i];
    for (int64_t other = 0; other < ranks; ++other) copies[other] = (*all[other])[i].data;
    if (own.bytes >= kSharedReductionBytes) {
      const int64_t share = (own.bytes / ranks / kCacheLineBytes + 1) * kCacheLineBytes;
      ReduceCopies(copies, copies, rank * share, std::min(own.bytes, (rank + 1) * share), own.dtype,
                   own.reduction);
    } else if (i % ranks == rank) {
      ReduceCopies(copies, copies, 0, own.bytes, own.dtype, own.reduction);
    }
  }
  return absl::OkStatus();
}

absl::Status DoShare(Posted<GatheredBuffer> all, int rank) {
  const GatheredBuffer& own = *all[rank];
  Strided to = PieceOf(all, 0);
  if (own.outer * to.pitch > std::ssize(own.to)) return SizesDiffer();
  for (const GatheredBuffer* part : all) {
    CopyBlock({own.outer, part->piece, {0, part->piece}, to}, part->from, own.to.data());
    to.offset += part->piece;
  }
  return absl::OkStatus();
}

absl::Status DoShare(Posted<ScatteredBuffer> all, int rank) {
  const ScatteredBuffer& own = *all[rank];
  const Strided piece = PieceOf(all, rank);
  if (own.outer * piece.pitch != own.from.bytes) return SizesDiffer();
  std::vector<std::byte*> copies;
  copies.reserve(all.size());
  for (const ScatteredBuffer* part : all) copies.push_back(part->from.data);
  ReducePiece(std::move(copies), piece.pitch, piece.offset, own);
  return absl::OkStatus();
}

absl::Status DoShare(Posted<HaloBuffer> all, int rank) {
  std::fill_n(all[rank]->to, BytesToZero(*all[rank], rank), std::byte{0});
  FetchBlocks(all, rank);
  return absl::OkStatus();
}

absl::Status DoShare(Posted<AllToAllBuffer> all, int rank) {
  FetchBlocks(all, rank);
  return absl::OkStatus();
}

}  // namespace

absl::Status ThreadGroup::Run(int rank, const Collective& collective) {
  posted_[rank] = &collective;
  return meeting_.Attend(
      [&] { return VisitAlike(posted_, [&](auto all) { return DoShare(all, rank); }); });
}

}  // namespace lockstep::runtime
