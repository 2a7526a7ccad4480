// The zip file that `torch.export.save` writes. Its entries lie in one folder of any name, which
// the names here leave out. Every failure is a ProgramError.

#ifndef COMPILER_IMPORT_ARCHIVE_H_
#define COMPILER_IMPORT_ARCHIVE_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

struct zip;

namespace lockstep::pt2 {

class Archive {
 public:
  // Refuses any other kind of file, saying what it looks like.
  explicit Archive(const std::filesystem::path& path);

  bool contains(const std::string& name) const { return entries_.contains(name); }
  // Verifies the entry's checksum.
  std::string read(const std::string& name) const;
  // The name of each exported program; `torch.export.save` writes one, called "model".
  std::vector<std::string> models() const;

 private:
  void expectExport() const;

  std::unique_ptr<zip, void (*)(zip*)> zip_;
  std::map<std::string, uint64_t> entries_;
};

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_ARCHIVE_H_
