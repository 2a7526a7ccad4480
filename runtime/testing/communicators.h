// Checks that any communicator must pass. Every rank of the mesh runs them together, with one seed.

#ifndef RUNTIME_TESTING_COMMUNICATORS_H_
#define RUNTIME_TESTING_COMMUNICATORS_H_

#include <deque>
#include <vector>

#include "runtime/distributed/collectives/communicator.h"

namespace lockstep::runtime {

// One rank's tensors, in the host's memory unless a subclass puts them elsewhere.
class TestMemory {
 public:
  virtual ~TestMemory() = default;

  virtual std::byte* Put(const std::vector<float>& values);
  virtual std::vector<float> Get(const std::byte* from, int64_t count);

 private:
  std::deque<std::vector<float>> tensors_;
};

struct RankUnderTest {
  Communicator& communicator;
  MeshPlace place;
  TestMemory& memory;
};

// Runs each collective along each axis with random sizes, uneven and empty ones among them, and
// compares the results with their definitions. The innermost axis has up to `width` elements.
void CheckCollectives(const RankUnderTest& rank, int seed, int width = 3);

// Has every stage send on both lanes to every other before any receives, and then receive in
// another order.
void CheckLanes(const RankUnderTest& rank, int width = 3);

}  // namespace lockstep::runtime

#endif  // RUNTIME_TESTING_COMMUNICATORS_H_
