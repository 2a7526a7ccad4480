// When work runs: as late, and as far out of order, as CUDA allows.
//
// Nothing runs until the host waits. Then some of that GPU's queues, drawn by the seed, race as far
// ahead as their own waits let them, and after that comes only what the host's wait depends on. So
// work that lacks an event runs before its input is there, or after its input was overwritten.

#ifndef TESTS_CUDA_DOUBLES_QUEUES_H_
#define TESTS_CUDA_DOUBLES_QUEUES_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <variant>

#include "tests/cuda/doubles/machine.h"

namespace lockstep::doubles {

// The moment when a queue has finished its first `count` entries. With no queue it has passed.
struct Mark {
  [[nodiscard]] bool passed() const;

  std::shared_ptr<Queue> queue;
  uint64_t count = 0;
};

// Returns false if it needs another rank first, and is then tried again. If it throws, its GPU has
// met an illegal address.
using Work = std::function<bool()>;

struct Queue : std::enable_shared_from_this<Queue> {
  explicit Queue(Gpu& gpu) : gpu(gpu) {}

  // A mark holds back what follows it.
  void Push(std::variant<Mark, Work> entry);
  Mark End() { return {shared_from_this(), done + entries.size()}; }

  Gpu& gpu;
  std::deque<std::variant<Mark, Work>> entries;
  uint64_t done = 0;
  uint64_t asked = 0;  // the furthest count that a query was told is not ready
  bool running = false;
};

// Runs what the mark depends on, as far as that goes without waiting. True if it has passed.
bool Advance(const Mark& mark);

// A host wait. It gives up the machine's lock while other ranks are behind.
void Await(const Mark& mark);
void AwaitAll(Gpu& gpu);

// A query. The first about a mark runs nothing; asking again runs what it can.
bool Poll(const Mark& mark);

}  // namespace lockstep::doubles

#endif  // TESTS_CUDA_DOUBLES_QUEUES_H_
