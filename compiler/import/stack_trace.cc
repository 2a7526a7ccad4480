#include "compiler/import/stack_trace.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"

namespace lockstep::pt2 {

using llvm::StringRef;

bool Frame::isInsideTorch() const {
  const StringRef path = file;
  const StringRef inside = path.rsplit("/torch/").second;
  return path.contains("-packages/torch/") || path.starts_with("<eval_with_key>") ||
         llvm::any_of(std::initializer_list<StringRef>{"nn/", "_", "fx/", "export/", "functional"},
                      [&](StringRef start) { return inside.starts_with(start); });
}

std::vector<Frame> readFrames(StringRef trace) {
  std::vector<Frame> frames;
  for (StringRef line : llvm::split(trace, '\n')) {
    line = line.ltrim();
    if (!line.consume_front("File \"")) {
      if (!frames.empty()) frames.back().code += line;
      continue;
    }
    auto [file, rest] = line.rsplit("\", line ");
    if (unsigned number = 0; !rest.consumeInteger(10, number))
      frames.push_back({file.str(), number});
  }
  // The pass that adds assertions gives them its own line.
  llvm::erase_if(frames, [](const Frame& frame) {
    return frame.file.ends_with("fx/passes/runtime_assert.py");
  });
  return frames;
}

const Frame* usersFrame(llvm::ArrayRef<Frame> frames) {
  for (const Frame& frame : llvm::reverse(frames)) {
    if (!frame.isInsideTorch()) return &frame;
  }
  return frames.empty() ? nullptr : &frames.back();
}

}  // namespace lockstep::pt2
