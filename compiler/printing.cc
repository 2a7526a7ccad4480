#include "compiler/printing.h"

#include <filesystem>

#include "mlir/IR/AttrTypeSubElements.h"
#include "ops/core/location.h"
#include "ops/program.h"

namespace lockstep {
namespace {

std::string print(mlir::ModuleOp module, mlir::OpPrintingFlags flags) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  module.print(stream, flags.enableDebugInfo().assumeVerified());
  return text.ends_with('\n') ? text : text + "\n";
}

// A library's file is named from its package on, and any other with the folder that it is in.
std::string shortPath(llvm::StringRef path) {
  constexpr llvm::StringLiteral kInstalled = "-packages/";
  if (path.contains(kInstalled)) return path.rsplit(kInstalled).second.str();
  const std::filesystem::path whole(path.str());
  return whole.is_absolute() ? whole.parent_path().filename() / whole.filename() : whole;
}

void shortenPaths(mlir::ModuleOp module) {
  mlir::AttrTypeReplacer replacer;
  replacer.addReplacement([](mlir::FileLineColLoc place) -> mlir::Attribute {
    return mlir::FileLineColLoc::get(place.getContext(), shortPath(place.getFilename()),
                                     place.getLine(), place.getColumn());
  });
  replacer.recursivelyReplaceElementsIn(module, /*replaceAttrs=*/true, /*replaceLocs=*/true);
}

void clearKernelLocations(mlir::ModuleOp module) {
  const mlir::Location unknown = mlir::UnknownLoc::get(module.getContext());
  module.walk([&](mlir::Operation* op) {
    if (!llvm::isa<GraphDialect>(op->getDialect())) op->setLoc(unknown);
    for (mlir::Region& region : op->getRegions()) {
      for (mlir::Block& block : region) {
        for (mlir::BlockArgument argument : block.getArguments()) argument.setLoc(unknown);
      }
    }
  });
}

// MLIR prints a location for every op or for none.
std::string withoutUnknownLocations(const std::string& text) {
  const std::string alias = "#" + kNowhere.str();
  if (!llvm::StringRef(text).contains(alias + " = loc(unknown)\n")) return text;
  const std::string use = " loc(" + alias + ")";
  std::string result;
  bool quoted = false;
  for (llvm::StringRef rest = text; !rest.empty();) {
    if (!quoted && rest.consume_front(use)) continue;
    // The printer writes a quote within a string as \22.
    quoted ^= rest.front() == '"';
    result += rest.front();
    rest = rest.drop_front();
  }
  return result;
}

}  // namespace

std::string printModule(mlir::ModuleOp module) {
  return print(module, mlir::OpPrintingFlags().useLocalScope());
}

std::string printDump(mlir::ModuleOp module) {
  const mlir::OwningOpRef<mlir::ModuleOp> copy = module.clone();
  clearKernelLocations(*copy);
  shortenPaths(*copy);
  return withoutUnknownLocations(print(*copy, {}));
}

}  // namespace lockstep
