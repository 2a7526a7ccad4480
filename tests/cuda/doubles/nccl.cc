// Stands in for libnccl, with non-blocking communicators only. A group reaches its stream only when
// its communicator has been polled, and holds that stream until every rank has come.
//
// Sends and receives are alike, but wait only for their peers. A send reads its bytes once its
// receive is running. The first between two ranks does not reach its stream until both have made
// their calls.

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <deque>

#include "tests/cuda/doubles/collective.h"
#include "tests/cuda/doubles/mailbox.h"
#include "tests/cuda/doubles/streams.h"

using namespace lockstep::doubles;  // NOLINT(google-build-using-namespace): entry points are
                                    // global.

namespace {

// One end of a message.
struct Message {
  // What the two ranks' posts about it begin with.
  [[nodiscard]] std::string Route() const {
    return sends ? Text(rank, "-to-", peer) : Text(peer, "-to-", rank);
  }
  [[nodiscard]] std::string Subject(std::string_view what) const {
    return Text(Route(), "-", number, "-", what);
  }

  bool sends;
  const void* data;
  size_t bytes;
  int peer;
  int rank = 0;
  int64_t number = 0;  // on its route
};

// A group that is on its stream.
struct Pending {
  Mark end;
  std::vector<Message> messages;  // none if it has collectives
};

struct Communicator : Object {
  static constexpr std::string_view kName = "communicator";

  Communicator(const char* folder, int rank, int ranks)
      : name(folder), mailbox(folder, rank, ranks), rank(rank), ranks(ranks) {}

  std::string name;  // the same on all ranks
  Mailbox mailbox;
  int rank, ranks;
  bool connected = false, finalized = false, ended = false;
  ncclResult_t error = ncclSuccess;
  std::vector<std::string> places;          // each rank's process and GPU
  std::map<std::string, int64_t> messages;  // by route
  std::vector<Message> connecting;          // the first of their routes
  std::function<void()> enqueue;            // the group that is in progress
  int64_t finished = 0;                     // groups of collectives
  std::deque<Pending> pending;
};

struct Group {
  int depth = 0;
  std::shared_ptr<Communicator> communicator;
  std::shared_ptr<Stream> stream;
  std::vector<Collective> calls;
  std::vector<Message> messages;

  [[nodiscard]] bool empty() const { return calls.empty() && messages.empty(); }
};

Group& ThreadGroup() {
  thread_local Group group;
  return group;
}

template <typename Body>
ncclResult_t EnterNccl(const char* function, const Body& body) {
  return Enter(
      function,
      [](CUresult code) { return code == CUDA_SUCCESS ? ncclSuccess : ncclUnhandledCudaError; },
      body);
}

// Counts a group that starts to run, and says whether a fault stops it.
bool Stalls(Communicator& communicator) {
  Gpu& gpu = *communicator.gpu;
  const Fault& fault = TheMachine().settings.fault;
  if (fault.Strikes(Fault::Kind::kNetwork, gpu.ordinal, ++gpu.collectives))
    communicator.error = ncclRemoteError;
  return communicator.error != ncclSuccess ||
         fault.Strikes(Fault::Kind::kStall, gpu.ordinal, gpu.collectives);
}

// The work of a group of collectives on its stream.
struct Exchange {
  bool operator()() {
    Communicator& own = *communicator;
    if (own.ended) return true;
    if (!started) Start();
    const auto letters = stalled ? std::nullopt : own.mailbox.Collect(Text(own.finished));
    if (!letters) return false;
    std::vector<std::string_view> unread(letters->begin(), letters->end());
    for (std::string_view& letter : unread) {
      const std::string_view theirs = letter.substr(0, letter.find('\n') + 1);
      Require(theirs == Signature(), CUDA_ERROR_ILLEGAL_STATE,
              "the ranks' collectives differ: ", theirs, "against ", Signature());
      letter.remove_prefix(theirs.size());
    }
    for (const Collective& call : calls) {
      std::vector<std::string_view> sent;
      for (int rank = 0; rank < own.ranks; ++rank) {
        sent.push_back(unread[rank].substr(0, call.BytesSent(rank)));
        unread[rank].remove_prefix(sent.back().size());
      }
      call.Receive(*own.gpu, sent);
    }
    own.mailbox.Withdraw(
        Text(own.finished++ - 1));  // All have begun this one, and so have read the last.
    own.pending.pop_front();
    Count("collectives");
    TheMachine().changed.notify_all();
    return true;
  }

