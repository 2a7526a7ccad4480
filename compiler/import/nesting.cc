#include "compiler/import/nesting.h"
#include <algorithm>
#include "ops/core/shape_inference.h"

namespace lockstep {

void expectShallow(llvm::StringRef text, const llvm::Twine& what) {
  constexpr int kDeepest = 200;
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quoted && c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    if (c == '/' && text.substr(i).starts_with("//")) i = std::min(text.find('\n', i), text.size());
    const bool arrow = c == '>' && i > 0 && text[i - 1] == '-';
    if (c == ']' || c == '}' || c == ')' || (c == '>' && !arrow)) depth = std::max(0, depth - 1);
    if ((c == '[' || c == '{' || c == '(' || c == '<') && ++depth > kDeepest)
      throw ProgramError(what + " nests more than " + llvm::Twine(kDeepest) + " levels deep");
  }
}

}  // namespace lockstep
