// Scaled dot-product attention; see attention.td. A mask may be null.

#ifndef OPS_ATTENTION_H_
#define OPS_ATTENTION_H_

#include "ops/pointwise.h"

namespace lockstep {

void addAttentionOps(GraphDialect& dialect);

// The softmax that multiplies the values, for tensors of any rank.
Tensor attentionWeights(const Tensor& query, const Tensor& key, const Operand& scale, bool causal,
                        const Tensor& mask);

// Whether the shapes and types are such as a library takes.
bool suitsLibrary(const Tensor& query, const Tensor& key, const Tensor& value);

// An ls.attention if they are, and otherwise its parts.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                 bool causal, const Tensor& mask);

// The same by ls.fused_attention, for operands that suit the library. No gradient may be needed for
// the mask. With `half`, the mask becomes a bias that is finite in half precision.
Tensor fusedAttention(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                      bool causal, Tensor mask, bool half);

}  // namespace lockstep

#endif  // OPS_ATTENTION_H_