  void Start() {
    Gpu& gpu = *communicator->gpu;
    started = true;
    stalled = Stalls(*communicator);
    if (stalled) return;
    std::string letter = Signature();
    for (const Collective& call : calls) {
      const size_t bytes = call.BytesSent(call.rank);
      if (bytes > 0)
        letter.append(reinterpret_cast<const char*>(
                          TheMachine().memory.Access(gpu, call.from, bytes, "what is sent")),
                      bytes);
    }
    communicator->mailbox.Post(Text(communicator->finished), letter);
    TheMachine().changed.notify_all();
  }

  [[nodiscard]] std::string Signature() const {
    std::string text;
    for (const Collective& call : calls) text += call.Signature();
    return text + "\n";
  }

  std::shared_ptr<Communicator> communicator;
  std::vector<Collective> calls;
  bool started = false, stalled = false;
};

// The work of a group of sends and receives.
struct Delivery {
  bool operator()() {
    Communicator& own = *communicator;
    if (own.ended) return true;
    if (!std::exchange(started, true)) {
      stalled = Stalls(own);
      for (const Message& message : unfinished) {
        if (!stalled) own.mailbox.Post(message.Subject("running"), Text(message.bytes));
      }
      TheMachine().changed.notify_all();
    }
    if (stalled) return false;
    if (std::erase_if(unfinished, [&](const Message& message) { return Move(message); }) > 0)
      TheMachine().changed.notify_all();
    if (!unfinished.empty()) return false;
    own.pending.pop_front();
    Count("deliveries");
    return true;
  }

  [[nodiscard]] bool Move(const Message& message) const {
    const Mailbox& mailbox = communicator->mailbox;
    if (!message.sends && !mailbox.Has(message.Subject("bytes"), message.peer)) return false;
    const auto theirs = mailbox.Take(message.Subject("running"), message.peer);
    if (!theirs) return false;
    Require(*theirs == Text(message.bytes), CUDA_ERROR_ILLEGAL_STATE, "a message of ",
            message.bytes, " bytes meets one of ", *theirs);
    auto* data = reinterpret_cast<char*>(
        TheMachine().memory.Access(*communicator->gpu, message.data, message.bytes, "a message"));
    if (message.sends) {
      mailbox.Post(message.Subject("bytes"), {data, message.bytes});
    } else {
      mailbox.Take(message.Subject("bytes"), message.peer)->copy(data, message.bytes);
    }
    return true;
  }

