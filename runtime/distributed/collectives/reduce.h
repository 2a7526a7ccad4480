// The arithmetic of an allreduce in the host's memory.

#ifndef RUNTIME_DISTRIBUTED_COLLECTIVES_REDUCE_H_
#define RUNTIME_DISTRIBUTED_COLLECTIVES_REDUCE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/distributed/collectives/communicator.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// Combines the elements in bytes [begin, end) of the copies, first to last, and stores the result
// in the same bytes of all the `results`, which may be the copies. 16-bit floats are combined in
// float32 and rounded once. Integers wrap.
void ReduceCopies(std::span<std::byte* const> copies, std::span<std::byte* const> results,
                  int64_t begin, int64_t end, plan::DType dtype, plan::Reduction reduction);

// Each of the copies is [buffer.outer, row_bytes]. Combines their pieces from `offset` in each row
// into buffer.to.
void ReducePiece(std::vector<std::byte*> copies, int64_t row_bytes, int64_t offset,
                 const ScatteredBuffer& buffer);

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_COLLECTIVES_REDUCE_H_
