#include "runtime/train/detach.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "runtime/base/status.h"
#include "runtime/io/files.h"

namespace lockstep::runtime {
namespace {

// Ends the child's result, and so shows that it is whole.
constexpr char kEnd = '\0';

[[noreturn]] void BeChild(const Descriptor& parent,
                          absl::FunctionRef<std::string(AwaitParent)> work) {
  const auto await = [&] {
    char byte = 0;
    return recv(parent.number(), &byte, 1, MSG_PEEK) == 1;
  };
  const absl::Status status =
      CatchExceptions([&] { return parent.Write(AsBytes(work(await) + kEnd), "the parent"); });
  std::_Exit(status.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
}

}  // namespace

std::optional<std::string> RunDetached(absl::FunctionRef<std::string(AwaitParent)> work,
                                       absl::FunctionRef<void()> own_part) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return std::nullopt;
  Descriptor to_child(ends[0]);
  Descriptor to_parent(ends[1]);
  const pid_t child = fork();
  if (child < 0) return std::nullopt;
  // Both set the group, since either may run first.
  setpgid(child, child);
  (child == 0 ? to_child : to_parent) = Descriptor();
  if (child == 0) BeChild(to_parent, work);

  own_part();
  send(to_child.number(), &kEnd, 1, MSG_NOSIGNAL);
  std::string result;
  std::array<char, 4096> chunk{};
  while (!result.ends_with(kEnd)) {
    const ssize_t count = read(to_child.number(), chunk.data(), chunk.size());
    if (count <= 0) break;
    result.append(chunk.data(), count);
  }
  waitpid(child, nullptr, 0);
  if (!result.ends_with(kEnd)) return std::nullopt;
  result.pop_back();
  return result;
}

}  // namespace lockstep::runtime
