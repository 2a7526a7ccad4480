#include "runtime/distributed/collectives/process_bridge.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/base/status.h"
#include "runtime/distributed/collectives/interleave.h"
#include "runtime/distributed/collectives/reduce.h"

namespace lockstep::runtime {
namespace {

// Buffers and slices start at multiples of the widest element.
constexpr int64_t kAlignment = 8;

// Up to this, one exchange fewer saves more time than the extra bytes take.
constexpr int64_t kSmallBytes = int64_t{16} << 10;

// A window has this much for each process, which bounds the memory that the job needs.
constexpr int64_t kSliceBytes = int64_t{512} << 10;

int64_t Aligned(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// One allreduce. Its ranges are in the buffers laid end to end.
class Reduction {
 public:
  Reduction(Job& job, std::span<const int> ranks,
            std::span<const std::span<const ReducedBuffer>> buffers)
      : job_(job), ranks_(ranks), buffers_(buffers) {
    for (const ReducedBuffer& buffer : buffers[0]) {
      starts_.push_back(starts_.back() + Aligned(buffer.bytes));
    }
  }

  absl::Status Run() {
    const int64_t total = starts_.back();
    const int64_t processes = job_.processes();
    if (total <= kSmallBytes) {
      const ByteRange all{0, total};
      LOCKSTEP_ASSIGN_OR_RETURN(const auto result, Combine(std::vector(processes, all)));
      Store(all, result.data());
      return absl::OkStatus();
    }
    for (int64_t start = 0; start < total; start += processes * kSliceBytes) {
      LOCKSTEP_RETURN_IF_ERROR(
          RunWindow({start, std::min(processes * kSliceBytes, total - start)}));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status RunWindow(ByteRange window) {
    const int processes = job_.processes();
    const int64_t each = Aligned((window.bytes + processes - 1) / processes);
    std::vector<ByteRange> slices(processes);
    std::vector<int64_t> lengths(processes);
    for (int process = 0; process < processes; ++process) {
      const int64_t offset = std::min(window.bytes, process * each);
      lengths[process] = std::min(each, window.bytes - offset);
      slices[process] = {window.offset + offset, lengths[process]};
    }
    LOCKSTEP_ASSIGN_OR_RETURN(const auto own, Combine(slices));
    LOCKSTEP_ASSIGN_OR_RETURN(
        const auto result,
        job_.Exchange(std::vector(processes, ByteRange{0, std::ssize(own)}), lengths));
    Store(window, result.data());
    return absl::OkStatus();
  }

  // Sends each process its slice of every rank here. Returns this process's slice, combined over
  // the whole job, at the start of the job's outgoing room.
  absl::StatusOr<std::span<std::byte>> Combine(std::span<const ByteRange> slices) {
    const ByteRange own = slices[job_.process()];
    std::vector<ByteRange> to(slices.size());
    std::vector<int64_t> from(slices.size());
    int64_t sent = 0;
    int64_t ranks = 0;
    for (size_t process = 0; process < slices.size(); ++process) {
      to[process] = {sent, std::ssize(buffers_) * slices[process].bytes};
      sent += to[process].bytes;
      from[process] = ranks_[process] * own.bytes;
      ranks += ranks_[process];
    }
    LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> outgoing, job_.Outgoing(sent));
    std::byte* next = outgoing.data();
    for (const ByteRange slice : slices) {
      for (const std::span<const ReducedBuffer> buffers : buffers_) {
        ForEachPiece(slice, [&](size_t index, ByteRange piece, int64_t at) {
          std::copy_n(buffers[index].data + piece.offset, piece.bytes, next + at);
        });
        next += slice.bytes;
      }
    }
    LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> incoming, job_.Exchange(to, from));

    std::vector<std::byte*> copies(ranks);
    for (int64_t rank = 0; rank < ranks; ++rank) copies[rank] = incoming.data() + rank * own.bytes;
    ForEachPiece(own, [&](size_t index, ByteRange piece, int64_t at) {
      const ReducedBuffer& buffer = buffers_[0][index];
      ReduceCopies(copies, std::array{outgoing.data()}, at, at + piece.bytes, buffer.dtype,
                   buffer.reduction);
    });
    return outgoing.first(own.bytes);
  }

  void Store(ByteRange range, const std::byte* result) const {
    for (const std::span<const ReducedBuffer> buffers : buffers_) {
      ForEachPiece(range, [&](size_t index, ByteRange piece, int64_t at) {
        std::copy_n(result + at, piece.bytes, buffers[index].data + piece.offset);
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
      const int64_t end = std::min(range_end, starts_[index] + buffers_[0][index].bytes);
      if (begin < end) visit(index, {begin - starts_[index], end - begin}, begin - range.offset);
    }
  }

  Job& job_;
  std::span<const int> ranks_;
  std::span<const std::span<const ReducedBuffer>> buffers_;  // by rank
  std::vector<int64_t> starts_{0};                           // and then the end
};

}  // namespace

absl::Status ProcessBridge::AllReduce(std::span<const std::span<const ReducedBuffer>> buffers) {
  for (const std::span<const ReducedBuffer> other : buffers) {
    if (!std::ranges::equal(other, buffers[0], {}, &ReducedBuffer::bytes, &ReducedBuffer::bytes)) {
      return SizesDiffer();
    }
  }
  return Reduction(job_, ranks_, buffers).Run();
}

absl::Status ProcessBridge::AllGather(std::span<const GatheredBuffer> buffers) {
  const int64_t outer = buffers[0].outer;
  int64_t piece = 0;
  for (const GatheredBuffer& buffer : buffers) piece += buffer.piece;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto shapes, job_.ShareWords(std::array{outer, piece}));

  // The processes' parts are then joined just as the ranks' are.
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> own, job_.Outgoing(outer * piece));
  LOCKSTEP_RETURN_IF_ERROR(Interleave(buffers, own));
  std::vector<int64_t> from;
  from.reserve(shapes.size());
  for (const std::vector<int64_t>& shape : shapes) from.push_back(shape[0] * shape[1]);
  LOCKSTEP_ASSIGN_OR_RETURN(
      const std::span<std::byte> incoming,
      job_.Exchange(std::vector(shapes.size(), ByteRange{0, outer * piece}), from));

  std::vector<GatheredBuffer> parts;
  parts.reserve(shapes.size());
  const std::byte* next = incoming.data();
  for (const std::vector<int64_t>& shape : shapes) {
    parts.push_back({next, shape[0], shape[1], {}});
    next += shape[0] * shape[1];
  }
  for (const GatheredBuffer& buffer : buffers)
    LOCKSTEP_RETURN_IF_ERROR(Interleave(parts, buffer.to));
  return absl::OkStatus();
}

absl::Status ProcessBridge::ReduceScatter(std::span<const ScatteredBuffer> buffers) {
  const int64_t outer = buffers[0].outer;
  int64_t own = 0;
  for (const ScatteredBuffer& buffer : buffers) own += buffer.piece;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto pieces, job_.ShareWords(std::array{own}));
  int64_t row_bytes = 0;
  for (const std::vector<int64_t>& piece : pieces) row_bytes += piece[0];
  for (const ScatteredBuffer& buffer : buffers) {
    if (buffer.from.bytes != outer * row_bytes) return SizesDiffer();
  }

