#include "runtime/distributed/collectives/process_bridge.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/base/rounding.h"
#include "runtime/base/status.h"
#include "runtime/distributed/collectives/blocks.h"
#include "runtime/distributed/collectives/reduce.h"

namespace lockstep::runtime {
namespace {

// Buffers and slices start at multiples of the widest element.
constexpr int64_t kAlignment = 8;

// A small allreduce among few processes saves the second exchange: each combines everything.
constexpr int64_t kSmallBytes = int64_t{16} << 10;
constexpr int kFewProcesses = 3;

// A window has this much for each process, which bounds the memory that the job needs.
constexpr int64_t kSliceBytes = int64_t{512} << 10;

int64_t Sum(std::span<const int64_t> values) { return std::reduce(values.begin(), values.end()); }

// The start of each of `count` equal parts.
std::vector<std::byte*> Parts(std::span<std::byte> whole, int64_t count) {
  std::vector<std::byte*> parts(count);
  for (int64_t i = 0; i < count; ++i) parts[i] = whole.data() + i * (std::ssize(whole) / count);
  return parts;
}

// One allreduce. Its ranges are in the buffers laid end to end.
class Reduction {
 public:
  Reduction(Channel& channel, std::span<const int64_t> ranks, Posted<ReducedBuffers> buffers)
      : channel_(channel), ranks_(ranks), buffers_(buffers) {
    for (const ReducedBuffer& buffer : *buffers[0]) {
      starts_.push_back(starts_.back() + RoundUp(buffer.bytes, kAlignment));
    }
  }

  absl::Status Run() {
    const int64_t total = starts_.back();
    if (total <= kSmallBytes && channel_.size() <= kFewProcesses) return RunAtOnce({0, total});
    const int64_t window = channel_.size() * kSliceBytes;
    for (int64_t start = 0; start < total; start += window) {
      LOCKSTEP_RETURN_IF_ERROR(RunWindow({start, std::min(window, total - start)}));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status RunAtOnce(ByteRange all) {
    LOCKSTEP_RETURN_IF_ERROR(Load(all, std::array{all.bytes}));
    std::vector<int64_t> sizes(ranks_.begin(), ranks_.end());
    for (int64_t& size : sizes) size *= all.bytes;
    LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> copies, channel_.AllGather(sizes));
    LOCKSTEP_ASSIGN_OR_RETURN(const std::byte* result, Combine(all, copies));
    Store(all, result);
    return absl::OkStatus();
  }

  absl::Status RunWindow(ByteRange window) {
    const std::vector<int64_t> slices = EvenPieces(window.bytes, 1, kAlignment, channel_.size());
    const ByteRange own{window.offset + Sum(std::span(slices).first(channel_.place())),
                        slices[channel_.place()]};
    LOCKSTEP_RETURN_IF_ERROR(Load(window, slices));
    LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> copies, channel_.AllToAll(ranks_, slices));
    LOCKSTEP_RETURN_IF_ERROR(Combine(own, copies).status());
    LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> result, channel_.AllGather(slices));
    Store(window, result.data());
    return absl::OkStatus();
  }

  // Fills the channel's outgoing room with each slice of the range in turn, from every rank here.
  absl::Status Load(ByteRange range, std::span<const int64_t> slices) {
    LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> outgoing,
                              channel_.Outgoing(std::ssize(buffers_) * range.bytes));
    std::byte* next = outgoing.data();
    int64_t offset = range.offset;
    for (const int64_t bytes : slices) {
      for (const ReducedBuffers* buffers : buffers_) {
        ForEachPiece({offset, bytes}, [&](size_t index, ByteRange piece, int64_t at) {
          std::copy_n((*buffers)[index].data + piece.offset, piece.bytes, next + at);
        });
        next += bytes;
      }
      offset += bytes;
    }
    return absl::OkStatus();
  }

