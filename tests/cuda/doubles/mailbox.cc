#include "tests/cuda/doubles/mailbox.h"
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace lockstep::doubles {

namespace fs = std::filesystem;

std::string Mailbox::NewFolder() {
  std::string name = fs::temp_directory_path() / "nccl-XXXXXX";
  return mkdtemp(name.data()) != nullptr ? name : "";
}

fs::path Mailbox::PathOf(const std::string& subject, int rank) const {
  return folder_ / (subject + "." + std::to_string(rank));
}

void Mailbox::Post(const std::string& subject, std::string_view contents) const {
  std::ofstream(PathOf("draft", rank_), std::ios::binary) << contents;
  std::error_code ignored;
  fs::rename(PathOf("draft", rank_), PathOf(subject, rank_), ignored);
}

void Mailbox::Withdraw(const std::string& subject) const {
  std::error_code ignored;
  fs::remove(PathOf(subject, rank_), ignored);
}

int Mailbox::CountPosts(const std::string& subject) const {
  int count = 0;
  for (int rank = 0; rank < ranks_; ++rank) count += Has(subject, rank) ? 1 : 0;
  return count;
}

bool Mailbox::Has(const std::string& subject, int rank) const {
  return fs::exists(PathOf(subject, rank));
}

std::string Mailbox::Read(const std::string& subject, int rank) const {
  std::ostringstream text;
  text << std::ifstream(PathOf(subject, rank), std::ios::binary).rdbuf();
  return std::move(text).str();
}

std::optional<std::string> Mailbox::Take(const std::string& subject, int rank) const {
  if (!Has(subject, rank)) return std::nullopt;
  std::string contents = Read(subject, rank);
  fs::remove(PathOf(subject, rank));
  return contents;
}

std::optional<std::vector<std::string>> Mailbox::Collect(const std::string& subject) const {
  if (CountPosts(subject) < ranks_) return std::nullopt;
  std::vector<std::string> all;
  all.reserve(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) all.push_back(Read(subject, rank));
  return all;
}

void Mailbox::Leave() const {
  Post("gone", "");
  std::error_code ignored;
  if (CountPosts("gone") == ranks_) fs::remove_all(folder_, ignored);
}

}  // namespace lockstep::doubles
