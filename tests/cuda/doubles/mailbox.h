// How the ranks of a simulated communicator meet, whether threads or processes: each leaves
// files in one folder, and looks for the others'.

#ifndef TESTS_CUDA_DOUBLES_MAILBOX_H_
#define TESTS_CUDA_DOUBLES_MAILBOX_H_

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::doubles {

class Mailbox {
 public:
  // The name of a fresh folder.
  static std::string NewFolder();

  Mailbox(std::filesystem::path folder, int rank, int ranks)
      : folder_(std::move(folder)), rank_(rank), ranks_(ranks) {}

  void Post(const std::string& subject, std::string_view contents) const;
  void Withdraw(const std::string& subject) const;
  [[nodiscard]] int CountPosts(const std::string& subject) const;
  [[nodiscard]] bool Has(const std::string& subject, int rank) const;
  // Withdraws that rank's, if it is there.
  [[nodiscard]] std::optional<std::string> Take(const std::string& subject, int rank) const;
  // Every rank's, once all are there.
  [[nodiscard]] std::optional<std::vector<std::string>> Collect(const std::string& subject) const;
  // The last to leave removes the folder.
  void Leave() const;

 private:
  [[nodiscard]] std::filesystem::path PathOf(const std::string& subject, int rank) const;
  [[nodiscard]] std::string Read(const std::string& subject, int rank) const;

  std::filesystem::path folder_;
  int rank_, ranks_;
};

}  // namespace lockstep::doubles

#endif  // TESTS_CUDA_DOUBLES_MAILBOX_H_