  // Combines every rank's copy of the range, at the start of the channel's outgoing room.
  absl::StatusOr<std::byte*> Combine(ByteRange range, std::span<std::byte> all) {
    LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> result, channel_.Outgoing(range.bytes));
    const std::vector<std::byte*> copies = Parts(all, Sum(ranks_));
    ForEachPiece(range, [&](size_t index, ByteRange piece, int64_t at) {
      const ReducedBuffer& buffer = (*buffers_[0])[index];
      ReduceCopies(copies, std::array{result.data()}, at, at + piece.bytes, buffer.dtype,
                   buffer.reduction);
    });
    return result.data();
  }

  void Store(ByteRange range, const std::byte* result) const {
    for (const ReducedBuffers* buffers : buffers_) {
      ForEachPiece(range, [&](size_t index, ByteRange piece, int64_t at) {
        std::copy_n(result + at, piece.bytes, (*buffers)[index].data + piece.offset);
      });
    }
  }

  // Calls visit(a buffer's index, its bytes that lie in the range, how far into the range they
  // are).
  template <typename Visit>
  void ForEachPiece(ByteRange range, const Visit& visit) const {
    const int64_t range_end = range.offset + range.bytes;
    for (size_t index = std::ranges::upper_bound(starts_, range.offset) - starts_.begin() - 1;
         starts_[index] < range_end; ++index) {
      const int64_t begin = std::max(range.offset, starts_[index]);
      const int64_t end = std::min(range_end, starts_[index] + (*buffers_[0])[index].bytes);
      if (begin < end) visit(index, {begin - starts_[index], end - begin}, begin - range.offset);
    }
  }

  Channel& channel_;
  std::span<const int64_t> ranks_;
  Posted<ReducedBuffers> buffers_;
  std::vector<int64_t> starts_{0};  // and then the end
};

}  // namespace

ProcessBridge::ProcessBridge(Channel& channel, const std::vector<int>& ranks)
    : channel_(channel), ranks_(ranks.begin(), ranks.end()) {
  for (const int count : ranks) firsts_.push_back(firsts_.back() + count);
}

absl::Status ProcessBridge::Run(Posted<Collective> collectives) {
  return VisitAlike(collectives, [&](auto buffers) { return Carry(buffers); });
}

absl::Status ProcessBridge::Carry(Posted<ReducedBuffers> buffers) {
  return Reduction(channel_, ranks_, buffers).Run();
}

std::vector<int64_t> ProcessBridge::SumByProcess(const std::vector<int64_t>& by_rank) const {
  std::vector<int64_t> sums(channel_.size());
  for (int process = 0; process < channel_.size(); ++process) {
    sums[process] = Sum(std::span(by_rank).subspan(firsts_[process], ranks_[process]));
  }
  return sums;
}

template <typename Buffer>
absl::StatusOr<std::vector<int64_t>> ProcessBridge::Pieces(Posted<Buffer> buffers, int64_t bytes) {
  const int64_t outer = buffers[0]->outer;
  int64_t own = 0;
  for (const Buffer* buffer : buffers) own += buffer->piece;
  std::vector<int64_t> pieces;
  if (buffers[0]->unit != 0) {
    pieces = SumByProcess(EvenPieces(bytes, outer, buffers[0]->unit, firsts_.back()));
  } else {
    LOCKSTEP_ASSIGN_OR_RETURN(const auto shapes, channel_.ShareWords(std::array{outer, own}));
    for (const std::vector<int64_t>& shape : shapes) {
      if (shape[0] != outer) return SizesDiffer();
      pieces.push_back(shape[1]);
    }
  }
  if (outer > 0 && pieces[channel_.place()] != own) return SizesDiffer();
  return pieces;
}

absl::Status ProcessBridge::Carry(Posted<GatheredBuffer> buffers) {
  const int64_t outer = buffers[0]->outer;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto pieces, Pieces(buffers, std::ssize(buffers[0]->to)));
  std::vector<int64_t> sizes = pieces;
  for (int64_t& size : sizes) size *= outer;

  // The ranks' pieces are joined here, and then the processes' in the same way.
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> own,
                            channel_.Outgoing(sizes[channel_.place()]));
  Strided to{0, pieces[channel_.place()]};
  for (const GatheredBuffer* buffer : buffers) {
    if (Sum(sizes) > std::ssize(buffer->to)) return SizesDiffer();
    CopyBlock({outer, buffer->piece, {0, buffer->piece}, to}, buffer->from, own.data());
    to.offset += buffer->piece;
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> all, channel_.AllGather(sizes));
  for (const GatheredBuffer* buffer : buffers) {
    int64_t column = 0;
    const int64_t row_bytes = Sum(pieces);
    for (const int64_t piece : pieces) {
      CopyBlock({outer, piece, {outer * column, piece}, {column, row_bytes}}, all.data(),
                buffer->to.data());
      column += piece;
    }
  }
  return absl::OkStatus();
}

