// Scaled dot-product attention; see attention.td.

#ifndef OPS_ATTENTION_H_
#define OPS_ATTENTION_H_

#include "ops/pointwise.h"

namespace lockstep {

void addAttentionOps(GraphDialect& dialect);

// The softmax that multiplies the values, for tensors of any rank. A boolean mask says which pairs
// count, and any other is added. It may be null.
Tensor attentionWeights(const Tensor& query, const Tensor& key, const Operand& scale, bool causal,
                        const Tensor& mask);

// What decides the weights of an ls.fused_attention, besides its scores. What it lacks is null.
template <typename T>
struct AttentionMasks {
  T bias, spans, querySegments, keySegments, streams;
  bool causal = false;
  double dropout = 0;
};
// Of either op.
AttentionMasks<mlir::Value> masksOf(mlir::Operation* op);

// In float32, adding a score to a bias this low changes nothing, and its key gets no weight beside
// one with less than half of it.
inline constexpr double kExcludedScore = -1e30;

inline constexpr int64_t kWidestHead = 256;

// On [batch, heads, places, width], with fixed widths up to kWidestHead.
struct Attended {
  Tensor result, statistics;
};
Attended fusedAttention(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                        const AttentionMasks<Tensor>& masks);

}  // namespace lockstep

#endif  // OPS_ATTENTION_H_
