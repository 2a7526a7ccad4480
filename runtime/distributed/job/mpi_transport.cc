#include "runtime/distributed/job/mpi_transport.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <list>
#include <numeric>
#include <type_traits>

#include "runtime/base/status.h"
#include "runtime/distributed/job/mpi_abi.h"
#include "runtime/distributed/job/mpi_library.h"

namespace lockstep::runtime {
namespace {

constexpr int kGroupTag = 0;
constexpr int kLetterTag = 1;
constexpr int kFirstChannelTag = 2;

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

  [[nodiscard]] int LengthOf(const Status& status) const {
    int length = 0;
    Get_count(&status, byte, &length);
    return length;
  }

  // A collective has no `peer`.
  [[nodiscard]] absl::Status Check(int code, std::optional<int> peer = std::nullopt) const {
    if (code == kMpiSuccess) return absl::OkStatus();
    int kind = 0;
    Error_class(code, &kind);
    if (kind == Abi::kErrorTruncate) return SizesDiffer();
    std::array<char, Abi::kMaxErrorString> text{};
    int length = 0;
    Error_string(code, text.data(), &length);
    if (peer) return LostConnection(*peer, text.data());
    return absl::UnavailableError(absl::StrCat("an MPI collective failed (", text.data(), ")"));
  }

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

// Pieces that lie one after another, as MPI's collectives take them.
struct Layout {
  explicit Layout(std::span<const int64_t> sizes)
      : counts(sizes.begin(), sizes.end()), offsets(sizes.size()) {
    std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), 0);
  }

  std::vector<int> counts;
  std::vector<int> offsets;
};

// The messages of one transfer, or one collective.
template <typename Abi>
class MpiRequest final : public Request {
 public:
  explicit MpiRequest(const Functions<Abi>& mpi, std::optional<int> peer = std::nullopt)
      : mpi_(mpi), peer_(peer) {}

  // `start` takes the address of a handle, and returns MPI's code.
  template <typename Start>
  void Add(const Start& start, std::optional<int> expected_bytes = std::nullopt) {
    if (!error_.ok()) return;
    error_ = mpi_.Check(start(&parts_.emplace_back(Part{expected_bytes}).handle), peer_);
  }

  // MPI reads a layout for as long as the collective lasts.
  const Layout& Keep(std::span<const int64_t> sizes) { return layouts_.emplace_back(sizes); }

  absl::StatusOr<bool> Test() override {
    LOCKSTEP_RETURN_IF_ERROR(error_);
    for (; finished_ < parts_.size(); ++finished_) {
      Part& part = parts_[finished_];
      int finished = 0;
      typename Abi::Status status;
      LOCKSTEP_RETURN_IF_ERROR(mpi_.Check(mpi_.Test(&part.handle, &finished, &status), peer_));
      if (finished == 0) return false;
      if (part.expected_bytes && *part.expected_bytes != mpi_.LengthOf(status)) {
        return SizesDiffer();
      }
    }
    return true;
  }

 private:
  struct Part {
    std::optional<int> expected_bytes;  // if it is an incoming message
    Abi::Handle handle{};
  };

  const Functions<Abi>& mpi_;
  const std::optional<int> peer_;
  std::vector<Part> parts_;
  size_t finished_ = 0;
  std::list<Layout> layouts_;
  absl::Status error_;
};

// Its communicator lasts until MPI shuts down, since freeing one is a collective too.
template <typename Abi>
class MpiCollectives final : public LibraryCollectives {
  using Handle = Abi::Handle;

 public:
  MpiCollectives(const Functions<Abi>& mpi, Handle communicator)
      : mpi_(mpi), communicator_(communicator) {
    mpi_.Comm_set_errhandler(communicator_, mpi_.errors_return);
  }

  std::unique_ptr<Request> Barrier() override {
    auto request = std::make_unique<MpiRequest<Abi>>(mpi_);
    request->Add([&](Handle* handle) { return mpi_.Ibarrier(communicator_, handle); });
    return request;
  }

