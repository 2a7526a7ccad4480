// Streams, events and stream capture, on top of the queues.
//
// A capture is a list of tasks and waits, each in the lane of the stream that it came from.
// Launching its graph pushes them on fresh queues, one a lane, which race like any others.

#ifndef TESTS_CUDA_DOUBLES_STREAMS_H_
#define TESTS_CUDA_DOUBLES_STREAMS_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "tests/cuda/doubles/machine.h"
#include "tests/cuda/doubles/queues.h"

namespace lockstep::doubles {

// Pushes work on a queue: at once, or at each launch of a graph.
using Task = std::function<void(Queue&)>;

struct Stream : Object {
  static constexpr std::string_view kName = "stream";

  std::shared_ptr<Queue> queue;
  std::shared_ptr<Capture> capture;
  int lane = 0;
};

// For each lane of a capture, the last of its nodes that comes before some point.
using Frontier = std::map<int, size_t>;

struct Node {
  int lane;
  Task task;
  Frontier after;
};

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  std::vector<std::shared_ptr<Stream>> lanes;  // the first began it
  std::vector<Frontier> frontiers;             // at the end of each lane
  std::vector<Node> nodes;
  bool invalidated = false;
};

struct Event : Object {
  static constexpr std::string_view kName = "event";

  Mark mark;
  std::optional<std::weak_ptr<Capture>> capture;  // if it was last recorded in one
  Frontier frontier;
};

struct Graph : Object {
  static constexpr std::string_view kName = "graph";

  std::vector<Node> nodes;
};

// A stream of the current context, which must be healthy.
std::shared_ptr<Stream> GetStream(CUstream handle);

void Submit(Stream& stream, Task task);

// For work that never waits for another rank.
void Enqueue(Stream& stream, std::function<void()> work);

void Record(Event& event, Stream& stream);
void WaitFor(const Event& event, const std::shared_ptr<Stream>& stream);

// What the host waits for when it synchronises with, or queries, the stream or the event.
Mark HostMark(Stream& stream);
Mark HostMark(const Event& event);

// Refuses a call that a capture under way prohibits, and invalidates that capture.
void ForbidDuringCapture();

void BeginCapture(const std::shared_ptr<Stream>& stream, CUstreamCaptureMode mode);
std::vector<Node> EndCapture(Stream& stream);

// Returns the end of the launch, which also waits for `previous`.
Mark Launch(const std::vector<Node>& nodes, Stream& stream, const Mark& previous);

}  // namespace lockstep::doubles

#endif  // TESTS_CUDA_DOUBLES_STREAMS_H_