  // Each process is sent its columns of every rank here.
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> outgoing,
                            job_.Outgoing(std::ssize(buffers) * outer * row_bytes));
  std::vector<ByteRange> to;
  std::vector<int64_t> from;
  std::byte* next = outgoing.data();
  int64_t column = 0;
  for (size_t process = 0; process < pieces.size(); ++process) {
    const int64_t piece = pieces[process][0];
    to.push_back({next - outgoing.data(), std::ssize(buffers) * outer * piece});
    from.push_back(ranks_[process] * outer * own);
    for (const ScatteredBuffer& buffer : buffers) {
      for (int64_t row = 0; row < outer; ++row) {
        next = std::copy_n(buffer.from.data + row * row_bytes + column, piece, next);
      }
    }
    column += piece;
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const std::span<std::byte> incoming, job_.Exchange(to, from));

  std::vector<std::byte*> copies(std::reduce(ranks_.begin(), ranks_.end()));
  for (int64_t rank = 0; rank < std::ssize(copies); ++rank)
    copies[rank] = incoming.data() + rank * outer * own;
  int64_t offset = 0;
  for (const ScatteredBuffer& buffer : buffers) {
    ReducePiece(copies, own, offset, buffer);
    offset += buffer.piece;
  }
  return absl::OkStatus();
}

absl::Status ProcessBridge::Commit() {
  // If another process gave up in this wait, the first might still pass it and start an update that
  // it could not finish. The first one's states are those that get saved.
  if (job_.process() != 0) job_.set_interruptible(false);
  LOCKSTEP_RETURN_IF_ERROR(job_.ShareWords({}).status());
  job_.set_interruptible(false);
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
