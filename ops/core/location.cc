#include "ops/core/location.h"

#include <algorithm>
#include <functional>

#include "llvm/ADT/StringExtras.h"
#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/BuiltinTypes.h"

namespace lockstep {

constexpr llvm::StringLiteral kStagePrefix = "stage ";

mlir::Location makeLocation(mlir::MLIRContext* context, const SourceLine& source) {
  mlir::Location place = mlir::UnknownLoc::get(context);
  if (!source.file.empty()) place = mlir::FileLineColLoc::get(context, source.file, source.line, 0);
  if (!source.module.empty())
    place = mlir::NameLoc::get(mlir::StringAttr::get(context, source.module), place);
  if (source.checkpoint != 0) {
    place = mlir::FusedLoc::get(
        context, place,
        mlir::IntegerAttr::get(mlir::IntegerType::get(context, 64), source.checkpoint));
  }
  if (!source.stage) return place;
  return mlir::FusedLoc::get(
      context, place, mlir::StringAttr::get(context, kStagePrefix + llvm::Twine(*source.stage)));
}

SourceLine sourceOf(mlir::Location location) {
  SourceLine source;
  if (auto region = location->findInstanceOf<mlir::FusedLocWith<mlir::IntegerAttr>>())
    source.checkpoint = region.getMetadata().getValue().trySExtValue().value_or(0);
  if (auto mark = location->findInstanceOf<mlir::FusedLocWith<mlir::StringAttr>>()) {
    llvm::StringRef text = mark.getMetadata();
    if (uint16_t stage = 0; text.consume_front(kStagePrefix) && !text.getAsInteger(10, stage))
      source.stage = stage;
  }
  if (auto name = location->findInstanceOf<mlir::NameLoc>()) source.module = name.getName().str();
  if (auto place = location->findInstanceOf<mlir::FileLineColLoc>()) {
    source.file = place.getFilename().str();
    source.line = place.getLine();
  }
  return source;
}

std::string aliasFor(mlir::Location location) {
  constexpr size_t kLongest = 32;
  const SourceLine source = sourceOf(location);
  llvm::StringRef path = source.module;
  while (path.size() > kLongest && path.contains('.')) path = path.split('.').second;
  std::string alias = path.take_back(kLongest).str();
  std::ranges::replace_if(alias, std::not_fn(llvm::isAlnum), '_');
  if (source.line > 0) alias += (alias.empty() ? "L" : "_L") + std::to_string(source.line);
  return alias.empty() ? kNowhere.str() : alias;
}

}  // namespace lockstep
