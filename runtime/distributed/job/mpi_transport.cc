#include "runtime/distributed/job/mpi_transport.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <list>
#include <type_traits>

#include "runtime/base/status.h"
#include "runtime/distributed/job/mpi_abi.h"
#include "runtime/distributed/job/mpi_library.h"

namespace lockstep::runtime {
namespace {

constexpr int kTransferTag = 1;
constexpr int kLetterTag = 2;

// MPI counts in an int.
constexpr size_t kMaxMessageBytes = size_t{1} << 30;

template <typename Abi>
struct Functions {
  using Handle = Abi::Handle;
  using Status = Abi::Status;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define LOCKSTEP_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  LOCKSTEP_MPI_FUNCTIONS(LOCKSTEP_DECLARE)
#undef LOCKSTEP_DECLARE

  Handle world;
  Handle byte;
  Handle errors_return;
};

template <typename Abi>
absl::StatusOr<Functions<Abi>> FindFunctions(const MpiLibrary& library) {
  absl::Status status;
  const auto find = [&](const char* symbol) {
    void* address = library.Find(symbol);
    if (address == nullptr) {
      status.Update(absl::FailedPreconditionError(
          absl::StrCat("the MPI library ", library.name, " has no ", symbol)));
    }
    return address;
  };
  Functions<Abi> mpi{};
#define LOCKSTEP_FIND(name, ...) \
  mpi.name = reinterpret_cast<decltype(mpi.name)>(find("MPI_" #name));
  LOCKSTEP_MPI_FUNCTIONS(LOCKSTEP_FIND)
#undef LOCKSTEP_FIND
  const auto handle = [&](auto constant) {
    if constexpr (std::is_pointer_v<decltype(constant)>) {
      return find(constant);
    } else {
      return constant;
    }
  };
  mpi.world = handle(Abi::kWorld);
  mpi.byte = handle(Abi::kByte);
  mpi.errors_return = handle(Abi::kErrorsReturn);
  LOCKSTEP_RETURN_IF_ERROR(status);
  return mpi;
}

template <typename Abi>
class MpiTransport final : public Transport {
  using Handle = Abi::Handle;
  using Status = Abi::Status;

 public:
  explicit MpiTransport(const Functions<Abi>& mpi) : mpi_(mpi) {
    mpi_.Comm_set_errhandler(mpi_.world, mpi_.errors_return);
    mpi_.Comm_rank(mpi_.world, &process_);
    mpi_.Comm_size(mpi_.world, &processes_);
  }

  [[nodiscard]] int process() const override { return process_; }
  [[nodiscard]] int processes() const override { return processes_; }

  absl::Status Send(int to, std::span<const std::byte> bytes) override {
    return Start(mpi_.Isend, to, bytes);
  }

  absl::Status Receive(int from, std::span<std::byte> bytes) override {
    return Start(mpi_.Irecv, from, bytes);
  }

  absl::StatusOr<std::vector<int>> Progress() override {
    std::vector<int> waiting;
    for (Message& message : messages_) {
      LOCKSTEP_RETURN_IF_ERROR(Test(message));
      if (message.finished == 0) waiting.push_back(message.peer);
    }
    if (waiting.empty()) messages_.clear();
    std::ranges::sort(waiting);
    waiting.erase(std::ranges::unique(waiting).begin(), waiting.end());
    return waiting;
  }

  void Post(int to, std::string letter) override {
    Posted& posted = posted_.emplace_back(Posted{std::move(letter)});
    if (mpi_.Isend(posted.bytes.data(), static_cast<int>(posted.bytes.size()), mpi_.byte, to,
                   kLetterTag, mpi_.world, &posted.request) != kMpiSuccess) {
      posted_.pop_back();
    }
  }

  std::optional<Letter> Collect() override {
    int found = 0;
    Status status;
    if (mpi_.Iprobe(Abi::kAnySource, kLetterTag, mpi_.world, &found, &status) != kMpiSuccess ||
        found == 0) {
      return std::nullopt;
    }
    const int length = LengthOf(status);
    Letter letter{status.source, std::string(length, '\0')};
    if (mpi_.Recv(letter.bytes.data(), length, mpi_.byte, letter.from, kLetterTag, mpi_.world,
                  &status) != kMpiSuccess) {
      return std::nullopt;
    }
    return letter;
  }

  bool AllPosted() override {
    posted_.remove_if([&](Posted& posted) {
      int finished = 0;
      Status status;
      return mpi_.Test(&posted.request, &finished, &status) != kMpiSuccess || finished != 0;
    });
    return posted_.empty();
  }

  absl::Status Close() override {
    if (mpi_.Finalize() == kMpiSuccess) return absl::OkStatus();
    return absl::UnavailableError("MPI failed to shut down");
  }

 private:
  struct Message {
    int peer;
    std::optional<int> expected_bytes;  // if it is incoming
    Handle request{};
    int finished = 0;
  };

  struct Posted {
    std::string bytes;
    Handle request{};
  };

  // The last message of a transfer is never full, so unequal lengths always show.
  template <typename Function, typename Byte>
  absl::Status Start(Function function, int peer, std::span<Byte> bytes) {
    for (size_t at = 0; at <= bytes.size(); at += kMaxMessageBytes) {
      const int length = static_cast<int>(std::min(kMaxMessageBytes, bytes.size() - at));
      Message message{peer, std::is_const_v<Byte> ? std::nullopt : std::optional(length)};
      LOCKSTEP_RETURN_IF_ERROR(Check(peer, function(bytes.data() + at, length, mpi_.byte, peer,
                                                    kTransferTag, mpi_.world, &message.request)));
      messages_.push_back(message);
    }
    return absl::OkStatus();
  }

  absl::Status Test(Message& message) const {
    if (message.finished != 0) return absl::OkStatus();
    Status status;
    LOCKSTEP_RETURN_IF_ERROR(
        Check(message.peer, mpi_.Test(&message.request, &message.finished, &status)));
    if (message.finished != 0 && message.expected_bytes &&
        *message.expected_bytes != LengthOf(status)) {
      return SizesDiffer();
    }
    return absl::OkStatus();
  }

  [[nodiscard]] int LengthOf(const Status& status) const {
    int length = 0;
    mpi_.Get_count(&status, mpi_.byte, &length);
    return length;
  }

  [[nodiscard]] absl::Status Check(int peer, int code) const {
    if (code == kMpiSuccess) return absl::OkStatus();
    int kind = 0;
    mpi_.Error_class(code, &kind);
    if (kind == Abi::kErrorTruncate) return SizesDiffer();
    std::array<char, Abi::kMaxErrorString> text{};
    int length = 0;
    mpi_.Error_string(code, text.data(), &length);
    return LostConnection(peer, text.data());
  }

  const Functions<Abi> mpi_;
  int process_ = 0;
  int processes_ = 1;
  std::vector<Message> messages_;
  std::list<Posted> posted_;  // MPI points into these
};

// Puts a signal's handler back as it was.
class HandlerKeeper {
 public:
  explicit HandlerKeeper(int signal) : signal_(signal) { sigaction(signal_, nullptr, &action_); }
  HandlerKeeper(const HandlerKeeper&) = delete;
  HandlerKeeper& operator=(const HandlerKeeper&) = delete;
  ~HandlerKeeper() { sigaction(signal_, &action_, nullptr); }

 private:
  const int signal_;
  struct sigaction action_{};
};

template <typename Abi>
absl::StatusOr<std::unique_ptr<Transport>> StartWith(const MpiLibrary& library,
                                                     const Launch& launch) {
  LOCKSTEP_ASSIGN_OR_RETURN(const Functions<Abi> mpi, FindFunctions<Abi>(library));
  int provided = 0;
  if (mpi.Init_thread(nullptr, nullptr, kMpiThreadSerialized, &provided) != kMpiSuccess) {
    return absl::UnavailableError("MPI failed to start");
  }
  auto transport = std::make_unique<MpiTransport<Abi>>(mpi);
  // With a launcher that it does not understand, MPI makes each process a job of its own.
  if (launch.processes && *launch.processes != transport->processes()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the launcher started ", *launch.processes, " processes, but ", library.name,
                     " joined ", transport->processes(),
                     "\nnote: set LOCKSTEP_MPI_LIBRARY to the libmpi.so of the launcher's MPI"));
  }
  return transport;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> StartMpi(const Launch& launch) {
  // Both ask a run to save and stop, but MPICH takes the first for itself, and UCX the second.
  const HandlerKeeper user_signal(SIGUSR1);
  const HandlerKeeper hangup(SIGHUP);
  LOCKSTEP_ASSIGN_OR_RETURN(const MpiLibrary library, LoadMpiLibrary());
  if (library.Find(OpenMpiAbi::kMark) != nullptr) return StartWith<OpenMpiAbi>(library, launch);
  if (library.Find(MpichAbi::kMark) != nullptr) return StartWith<MpichAbi>(library, launch);
  return absl::FailedPreconditionError(
      absl::StrCat(library.name, " has neither Open MPI's binary interface nor MPICH's\n",
                   "note: set LOCKSTEP_MPI_LIBRARY to a libmpi.so.40 or a libmpi.so.12"));
}

}  // namespace lockstep::runtime
