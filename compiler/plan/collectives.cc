#include "compiler/plan/collectives.h"

#include "compiler/plan/plan_writer.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/ADT/TypeSwitch.h"
#include "ops/collectives.h"
#include "ops/mesh.h"

namespace lockstep {
namespace {

// A tensor as [outer, the extent of an axis, unit], in bytes.
struct Around {
  Around(TensorType type, int64_t axis)
      : outer(product(type.getShape().take_front(axis))),
        unit(product(type.getShape().drop_front(axis + 1)) * byteWidth(type.getElement())),
        piece(type.dim(axis) * unit) {}

  Size outer, unit, piece;
};

}  // namespace

plan::MeshAxis planAxisOf(mlir::Operation* collective) {
  const MeshAxis over = meshAxisOf(collective);
  return over == MeshAxis::Data     ? plan::MeshAxis::Data
         : over == MeshAxis::Tensor ? plan::MeshAxis::Tensor
                                    : plan::MeshAxis::Context;
}

plan::Reduction reductionNamed(llvm::StringRef kind) {
  return llvm::StringSwitch<plan::Reduction>(kind)
      .Case("product", plan::Reduction::Product)
      .Case("max", plan::Reduction::Max)
      .Case("min", plan::Reduction::Min)
      .Default(plan::Reduction::Sum);
}

plan::ActionUnion collectiveFor(mlir::Operation* op, SizeTable& sizes, uint32_t from, uint32_t to) {
  const TensorType given = typeOf(op->getOperand(0));
  const TensorType made = typeOf(op->getResult(0));
  expect(given.getPlacement().isReplicated() && made.getPlacement().isReplicated(),
         "this program has not been partitioned");
  const plan::MeshAxis over = planAxisOf(op);
  const plan::DType dtype = dtypeOf(given.getElement());
  // The rows of the batch are not divided evenly, so their pieces have no unit.
  const auto unitOf = [&](const Around& part) {
    return over == plan::MeshAxis::Data ? -1 : static_cast<int32_t>(sizes(part.unit));
  };
  plan::ActionUnion action;
  const auto gather = [&](const Around& part, bool even) {
    action.Set(plan::AllGatherT{.from = from,
                                .to = to,
                                .outer = sizes(part.outer),
                                .piece = sizes(part.piece),
                                .even = even,
                                .dtype = dtype,
                                .over = over,
                                .unit = unitOf(part)});
  };
  const auto scatter = [&](const Around& part, llvm::StringRef kind, bool even) {
    action.Set(plan::ReduceScatterT{.from = from,
                                    .to = to,
                                    .outer = sizes(part.outer),
                                    .piece = sizes(part.piece),
                                    .dtype = dtype,
                                    .reduction = reductionNamed(kind),
                                    .even = even,
                                    .over = over,
                                    .unit = unitOf(part)});
  };
  llvm::TypeSwitch<mlir::Operation*>(op)
      .Case([&](AllGatherOp own) { gather({given, 1}, own.getEven()); })
      .Case([&](MeshAllGatherOp own) { gather({given, own.getAxis()}, false); })
      .Case([&](ReduceScatterOp own) { scatter({made, 1}, own.getKind(), own.getEven()); })
      .Case([&](MeshReduceScatterOp own) { scatter({made, own.getAxis()}, own.getKind(), false); })
      .Case([&](AllToAllOp) {
        action.Set(plan::AllToAllT{.from = from,
                                   .to = to,
                                   .rows = sizes(given.dim(0)),
                                   .columns = sizes(made.dim(1)),
                                   .unit = sizes(Around(given, 1).unit),
                                   .over = over});
      })
      .Case([&](HaloOp own) {
        const Around part(given, own.getAxis());
        action.Set(plan::HaloT{.from = from,
                               .to = to,
                               .outer = sizes(part.outer),
                               .rows = sizes(own.getRows()),
                               .unit = sizes(part.unit),
                               .start = sizes(own.getStart()),
                               .stride = sizes(own.getStride()),
                               .count = sizes(made.dim(own.getAxis())),
                               .over = over});
      });
  return action;
}

}  // namespace lockstep
