#include "tests/cuda/doubles/collective.h"
#include <cmath>
#include <cstring>
#include "runtime/plan/elements.h"

namespace lockstep::doubles {
namespace {

using Kind = Collective::Kind;
using plan::DType;

DType DTypeOf(ncclDataType_t type) {
  const std::map<ncclDataType_t, DType> types = {
      {ncclFloat32, DType::F32},   {ncclFloat64, DType::F64}, {ncclFloat16, DType::F16},
      {ncclBfloat16, DType::BF16}, {ncclInt64, DType::I64},   {ncclInt32, DType::I32},
      {ncclInt8, DType::I8},       {ncclUint8, DType::U8}};
  Require(types.contains(type), ncclInvalidArgument, "the doubles lack type ", type);
  return types.at(type);
}

// As in NCCL, each step rounds, and a maximum or minimum drops a NaN.
template <typename T>
T Combine(ncclRedOp_t reduction, T first, T second) {
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  const auto a = static_cast<Wide>(first);
  const auto b = static_cast<Wide>(second);
  if (reduction == ncclSum) return static_cast<T>(a + b);
  if (reduction == ncclProd) return static_cast<T>(a * b);
  return std::isnan(a) || (reduction == ncclMax ? b > a : b < a) ? second : first;
}

}  // namespace

std::string Collective::Signature() const {
  constexpr std::array kNames = {"all-reduce", "all-gather", "reduce-scatter", "broadcast",
                                 "reduce"};
  return Text(kNames[static_cast<size_t>(kind)], " of ", count, " of type ", type, " by ",
              reduction, " at ", root, "; ");
}

size_t Collective::BytesSent(int sender) const {
  if (kind == Kind::kBroadcast && sender != root) return 0;
  return count * runtime::ByteWidth(DTypeOf(type)) * (kind == Kind::kReduceScatter ? ranks : 1);
}

size_t Collective::BytesReceived() const {
  if (kind == Kind::kReduce && rank != root) return 0;
  return count * runtime::ByteWidth(DTypeOf(type)) * (kind == Kind::kAllGather ? ranks : 1);
}

void Collective::Check(const Gpu& gpu) const {
  Require(root >= 0 && root < ranks, ncclInvalidArgument, "there is no rank ", root);
  const std::byte* sent = TheMachine().memory.Access(gpu, from, BytesSent(rank), "what is sent");
  const std::byte* received =
      TheMachine().memory.Access(gpu, to, BytesReceived(), "what is received");
  if (sent == nullptr || received == nullptr || sent + BytesSent(rank) <= received ||
      received + BytesReceived() <= sent)
    return;
  const bool in_place = kind == Kind::kAllGather       ? sent == received + rank * BytesSent(rank)
                        : kind == Kind::kReduceScatter ? received == sent + rank * BytesReceived()
                                                       : sent == received;
  Require(in_place, ncclInvalidArgument, "the buffers overlap, but the call is not in place");
}

void Collective::Receive(const Gpu& gpu, std::span<const std::string_view> sent) const {
  const size_t bytes = BytesReceived();
  std::byte* out = TheMachine().memory.Access(gpu, to, bytes, "what is received");
  if (bytes == 0) return;
  if (kind == Kind::kAllGather || kind == Kind::kBroadcast) {
    for (const std::string_view part : sent)
      out = std::copy_n(reinterpret_cast<const std::byte*>(part.data()), part.size(), out);
    return;
  }
  const size_t first = kind == Kind::kReduceScatter ? rank * bytes : 0;
  std::memcpy(out, sent[0].data() + first, bytes);
  runtime::WithElementType(DTypeOf(type), [&]<typename T>(T value) {
    for (const std::string_view part : sent.subspan(1)) {
      for (size_t i = 0; i < count; ++i) {
        std::memcpy(static_cast<void*>(&value), part.data() + first + i * sizeof(T), sizeof(T));
        T& total = reinterpret_cast<T*>(out)[i];
        total = Combine(reduction, total, value);
      }
    }
  });
}

}  // namespace lockstep::doubles
