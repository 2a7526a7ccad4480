#include "ops/core/dialect.h"

#include "llvm/ADT/TypeSwitch.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/OpImplementation.h"
#include "ops/core/location.h"

#include "ops/core/dialect.cc.inc"
#define GET_TYPEDEF_CLASSES
#include "ops/core/types.cc.inc"
#define GET_ATTRDEF_CLASSES
#include "ops/core/attributes.cc.inc"

namespace lockstep {
namespace {

// Far more than any memory, and far enough from overflow for arithmetic on byte counts.
constexpr double kMostElements = 0x1p56;

Shape map(llvm::ArrayRef<Size> shape, llvm::function_ref<Size(const Size&)> change) {
  return llvm::map_to_vector<4>(shape, change);
}

// Names each location after its module and line, as in #attn_q_proj_L134, so that a dump can be
// read without looking it up.
struct LocationAliases : mlir::OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(mlir::Attribute attribute, llvm::raw_ostream& out) const override {
    const auto location = llvm::dyn_cast<mlir::LocationAttr>(attribute);
    if (!location) return AliasResult::NoAlias;
    out << aliasFor(location);
    return AliasResult::FinalAlias;
  }
};

}  // namespace

void GraphDialect::initialize() {
  addInterfaces<LocationAliases>();
  addTypes<TensorType>();
  addAttributes<SizeAttr, ShapeAttr, ConditionAttr>();
}

bool isElementType(mlir::Type type) {
  return type.isF32() || type.isF64() || isHalf(type) || type.isUnsignedInteger(8) ||
         (type.isSignlessInteger() &&
          llvm::is_contained({1U, 8U, 16U, 32U, 64U}, type.getIntOrFloatBitWidth()));
}

// NOLINTBEGIN(performance-unnecessary-value-param): TableGen declares these parameters.
mlir::LogicalResult TensorType::verify(llvm::function_ref<mlir::InFlightDiagnostic()> emitError,
                                       mlir::Type element, Shape shape, Placement placement) {
  if (!isElementType(element)) return emitError() << "tensors cannot hold " << element;
  double elements = 1;
  for (const Size& size : shape) {
    if (size.constant().value_or(0) < 0) return emitError() << "negative size in " << str(shape);
    elements *= std::max(1.0, static_cast<double>(size.constant().value_or(1)));
  }
  if (elements > kMostElements) return emitError() << "the shape " << str(shape) << " is too large";
  if (placement.isSplit() && (placement.axis < 0 || placement.axis >= std::ssize(shape) ||
                              !exactDiv(shape[placement.axis], placement.rows * placement.run))) {
    return emitError() << "axis " << placement.axis << " of " << str(shape) << " does not hold "
                       << placement.rows.str() << " rows";
  }
  return mlir::success();
}
// NOLINTEND(performance-unnecessary-value-param)

void rewriteSizes(mlir::Operation* root, llvm::function_ref<Size(const Size&)> change) {
  mlir::MLIRContext* context = root->getContext();
  mlir::AttrTypeReplacer replacer;
  replacer.addReplacement([&](TensorType type) -> mlir::Type {
    Placement placement = type.getPlacement();
    placement.rows = change(placement.rows);
    placement.run = change(placement.run);
    return TensorType::get(context, type.getElement(), map(type.getShape(), change), placement);
  });
  replacer.addReplacement([&](SizeAttr attr) -> mlir::Attribute {
    return SizeAttr::get(context, change(attr.getValue()));
  });
  replacer.addReplacement([&](ShapeAttr attr) -> mlir::Attribute {
    return ShapeAttr::get(context, map(attr.getValue(), change));
  });
  replacer.addReplacement([&](ConditionAttr attr) -> mlir::Attribute {
    return ConditionAttr::get(context, attr.getValue().map(change));
  });
  replacer.recursivelyReplaceElementsIn(root, /*replaceAttrs=*/true, /*replaceLocs=*/false,
                                        /*replaceTypes=*/true);
}

void forEachSize(mlir::Operation* root, llvm::function_ref<void(const Size&)> visit) {
  root->walk<mlir::WalkOrder::PreOrder>([&](mlir::Operation* op) {
    for (mlir::NamedAttribute named : op->getAttrs()) {
      llvm::TypeSwitch<mlir::Attribute>(named.getValue())
          .Case([&](SizeAttr attr) { visit(attr.getValue()); })
          .Case([&](ShapeAttr attr) { llvm::for_each(attr.getValue(), visit); })
          .Case([&](ConditionAttr attr) { attr.getValue().forEachSize(visit); });
    }
    for (mlir::Type type : op->getResultTypes()) {
      if (auto tensor = llvm::dyn_cast<TensorType>(type)) llvm::for_each(tensor.getShape(), visit);
    }
  });
}

}  // namespace lockstep
