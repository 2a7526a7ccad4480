// Most readers take a path, and a fuzzer brings bytes. Its first byte chooses the reader.

#ifndef TOOLS_FUZZ_SCRATCH_H_
#define TOOLS_FUZZ_SCRATCH_H_

#include <filesystem>
#include <fstream>
#include <string_view>

namespace lockstep::fuzz {

// Writes a file in the current folder, which tools/fuzz/run makes for the purpose.
inline std::filesystem::path Written(const std::filesystem::path& name, std::string_view bytes) {
  std::ofstream(name, std::ios::binary) << bytes;
  return name;
}

}  // namespace lockstep::fuzz

#endif  // TOOLS_FUZZ_SCRATCH_H_
