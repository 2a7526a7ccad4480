// How one thread waits for another.

#ifndef RUNTIME_BASE_THREADS_H_
#define RUNTIME_BASE_THREADS_H_

#include <atomic>
#include <cstdint>

namespace lockstep::runtime {

// Returns the value of `word` once it differs from `old`. Whoever changes it must notify. With
// `spin` it polls briefly before it sleeps, which pays only if the other thread has its own core.
uint32_t AwaitChange(const std::atomic<uint32_t>& word, uint32_t old, bool spin);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BASE_THREADS_H_
