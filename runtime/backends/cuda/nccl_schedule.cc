#include "runtime/backends/cuda/nccl_schedule.h"

#include <algorithm>
#include <numeric>

#include "runtime/plan/dtype.h"

namespace lockstep::runtime::cuda {
namespace {

// Older releases of NCCL limit the calls in a group.
constexpr size_t kCallsAGroup = 512;

// The driver limits a strided copy's pitch. This is far below the limit, and rows that lie further
// apart are few enough to be copied one by one.
constexpr int64_t kMostPitch = int64_t{16} << 20;

struct Arithmetic {
  ncclDataType_t type;
  ncclRedOp_t operation;
};

absl::StatusOr<Arithmetic> Translate(const ReducedBuffer& buffer) {
  using plan::Reduction;
  constexpr std::array kTypes = {ncclFloat32, ncclFloat64,  ncclFloat16, ncclBfloat16, ncclInt64,
                                 ncclInt32,   ncclNumTypes, ncclInt8,    ncclUint8,    ncclUint8};
  constexpr std::array kOperations = {ncclSum, ncclProd, ncclMax, ncclMin};
  const int64_t width = ByteWidth(buffer.dtype);
  const ncclDataType_t type = !TravelsAsIntegers(buffer) ? kTypes[static_cast<size_t>(buffer.dtype)]
                              : width == 8               ? ncclInt64
                              : width == 4               ? ncclInt32
                                                         : ncclNumTypes;
  if (type == ncclNumTypes)
    return absl::UnimplementedError("NCCL cannot reduce 16-bit elements in this way");
  const bool any = buffer.dtype == plan::DType::Bool && buffer.reduction == Reduction::Sum;
  return Arithmetic{type, any ? ncclMax : kOperations[static_cast<size_t>(buffer.reduction)]};
}

int64_t RowsARound(int64_t row_bytes) {
  return std::max<int64_t>(1, kNcclScratchBytes / row_bytes);
}

bool AreEqual(std::span<const int64_t> pieces) {
  return std::ranges::count(pieces, pieces[0]) == std::ssize(pieces);
}

// Calls visit(rank, block) for each piece that is not empty. The block goes from `rows` rows of the
// whole to the same rows packed rank by rank.
template <typename Visit>
void ForEachPiece(std::span<const int64_t> pieces, int64_t rows, const Visit& visit) {
  const int64_t row_bytes = std::reduce(pieces.begin(), pieces.end());
  int64_t column = 0;
  for (int rank = 0; rank < std::ssize(pieces); column += pieces[rank++]) {
    const int64_t piece = pieces[rank];
    if (piece > 0) visit(rank, Block{rows, piece, {column, row_bytes}, {rows * column, piece}});
  }
}

absl::Status EnqueueCopy(const Gpu& gpu, const BlockCopy& copy, CUstream stream) {
  const Block& block = copy.block;
  const CUdeviceptr from = AddressOf(copy.from) + block.from.offset;
  const CUdeviceptr to = AddressOf(copy.to) + block.to.offset;
  if (block.bytes() == 0 || from == to) return absl::OkStatus();
  if (copy.from == nullptr) {
    LOCKSTEP_CUDA(gpu.driver(), cuMemsetD8Async, to, 0, block.bytes(), stream);
  } else if (block.LiesTogether(block.from) && block.LiesTogether(block.to)) {
    LOCKSTEP_CUDA(gpu.driver(), cuMemcpyDtoDAsync, to, from, block.bytes(), stream);
  } else if (std::max(block.from.pitch, block.to.pitch) > kMostPitch) {
    for (int64_t row = 0; row < block.rows; ++row) {
      LOCKSTEP_RETURN_IF_ERROR(EnqueueCopy(gpu, {block.Rows(row, 1), copy.from, copy.to}, stream));
    }
  } else {
    const auto height = static_cast<size_t>(block.rows);
    const CUDA_MEMCPY3D_PEER strided = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                        .srcDevice = from,
                                        .srcContext = gpu.context(),
                                        .srcPitch = static_cast<size_t>(block.from.pitch),
                                        .srcHeight = height,
                                        .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                        .dstDevice = to,
                                        .dstContext = gpu.context(),
                                        .dstPitch = static_cast<size_t>(block.to.pitch),
                                        .dstHeight = height,
                                        .WidthInBytes = static_cast<size_t>(block.width),
                                        .Height = height,
                                        .Depth = 1};
    LOCKSTEP_CUDA(gpu.driver(), cuMemcpy3DPeerAsync, &strided, stream);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status EnqueueCopies(const Gpu& gpu, std::span<const BlockCopy> copies, CUstream stream) {
  for (const BlockCopy& copy : copies) LOCKSTEP_RETURN_IF_ERROR(EnqueueCopy(gpu, copy, stream));
  return absl::OkStatus();
}

std::vector<BlockCopy> OwnCopies(const HaloBuffer& halo, RankPlace place) {
  return {{{1, BytesToZero(halo, place.rank)}, nullptr, halo.to},
          {BlockOf(halo, place.rank, place.rank, place.ranks), halo.from, halo.to}};
}

bool TravelsAsIntegers(const ReducedBuffer& buffer) {
  return buffer.dtype <= plan::DType::BF16 &&
         (buffer.reduction == plan::Reduction::Max || buffer.reduction == plan::Reduction::Min);
}

absl::StatusOr<NcclSchedule> NcclScheduler::AllReduce(
    std::span<const ReducedBuffer> buffers) const {
  NcclSchedule rounds;
  for (const ReducedBuffer& buffer : buffers) {
    LOCKSTEP_ASSIGN_OR_RETURN(const Arithmetic how, Translate(buffer));
    if (buffer.bytes == 0) continue;
    if (rounds.empty() || rounds.back().calls.size() == kCallsAGroup) rounds.emplace_back();
    rounds.back().calls.emplace_back(std::bind_front(nccl_.ncclAllReduce, buffer.data, buffer.data,
                                                     buffer.bytes / ByteWidth(buffer.dtype),
                                                     how.type, how.operation));
  }
  return rounds;
}

// NCCL's own takes equal pieces. Otherwise each is a broadcast.
NcclSchedule NcclScheduler::AllGather(const GatheredBuffer& buffer,
                                      std::span<const int64_t> pieces) const {
  NcclSchedule rounds;
  const int64_t row_bytes = std::reduce(pieces.begin(), pieces.end());
  for (int64_t row = 0; row_bytes > 0 && row < buffer.outer; row += RowsARound(row_bytes)) {
    const int64_t rows = std::min(RowsARound(row_bytes), buffer.outer - row);
    const std::byte* own = buffer.from + row * buffer.piece;
    std::byte* whole = buffer.to.data() + row * row_bytes;
    std::byte* packed = rows == 1 ? whole : scratch_;
    NcclRound& round = rounds.emplace_back();
    const bool equal = AreEqual(pieces);
    if (equal) {
      round.calls.emplace_back(
          std::bind_front(nccl_.ncclAllGather, own, packed, rows * buffer.piece, ncclUint8));
    }
    ForEachPiece(pieces, rows, [&](int root, const Block& block) {
      if (rows > 1)
        round.after.push_back({{rows, block.width, block.to, block.from}, packed, whole});
      if (equal) return;
      std::byte* to = packed + block.to.offset;
      round.calls.emplace_back(std::bind_front(nccl_.ncclBroadcast, root == place_.rank ? own : to,
                                               to, block.bytes(), ncclUint8, root));
    });
  }
  return rounds;
}

absl::StatusOr<NcclSchedule> NcclScheduler::ReduceScatter(const ScatteredBuffer& buffer,
                                                          std::span<const int64_t> pieces) const {
  LOCKSTEP_ASSIGN_OR_RETURN(const Arithmetic how, Translate(buffer.from));
  NcclSchedule rounds;
  const int64_t width = ByteWidth(buffer.from.dtype);
  const int64_t row_bytes = std::reduce(pieces.begin(), pieces.end());
  for (int64_t row = 0; row_bytes > 0 && row < buffer.outer; row += RowsARound(row_bytes)) {
    const int64_t rows = std::min(RowsARound(row_bytes), buffer.outer - row);
    std::byte* own = buffer.to + row * buffer.piece;
    std::byte* whole = buffer.from.data + row * row_bytes;
    std::byte* packed = rows == 1 ? whole : scratch_;
    NcclRound& round = rounds.emplace_back();
    const bool equal = AreEqual(pieces);
    if (equal) {
      round.calls.emplace_back(std::bind_front(nccl_.ncclReduceScatter, packed, own,
                                               rows * buffer.piece / width, how.type,
                                               how.operation));
    }
    ForEachPiece(pieces, rows, [&](int root, const Block& block) {
      if (rows > 1) round.before.push_back({block, whole, packed});
      if (equal) return;
      std::byte* from = packed + block.to.offset;
      round.calls.emplace_back(
          std::bind_front(nccl_.ncclReduce, from, root == place_.rank ? own : from,
                          block.bytes() / width, how.type, how.operation, root));
    });
  }
  return rounds;
}

template <typename Buffer>
NcclSchedule NcclScheduler::MoveBlocks(const Buffer& buffer, std::vector<BlockCopy> own) const {
  const auto [rank, ranks] = place_;
  int64_t rows = 1;
  std::vector<int64_t> packed_a_row(ranks, 1);
  for (int sender = 0; sender < ranks; ++sender) {
    for (int receiver = 0; receiver < ranks; ++receiver) {
      if (sender == receiver) continue;
      const Block block = BlockOf(buffer, sender, receiver, ranks);
      rows = std::max(rows, block.rows);
      if (!block.LiesTogether(block.from)) packed_a_row[sender] += block.width;
      if (!block.LiesTogether(block.to)) packed_a_row[receiver] += block.width;
    }
  }

  NcclSchedule rounds;
  const int64_t step = RowsARound(std::ranges::max(packed_a_row));
  for (int64_t row = 0; row < rows; row += step) {
    NcclRound& round = rounds.emplace_back();
    round.before = std::exchange(own, {});
    std::byte* room = scratch_;
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer == rank) continue;
      if (const Block out = BlockOf(buffer, rank, peer, ranks).Rows(row, step); out.bytes() > 0) {
        const std::byte* from = buffer.from + out.from.offset;
        if (!out.LiesTogether(out.from)) {
          round.before.push_back({out.Packing(), buffer.from, room});
          from = std::exchange(room, room + out.bytes());
        }
        round.calls.emplace_back(
            std::bind_front(nccl_.ncclSend, from, out.bytes(), ncclUint8, peer));
      }
      if (const Block in = BlockOf(buffer, peer, rank, ranks).Rows(row, step); in.bytes() > 0) {
        std::byte* to = buffer.to + in.to.offset;
        if (!in.LiesTogether(in.to)) {
          round.after.push_back({in.Unpacking(), room, buffer.to});
          to = std::exchange(room, room + in.bytes());
        }
        round.calls.emplace_back(std::bind_front(nccl_.ncclRecv, to, in.bytes(), ncclUint8, peer));
      }
    }
  }
  return rounds;
}

NcclSchedule NcclScheduler::Halo(const HaloBuffer& halo) const {
  return MoveBlocks(halo, OwnCopies(halo, place_));
}

NcclSchedule NcclScheduler::AllToAll(const AllToAllBuffer& buffer) const {
  return MoveBlocks(
      buffer, {{BlockOf(buffer, place_.rank, place_.rank, place_.ranks), buffer.from, buffer.to}});
}

}  // namespace lockstep::runtime::cuda
