// Ops that pick elements by the values of another tensor; see indexing.td.
//
// Indices are int64. One that is out of range, or negative, is no error here: it reads 0 and
// writes nothing. Pass the user's indices through `checked` first.

#ifndef OPS_INDEXING_H_
#define OPS_INDEXING_H_

#include <optional>

#include "ops/core/builder.h"

namespace lockstep {

void addIndexingOps(GraphDialect& dialect);

// Replaces `axis` of `x` by the axes of `index`, apart from the first `batch`, which both share.
Tensor gather(const Tensor& x, const Tensor& index, int64_t axis, int64_t batch = 0);
// `updates` has the shape that gather(base, index, axis, batch) would. Without a reduction they
// replace what is there, and the last one wins.
Tensor scatter(const Tensor& base, const Tensor& index, const Tensor& updates, int64_t axis,
               int64_t batch, std::optional<Reduction> reduction);

// The same for an index of x's own shape apart from `axis`, as in torch.take_along_dim.
Tensor gatherAlong(const Tensor& x, const Tensor& index, int64_t axis);
Tensor scatterAlong(const Tensor& base, const Tensor& index, const Tensor& updates, int64_t axis,
                    std::optional<Reduction> reduction);

// The number of true elements in a boolean vector, as a new symbol. It may be 0.
Size countTrue(const Tensor& mask, llvm::StringRef symbol);
// The rows of `x` where `mask` is true. `count` is countTrue of that very mask. The rows stay on
// their ranks.
Tensor compress(const Tensor& x, const Tensor& mask, const Size& count);
// The rows of `x`, as many as countTrue of the mask, where `mask` is true, and zeros elsewhere.
Tensor spread(const Tensor& x, const Tensor& mask);

}  // namespace lockstep

#endif  // OPS_INDEXING_H_