  std::unique_ptr<Request> AllGather(std::span<const std::byte> own, std::byte* all,
                                     std::span<const int64_t> sizes) override {
    auto request = std::make_unique<MpiRequest<Abi>>(mpi_);
    const Layout& layout = request->Keep(sizes);
    request->Add([&](Handle* handle) {
      return mpi_.Iallgatherv(own.data(), static_cast<int>(own.size()), mpi_.byte, all,
                              layout.counts.data(), layout.offsets.data(), mpi_.byte, communicator_,
                              handle);
    });
    return request;
  }

  std::unique_ptr<Request> AllToAll(const std::byte* from, std::span<const int64_t> sent,
                                    std::byte* to, std::span<const int64_t> received) override {
    auto request = std::make_unique<MpiRequest<Abi>>(mpi_);
    const Layout& out = request->Keep(sent);
    const Layout& in = request->Keep(received);
    request->Add([&](Handle* handle) {
      return mpi_.Ialltoallv(from, out.counts.data(), out.offsets.data(), mpi_.byte, to,
                             in.counts.data(), in.offsets.data(), mpi_.byte, communicator_, handle);
    });
    return request;
  }

  absl::StatusOr<std::unique_ptr<LibraryCollectives>> Among(
      std::span<const int> processes) override {
    Handle all{};
    Handle some{};
    Handle communicator{};
    LOCKSTEP_RETURN_IF_ERROR(mpi_.Check(mpi_.Comm_group(communicator_, &all)));
    int code = mpi_.Group_incl(all, static_cast<int>(processes.size()), processes.data(), &some);
    if (code == kMpiSuccess) {
      code = mpi_.Comm_create_group(communicator_, some, kGroupTag, &communicator);
      mpi_.Group_free(&some);
    }
    mpi_.Group_free(&all);
    LOCKSTEP_RETURN_IF_ERROR(mpi_.Check(code));
    return std::make_unique<MpiCollectives>(mpi_, communicator);
  }

 private:
  const Functions<Abi>& mpi_;
  const Handle communicator_;
};

template <typename Abi>
class MpiTransport final : public Transport {
  using Handle = Abi::Handle;
  using Status = Abi::Status;

 public:
  explicit MpiTransport(const Functions<Abi>& mpi) : mpi_(mpi), world_(mpi_, mpi_.world) {
    mpi_.Comm_rank(mpi_.world, &process_);
    mpi_.Comm_size(mpi_.world, &processes_);
  }

  [[nodiscard]] int process() const override { return process_; }
  [[nodiscard]] int processes() const override { return processes_; }

  std::unique_ptr<Request> Send(int to, int channel, std::span<const std::byte> bytes) override {
    return Start(mpi_.Isend, to, channel, bytes);
  }

  std::unique_ptr<Request> Receive(int from, int channel, std::span<std::byte> bytes) override {
    return Start(mpi_.Irecv, from, channel, bytes);
  }

  LibraryCollectives* collectives() override { return &world_; }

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
    const int length = mpi_.LengthOf(status);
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
  struct Posted {
    std::string bytes;
    Handle request{};
  };

  // The last message of a transfer is never full, so unequal lengths always show.
  template <typename Function, typename Byte>
  std::unique_ptr<Request> Start(Function function, int peer, int channel, std::span<Byte> bytes) {
    auto request = std::make_unique<MpiRequest<Abi>>(mpi_, peer);
    for (size_t at = 0; at <= bytes.size(); at += kMaxMessageBytes) {
      const int length = static_cast<int>(std::min(kMaxMessageBytes, bytes.size() - at));
      request->Add(
          [&](Handle* handle) {
            return function(bytes.data() + at, length, mpi_.byte, peer, kFirstChannelTag + channel,
                            mpi_.world, handle);
          },
          std::is_const_v<Byte> ? std::nullopt : std::optional(length));
    }
    return request;
  }

  const Functions<Abi> mpi_;
  MpiCollectives<Abi> world_;
  int process_ = 0;
  int processes_ = 1;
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
