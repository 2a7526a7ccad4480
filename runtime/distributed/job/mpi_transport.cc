#include "runtime/distributed/job/mpi_transport.h"

#define OMPI_SKIP_MPICXX
#include <dlfcn.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <list>
#include <type_traits>

#include "runtime/base/status.h"

namespace lockstep::runtime {
namespace {

constexpr int kTransferTag = 1;
constexpr int kLetterTag = 2;

// MPI counts in an int.
constexpr size_t kMaxMessageBytes = size_t{1} << 30;

// clang-format off
#define LOCKSTEP_MPI_FUNCTIONS(X)                                                             \
  X(Init_thread) X(Finalize) X(Comm_rank) X(Comm_size) X(Comm_set_errhandler) X(Error_class) \
  X(Error_string) X(Isend) X(Irecv) X(Test) X(Get_count) X(Iprobe) X(Recv)
// clang-format on

struct Library {
#define LOCKSTEP_DECLARE(name) decltype(&MPI_##name) name;  // NOLINT(bugprone-macro-parentheses)
  LOCKSTEP_MPI_FUNCTIONS(LOCKSTEP_DECLARE)
#undef LOCKSTEP_DECLARE

  // Open MPI's constants are the addresses of its globals.
  MPI_Comm world;
  MPI_Datatype byte;
  MPI_Errhandler errors_return;
};

// The library is never closed: MPI leaves threads and exit handlers behind.
absl::StatusOr<Library> OpenLibrary() {
  const char* chosen = std::getenv("LOCKSTEP_MPI_LIBRARY");
  const char* name = chosen != nullptr ? chosen : "libmpi.so.40";
  const auto unusable = [] {
    return absl::FailedPreconditionError(absl::StrCat(
        "a launcher started several processes, but Open MPI cannot be loaded to join them: ",
        dlerror(), "\nnote: install Open MPI, or set LOCKSTEP_MPI_LIBRARY to its libmpi.so"));
  };
  // Its plug-ins look for its symbols among the global ones.
  void* handle = dlopen(name, RTLD_NOW | RTLD_GLOBAL);
  if (handle == nullptr) return unusable();
  const auto find = [&](const char* symbol, auto& pointer) {
    pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(dlsym(handle, symbol));
    return pointer != nullptr;
  };
  Library mpi{};
#define LOCKSTEP_FIND(name) \
  if (!find("MPI_" #name, mpi.name)) return unusable();
  LOCKSTEP_MPI_FUNCTIONS(LOCKSTEP_FIND)
#undef LOCKSTEP_FIND
  if (!find("ompi_mpi_comm_world", mpi.world) || !find("ompi_mpi_byte", mpi.byte) ||
      !find("ompi_mpi_errors_return", mpi.errors_return)) {
    return unusable();
  }
  return mpi;
}

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(const Library& mpi) : mpi_(mpi) {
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
                   kLetterTag, mpi_.world, &posted.request) != MPI_SUCCESS) {
      posted_.pop_back();
    }
  }

  std::optional<Letter> Collect() override {
    int found = 0;
    MPI_Status status;
    if (mpi_.Iprobe(MPI_ANY_SOURCE, kLetterTag, mpi_.world, &found, &status) != MPI_SUCCESS ||
        found == 0) {
      return std::nullopt;
    }
    const int length = LengthOf(status);
    Letter letter{status.MPI_SOURCE, std::string(length, '\0')};
    if (mpi_.Recv(letter.bytes.data(), length, mpi_.byte, letter.from, kLetterTag, mpi_.world,
                  &status) != MPI_SUCCESS) {
      return std::nullopt;
    }
    return letter;
  }

  bool AllPosted() override {
    posted_.remove_if([&](Posted& posted) {
      int finished = 0;
      MPI_Status status;
      return mpi_.Test(&posted.request, &finished, &status) != MPI_SUCCESS || finished != 0;
    });
    return posted_.empty();
  }

  absl::Status Close() override {
    if (mpi_.Finalize() == MPI_SUCCESS) return absl::OkStatus();
    return absl::UnavailableError("MPI failed to shut down");
  }

 private:
  struct Message {
    int peer;
    std::optional<int> expected_bytes;  // if it is incoming
    MPI_Request request = nullptr;
    int finished = 0;
  };

  struct Posted {
    std::string bytes;
    MPI_Request request = nullptr;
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
    MPI_Status status;
    LOCKSTEP_RETURN_IF_ERROR(
        Check(message.peer, mpi_.Test(&message.request, &message.finished, &status)));
    if (message.finished != 0 && message.expected_bytes &&
        *message.expected_bytes != LengthOf(status)) {
      return SizesDiffer();
    }
    return absl::OkStatus();
  }

  [[nodiscard]] int LengthOf(const MPI_Status& status) const {
    int length = 0;
    mpi_.Get_count(&status, mpi_.byte, &length);
    return length;
  }

  [[nodiscard]] absl::Status Check(int peer, int code) const {
    if (code == MPI_SUCCESS) return absl::OkStatus();
    int kind = 0;
    mpi_.Error_class(code, &kind);
    if (kind == MPI_ERR_TRUNCATE) return SizesDiffer();
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    mpi_.Error_string(code, text.data(), &length);
    return absl::UnavailableError(
        absl::StrCat("lost the connection with process ", peer, " (", text.data(), ")"));
  }

  const Library mpi_;
  int process_ = 0;
  int processes_ = 1;
  std::vector<Message> messages_;
  std::list<Posted> posted_;  // MPI points into these
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> StartMpi(const Launch& launch) {
  LOCKSTEP_ASSIGN_OR_RETURN(const Library mpi, OpenLibrary());
  int provided = 0;
  if (mpi.Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided) != MPI_SUCCESS) {
    return absl::UnavailableError("MPI failed to start");
  }
  auto transport = std::make_unique<MpiTransport>(mpi);
  // With a launcher that it does not understand, MPI makes each process a job of its own.
  if (launch.processes && *launch.processes != transport->processes()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the launcher started ", *launch.processes, " processes, but MPI joined ",
                     transport->processes(), "; use Open MPI's own mpirun, or srun --mpi=pmix"));
  }
  return transport;
}

}  // namespace lockstep::runtime