absl::Status ProcessBridge::Carry(Posted<ScatteredBuffer> buffers) {
  const int64_t outer = buffers[0]->outer;
  const int64_t bytes = buffers[0]->from.bytes;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto pieces, Pieces(buffers, bytes));
  const int64_t row_bytes = Sum(pieces);
  if (outer * row_bytes != bytes) return SizesDiffer();

  // Each process is sent its columns of every rank here.
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> outgoing,
                            channel_.Outgoing(std::ssize(buffers) * bytes));
  std::vector<int64_t> sizes;
  int64_t next = 0;
  int64_t column = 0;
  for (const int64_t piece : pieces) {
    for (const ScatteredBuffer* buffer : buffers) {
      CopyBlock({outer, piece, {column, row_bytes}, {next, piece}}, buffer->from.data,
                outgoing.data());
      next += outer * piece;
    }
    sizes.push_back(outer * piece);
    column += piece;
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> all, channel_.AllToAll(ranks_, sizes));

  int64_t offset = 0;
  for (const ScatteredBuffer* buffer : buffers) {
    ReducePiece(Parts(all, firsts_.back()), pieces[channel_.place()], offset, *buffer);
    offset += buffer->piece;
  }
  return absl::OkStatus();
}

template <typename Buffer, typename Visit>
void ProcessBridge::ForEachBlock(const Buffer& buffer, int from, int to, const Visit& visit) const {
  for (int sender = firsts_[from]; sender < firsts_[from + 1]; ++sender) {
    for (int receiver = firsts_[to]; receiver < firsts_[to + 1]; ++receiver) {
      visit(sender, receiver, BlockOf(buffer, sender, receiver, firsts_.back()));
    }
  }
}

template <typename Buffer, typename Exchange>
absl::Status ProcessBridge::MoveBlocks(Posted<Buffer> buffers, const Exchange& exchange) {
  const Buffer& shape = *buffers[0];
  const int own = channel_.place();
  std::vector<ByteRange> to(channel_.size());
  std::vector<int64_t> from(channel_.size());
  int64_t sent = 0;
  for (int peer = 0; peer < channel_.size(); ++peer) {
    to[peer].offset = sent;
    ForEachBlock(shape, own, peer, [&](int, int, const Block& block) { sent += block.bytes(); });
    to[peer].bytes = sent - to[peer].offset;
    ForEachBlock(shape, peer, own,
                 [&](int, int, const Block& block) { from[peer] += block.bytes(); });
  }

  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> outgoing, channel_.Outgoing(sent));
  std::byte* next = outgoing.data();
  for (int peer = 0; peer < channel_.size(); ++peer) {
    ForEachBlock(shape, own, peer, [&](int sender, int, const Block& block) {
      CopyBlock(block.Packing(), buffers[sender - first_rank()]->from, next);
      next += block.bytes();
    });
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> incoming, exchange(to, from));
  next = incoming.data();
  for (int peer = 0; peer < channel_.size(); ++peer) {
    ForEachBlock(shape, peer, own, [&](int, int receiver, const Block& block) {
      CopyBlock(block.Unpacking(), next, buffers[receiver - first_rank()]->to);
      next += block.bytes();
    });
  }
  return absl::OkStatus();
}

// Only the processes whose windows and shares meet talk to each other.
absl::Status ProcessBridge::Carry(Posted<HaloBuffer> buffers) {
  for (int rank = 0; rank < own_ranks(); ++rank) {
    const HaloBuffer& halo = *buffers[rank];
    std::fill_n(halo.to, BytesToZero(halo, first_rank() + rank), std::byte{0});
  }
  return MoveBlocks(buffers,
                    [&](const auto& to, const auto& from) { return channel_.Exchange(to, from); });
}

absl::Status ProcessBridge::Carry(Posted<AllToAllBuffer> buffers) {
  const AllToAllBuffer& shape = *buffers[0];
  std::vector<int64_t> widths = SumByProcess(EvenPieces(shape.columns, 1, 1, firsts_.back()));
  for (int64_t& width : widths) width *= shape.unit;
  const std::vector<int64_t> rows = SumByProcess(EvenPieces(shape.rows, 1, 1, firsts_.back()));
  return MoveBlocks(buffers,
                    [&](const auto&, const auto&) { return channel_.AllToAll(widths, rows); });
}

}  // namespace lockstep::runtime
