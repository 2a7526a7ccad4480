// The folder of `--dump-ir`: the IR after each pass, and the weights that all of them refer to.
//
// It may hold the user's files too, and dumps that the user has edited. So a hidden file lists the
// checksums of what was written, and only files that still have theirs are replaced or removed.

#ifndef COMPILER_DRIVER_DUMP_FOLDER_H_
#define COMPILER_DRIVER_DUMP_FOLDER_H_

#include <filesystem>
#include <memory>

#include "compiler/model.h"
#include "runtime/io/line_file.h"

namespace lockstep::driver {

// Errors are thrown, as a ProgramError.
class DumpFolder {
 public:
  // Removes the dumps of an earlier compilation, unless `source` is one of them, and writes the
  // model's weights. If anything else is in the way, it changes nothing.
  DumpFolder(std::filesystem::path folder, const Model& model, const std::filesystem::path& source);

  void write(const Model& model, size_t number, llvm::StringRef stage);

 private:
  void record(const std::string& name, uint64_t checksum);

  std::filesystem::path folder_;
  std::shared_ptr<runtime::LineFile> list_;
};

}  // namespace lockstep::driver

#endif  // COMPILER_DRIVER_DUMP_FOLDER_H_
