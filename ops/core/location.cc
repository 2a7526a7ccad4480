#include "ops/core/location.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/BuiltinTypes.h"

namespace lockstep {
namespace {

constexpr llvm::StringLiteral kFloat32 = "float32";

}  // namespace

mlir::Location makeLocation(mlir::MLIRContext* context, const SourceLine& source) {
  mlir::Location place = mlir::UnknownLoc::get(context);
  if (!source.file.empty()) place = mlir::FileLineColLoc::get(context, source.file, source.line, 0);
  if (!source.module.empty())
    place = mlir::NameLoc::get(mlir::StringAttr::get(context, source.module), place);
  if (source.checkpoint == 0) return place;
  return mlir::FusedLoc::get(
      context, place,
      mlir::IntegerAttr::get(mlir::IntegerType::get(context, 64), source.checkpoint));
}

SourceLine sourceOf(mlir::Location location) {
  SourceLine source;
  if (auto region = location->findInstanceOf<mlir::FusedLocWith<mlir::IntegerAttr>>())
    source.checkpoint = region.getMetadata().getValue().trySExtValue().value_or(0);
  if (auto name = location->findInstanceOf<mlir::NameLoc>()) source.module = name.getName().str();
  if (auto place = location->findInstanceOf<mlir::FileLineColLoc>()) {
    source.file = place.getFilename().str();
    source.line = place.getLine();
  }
  return source;
}

mlir::Location keepingFloat32(mlir::Location location) {
  mlir::MLIRContext* context = location.getContext();
  return mlir::FusedLoc::get(context, location, mlir::StringAttr::get(context, kFloat32));
}

bool keepsFloat32(mlir::Location location) {
  const auto region = llvm::dyn_cast<mlir::FusedLocWith<mlir::StringAttr>>(location);
  return region && region.getMetadata() == kFloat32;
}

}  // namespace lockstep
