#include "tests/cuda/doubles/queues.h"

#include <algorithm>
#include <chrono>

namespace lockstep::doubles {
namespace {

bool Run(Gpu& gpu, const Work& work) {
  if (gpu.error != CUDA_SUCCESS) return true;
  try {
    return work();
  } catch (const Failure<CUresult>& failure) {
    if (!failure.misuse.empty()) TheMachine().Report("work on a stream", failure.misuse);
    gpu.error = CUDA_ERROR_ILLEGAL_ADDRESS;
    return true;
  }
}

bool RaceThenAdvance(const Mark& mark) {
  if (mark.passed()) return true;
  Gpu& gpu = mark.queue->gpu;
  std::vector<std::shared_ptr<Queue>> queues = gpu.busy;
  std::ranges::shuffle(queues, gpu.random);
  queues.resize(gpu.random() % (queues.size() + 1));
  for (const std::shared_ptr<Queue>& queue : queues) Advance(queue->End());
  return Advance(mark);
}

void Block(const Mark& mark) {
  Machine& machine = TheMachine();
  // Ranks of other processes cannot signal, so it also looks again after a while.
  while (!RaceThenAdvance(mark)) {
    machine.changed.wait_for(machine.lock, std::chrono::microseconds(500));
  }
}

}  // namespace

bool Mark::passed() const { return queue == nullptr || queue->done >= count; }

void Queue::Push(std::variant<Mark, Work> entry) {
  if (entries.empty()) gpu.busy.push_back(shared_from_this());
  entries.push_back(std::move(entry));
}

bool Advance(const Mark& mark) {
  if (mark.passed()) return true;
  const std::shared_ptr<Queue> queue = mark.queue;
  const uint64_t count = mark.count;
  if (queue->running) return false;  // It is in a collective, further up this call stack.
  queue->running = true;
  while (queue->done < count) {
    const auto& entry = queue->entries.front();
    const Mark* wait = std::get_if<Mark>(&entry);
    if (!(wait != nullptr ? Advance(*wait) : Run(queue->gpu, std::get<Work>(entry)))) break;
    queue->entries.pop_front();
    ++queue->done;
  }
  queue->running = false;
  if (queue->entries.empty()) std::erase(queue->gpu.busy, queue);
  return queue->done >= count;
}

void Await(const Mark& mark) {
  if (mark.passed()) return;
  Count("host_waits");
  Block(Mark(mark));  // Another thread may change the original meanwhile.
}

void AwaitAll(Gpu& gpu) {
  std::vector<Mark> ends;
  ends.reserve(gpu.busy.size());
  for (const std::shared_ptr<Queue>& queue : gpu.busy) ends.push_back(queue->End());
  if (!ends.empty()) Count("host_waits");
  for (const Mark& end : ends) Block(end);
}

bool Poll(const Mark& mark) {
  if (mark.passed()) return true;
  if (mark.queue->asked < mark.count) {
    mark.queue->asked = mark.count;
    return false;
  }
  return RaceThenAdvance(mark);
}

}  // namespace lockstep::doubles
