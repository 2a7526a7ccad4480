// One of NCCL's calls: what a rank sends, and what it makes of what all ranks sent.

#ifndef TESTS_CUDA_DOUBLES_COLLECTIVE_H_
#define TESTS_CUDA_DOUBLES_COLLECTIVE_H_

#include <nccl.h>
#include <span>
#include <string>
#include "runtime/plan/dtype.h"
#include "tests/cuda/doubles/machine.h"

namespace lockstep::doubles {

struct Collective {
  enum class Kind : uint8_t { kAllReduce, kAllGather, kReduceScatter, kBroadcast, kReduce };

  // What must be the same on every rank.
  [[nodiscard]] std::string Signature() const;
  [[nodiscard]] size_t BytesSent(int sender) const;
  [[nodiscard]] size_t BytesReceived() const;
  // Refuses buffers that are out of bounds, or that overlap in another way than NCCL's "in place".
  void Check(const Gpu& gpu) const;
  void Receive(const Gpu& gpu, std::span<const std::string_view> sent) const;

  Kind kind;
  const void* from;
  void* to;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int root = 0;
  int rank = 0, ranks = 0;
};

}  // namespace lockstep::doubles

#endif  // TESTS_CUDA_DOUBLES_COLLECTIVE_H_
