// Runs the threads of one block after another, on the calling thread.
//
// Threads that wait for each other are fibers. The lanes of a warp take turns, each running to its
// next shuffle, until all have come to a barrier or returned; then the next warp has its go.

#ifndef TESTS_CUDA_SIMULATOR_BLOCK_H_
#define TESTS_CUDA_SIMULATOR_BLOCK_H_

#include "absl/status/status.h"
#include "tests/cuda/simulator/entry.h"

namespace lockstep::simulator {

absl::Status RunBlocks(const Entry& entry, uint32_t blocks, const uint64_t* parameter,
                       uint64_t seed);

}  // namespace lockstep::simulator

#endif  // TESTS_CUDA_SIMULATOR_BLOCK_H_