  std::shared_ptr<Communicator> communicator;
  std::vector<Message> unfinished;
  bool started = false, stalled = false;
};

bool IsAwaited(const Communicator& communicator, const Pending& group) {
  const Mailbox& mailbox = communicator.mailbox;
  if (group.messages.empty()) return mailbox.CountPosts(Text(communicator.finished)) > 0;
  return std::ranges::any_of(group.messages, [&](const Message& message) {
    return mailbox.Has(message.Subject("running"), message.peer);
  });
}

// A real GPU joins a collective while its host is busy elsewhere. This one does once another rank
// waits.
void Accompany(const std::shared_ptr<Communicator>& communicator) {
  Machine& machine = TheMachine();
  const std::scoped_lock hold(machine.lock);
  while (!communicator->ended) {
    if (!communicator->pending.empty() && IsAwaited(*communicator, communicator->pending.front()))
      Advance(Mark(communicator->pending.front().end));
    machine.changed.wait_for(machine.lock, std::chrono::milliseconds(1));
  }
}

std::string PlaceOf(int ordinal) { return Text(getpid(), ":", ordinal); }

void CountLaunch(const Communicator& communicator, const Message& message) {
  Machine& machine = TheMachine();
  std::map<int, int64_t>& counts = machine.launched[Text(communicator.name, "/", message.Route())];
  ++counts[communicator.gpu->ordinal];
  for (const Gpu& gpu : machine.gpus) {
    if (communicator.places[message.peer] == PlaceOf(gpu.ordinal)) counts.try_emplace(gpu.ordinal);
  }
}

void EndGroup() {
  Group group = std::exchange(ThreadGroup(), {});
  if (group.empty()) return;
  Require(group.calls.empty() || group.messages.empty(), ncclInvalidUsage,
          "the doubles take either collectives or messages in a group");
  Communicator& communicator = *group.communicator;
  communicator.enqueue = [group = std::move(group)] {
    Communicator& own = *group.communicator;
    Queue& queue = *group.stream->queue;
    if (!own.pending.empty()) queue.Push(own.pending.back().end);
    if (group.messages.empty()) {
      queue.Push(Exchange{group.communicator, group.calls});
      ++TheMachine().launched[own.name][queue.gpu.ordinal];
    } else {
      queue.Push(Delivery{group.communicator, group.messages});
      for (const Message& message : group.messages) CountLaunch(own, message);
    }
    own.pending.push_back({queue.End(), group.messages});
  };
  Answer(ncclInProgress);
}

// These releases write straight into the buffer of a peer in the same process.
void RequireOpenToPeers(const Communicator& communicator, const Collective& call) {
  Machine& machine = TheMachine();
  if (machine.settings.nccl < NCCL_VERSION(2, 21, 0) ||
      machine.settings.nccl >= NCCL_VERSION(2, 23, 0) || machine.settings.peers == 0 ||
      call.BytesReceived() == 0)
    return;
  for (const auto& [ordinal, count] : machine.launched[communicator.name]) {
    Require(ordinal == communicator.gpu->ordinal ||
                machine.memory.IsOpenTo(machine.gpus[ordinal], call.to),
            ncclUnhandledCudaError, "GPU ", ordinal,
            " would write to memory that is not mapped for it");
  }
}

// `add` puts the call into the thread's group.
template <typename Add>
ncclResult_t Join(const char* function, ncclComm_t handle, cudaStream_t on, const Add& add) {
  return EnterNccl(function, [&] {
    const auto communicator = GetOwn<Communicator>(handle);
    const std::shared_ptr<Stream> stream = GetStream(on);
    Group& group = ThreadGroup();
    Require(communicator->connected && !communicator->enqueue && !communicator->finalized,
            ncclInvalidUsage,
            "the communicator is finalized, or its last call is still in progress");
    Require(stream->capture == nullptr &&
                (group.empty() || (group.communicator == communicator && group.stream == stream)),
            ncclInvalidUsage,
            "the doubles take one communicator and one stream a group, outside any capture");
    add(*communicator, group);
    group.communicator = communicator;
    group.stream = stream;
    if (group.depth == 0) EndGroup();
  });
}

ncclResult_t Call(const char* function, Collective call, ncclComm_t handle, cudaStream_t on) {
  return Join(function, handle, on, [&](const Communicator& communicator, Group& group) {
    call.rank = communicator.rank;
    call.ranks = communicator.ranks;
    call.Check(*communicator.gpu);
    RequireOpenToPeers(communicator, call);
    if (call.count > 0) group.calls.push_back(call);
  });
}

ncclResult_t Call(const char* function, Message message, ncclDataType_t type, ncclComm_t handle,
                  cudaStream_t on) {
  return Join(function, handle, on, [&](Communicator& communicator, Group& group) {
    message.rank = communicator.rank;
    Require(message.peer >= 0 && message.peer < communicator.ranks, ncclInvalidArgument,
            "there is no rank ", message.peer);
    Require(type == ncclUint8 && message.bytes > 0 && message.peer != message.rank,
            ncclInvalidArgument, "the doubles send only bytes, at least one, to another rank");
    std::ignore =
        TheMachine().memory.Access(*communicator.gpu, message.data, message.bytes, "a message");
    message.number = communicator.messages[message.Route()]++;
    if (message.number == 0) {
      communicator.mailbox.Post(message.Subject("connecting"), "");
      communicator.connecting.push_back(message);
    }
    group.messages.push_back(message);
  });
}

ncclResult_t Progress(Communicator& communicator) {
  if (!communicator.connected) {
    const auto gpus = communicator.mailbox.Collect("gpu");
    if (!gpus) return ncclInProgress;
    communicator.connected = true;
    communicator.places = communicator.mailbox.Collect("place").value();
    if (std::ranges::count(*gpus, (*gpus)[communicator.rank]) > 1)
      communicator.error = ncclInvalidUsage;
  }
  std::erase_if(communicator.connecting, [&](const Message& message) {
    return communicator.mailbox.Has(message.Subject("connecting"), message.peer);
  });
  if (!communicator.connecting.empty()) return ncclInProgress;
  if (communicator.enqueue) std::exchange(communicator.enqueue, nullptr)();
  const bool flushing = communicator.finalized && !communicator.pending.empty() &&
                        !Advance(Mark(communicator.pending.back().end));
  return communicator.error == ncclSuccess && flushing ? ncclInProgress : communicator.error;
}

void End(ncclComm_t handle) {
  const auto communicator = TheMachine().handles.Remove<Communicator>(handle);
  communicator->ended = true;
  for (auto& [name, counts] : TheMachine().launched) {
    if (name.starts_with(communicator->name)) counts.erase(communicator->gpu->ordinal);
  }
  communicator->enqueue = nullptr;
  communicator->pending.clear();
  communicator->mailbox.Leave();
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = TheMachine().settings.nccl;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "the simulated network failed"
                                   : "the doubles refused the call, or two ranks share a GPU";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return EnterNccl(__func__, [&] {
    const std::string folder = Mailbox::NewFolder();
    Require(!folder.empty() && folder.size() < sizeof(id->internal), ncclSystemError,
            "the temporary folder is missing, or its name too long");
    *id = {};
    folder.copy(id->internal, folder.size());
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return EnterNccl(__func__, [&] {
    Require(config->blocking == 0, ncclInvalidUsage,
            "a blocking communicator cannot be aborted safely");
    Require(rank >= 0 && rank < ranks && ThreadGroup().depth == 0, ncclInvalidArgument,
            "the rank is out of range, or a group is open");
    const auto communicator = std::make_shared<Communicator>(id.internal, rank, ranks);
    communicator->gpu = &HealthyContext();
    TheMachine().launched[communicator->name][communicator->gpu->ordinal] = 0;
    communicator->mailbox.Post("place", PlaceOf(communicator->gpu->ordinal));
    const char* host = std::getenv("NCCL_HOSTID");
    communicator->mailbox.Post("gpu",
                               Text(host != nullptr ? host : "", ":", communicator->gpu->ordinal));
    TheMachine().handles.Add(handle, communicator);
    std::thread(Accompany, communicator).detach();
    Answer(ncclInProgress);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  return EnterNccl(__func__,
                   [&] { *state = Progress(*TheMachine().handles.Get<Communicator>(handle)); });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return EnterNccl(__func__, [&] {
    GetOwn<Communicator>(handle)->finalized = true;
    Answer(ncclInProgress);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return EnterNccl(__func__, [&] {
    const auto communicator = GetOwn<Communicator>(handle);
    Require(communicator->finalized &&
                (communicator->pending.empty() || communicator->pending.back().end.passed()),
            ncclInvalidUsage, "the communicator has not finished finalizing");
    End(handle);
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return EnterNccl(__func__, [&] { End(handle); });
}

ncclResult_t ncclGroupStart() {
  ++ThreadGroup().depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return EnterNccl(__func__, [&] {
    Require(ThreadGroup().depth > 0, ncclInvalidUsage, "no group is open");
    if (--ThreadGroup().depth == 0) EndGroup();
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
  return Call(__func__, {Collective::Kind::kAllReduce, from, to, count, type, reduction},
              communicator, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  return Call(__func__, {Collective::Kind::kAllGather, from, to, count, type}, communicator,
              stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator,
                               cudaStream_t stream) {
  return Call(__func__, {Collective::Kind::kReduceScatter, from, to, count, type, reduction},
              communicator, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return Call(__func__, {/*sends=*/true, from, count, peer}, type, communicator, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return Call(__func__, {/*sends=*/false, to, count, peer}, type, communicator, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  return Call(__func__, {Collective::Kind::kBroadcast, from, to, count, type, ncclSum, root},
              communicator, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t communicator,
                        cudaStream_t stream) {
  return Call(__func__, {Collective::Kind::kReduce, from, to, count, type, reduction, root},
              communicator, stream);
}
