#include "tests/cuda/doubles/streams.h"

#include <algorithm>

namespace lockstep::doubles {
namespace {

[[noreturn]] void Invalidate(Capture& capture, CUresult code, std::string_view misuse) {
  capture.invalidated = true;
  Refuse(code, misuse);
}

Capture& ValidCapture(const Stream& stream) {
  if (stream.capture->invalidated) Answer(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return *stream.capture;
}

void Join(const std::shared_ptr<Stream>& stream, const std::shared_ptr<Capture>& capture) {
  stream->capture = capture;
  stream->lane = static_cast<int>(capture->lanes.size());
  capture->lanes.push_back(stream);
  capture->frontiers.emplace_back();
}

}  // namespace

std::shared_ptr<Stream> GetStream(CUstream handle) {
  Require(handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD,
          CUDA_ERROR_NOT_SUPPORTED, "the doubles have no default stream");
  HealthyContext();
  return GetOwn<Stream>(handle);
}

void Submit(Stream& stream, Task task) {
  if (stream.capture == nullptr) return task(*stream.queue);
  Capture& capture = ValidCapture(stream);
  Frontier& frontier = capture.frontiers[stream.lane];
  capture.nodes.push_back({stream.lane, std::move(task), frontier});
  frontier[stream.lane] = capture.nodes.size() - 1;
}

void Enqueue(Stream& stream, std::function<void()> work) {
  Submit(stream, [work = std::make_shared<std::function<void()>>(std::move(work))](Queue& queue) {
    queue.Push([work] {
      (*work)();
      return true;
    });
  });
}

void Record(Event& event, Stream& stream) {
  if (stream.capture == nullptr) {
    event.mark = stream.queue->End();
    event.capture.reset();
  } else {
    event.frontier = ValidCapture(stream).frontiers[stream.lane];
    event.capture = stream.capture;
  }
}

void WaitFor(const Event& event, const std::shared_ptr<Stream>& stream) {
  if (!event.capture) {
    if (event.mark.queue == nullptr) return;
    if (stream->capture != nullptr) {
      Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                 "a capturing stream waits for an event from outside the capture");
    }
    return stream->queue->Push(event.mark);
  }
  const std::shared_ptr<Capture> capture = event.capture->lock();
  Require(capture != nullptr, CUDA_ERROR_CAPTURED_EVENT,
          "the event was last recorded in a capture that has ended");
  if (stream->capture == nullptr) Join(stream, capture);
  if (stream->capture != capture) {
    Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, "this would merge two captures");
  }
  Frontier& frontier = ValidCapture(*stream).frontiers[stream->lane];
  for (const auto& [lane, node] : event.frontier) frontier[lane] = std::max(frontier[lane], node);
}

Mark HostMark(Stream& stream) {
  if (stream.capture != nullptr) {
    Invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
               "the host cannot wait for a capturing stream");
  }
  ForbidDuringCapture();
  return stream.queue->End();
}

Mark HostMark(const Event& event) {
  if (event.capture) {
    if (const std::shared_ptr<Capture> capture = event.capture->lock()) capture->invalidated = true;
    Refuse(CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture");
  }
  ForbidDuringCapture();
  return event.mark;
}

void ForbidDuringCapture() {
  for (const std::shared_ptr<Capture>& capture : TheMachine().captures) {
    if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
        (capture->mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL &&
         capture->thread == std::this_thread::get_id())) {
      Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 "this call is not allowed during a capture");
    }
  }
}

void BeginCapture(const std::shared_ptr<Stream>& stream, CUstreamCaptureMode mode) {
  Require(stream->capture == nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
  Join(stream, TheMachine().captures.emplace_back(
                   std::make_shared<Capture>(mode, std::this_thread::get_id())));
}

std::vector<Node> EndCapture(Stream& stream) {
  const std::shared_ptr<Capture> capture = stream.capture;
  Require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
  if (stream.lane != 0) {
    Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "another stream began the capture");
  }
  Require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
              capture->thread == std::this_thread::get_id(),
          CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
  for (const std::shared_ptr<Stream>& lane : capture->lanes) lane->capture = nullptr;
  std::erase(TheMachine().captures, capture);
  if (capture->invalidated) Answer(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  const Frontier& end = capture->frontiers[0];
  for (size_t i = 0; i < capture->nodes.size(); ++i) {
    const auto last = end.find(capture->nodes[i].lane);
    Require(last != end.end() && i <= last->second, CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            "a stream that forked from the capture has not joined it again");
  }
  return std::move(capture->nodes);
}

Mark Launch(const std::vector<Node>& nodes, Stream& stream, const Mark& previous) {
  Require(stream.capture == nullptr, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
          "a graph cannot be launched into a capture");
  stream.queue->Push(previous);
  const Mark start = stream.queue->End();
  std::map<int, std::shared_ptr<Queue>> lanes;
  std::vector<Mark> ends;
  for (const Node& node : nodes) {
    std::shared_ptr<Queue>& queue = lanes[node.lane];
    if (queue == nullptr) {
      queue = std::make_shared<Queue>(*stream.gpu);
      queue->Push(start);
    }
    for (const auto& [lane, earlier] : node.after) {
      if (lane != node.lane) queue->Push(ends[earlier]);
    }
    node.task(*queue);
    ends.push_back(queue->End());
  }
  std::vector<Mark> tails;
  tails.reserve(lanes.size());
  for (const auto& [lane, queue] : lanes) tails.push_back(queue->End());
  std::ranges::shuffle(tails, stream.gpu->random);
  for (const Mark& tail : tails) stream.queue->Push(tail);
  return stream.queue->End();
}

}  // namespace lockstep::doubles
