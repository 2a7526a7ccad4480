// When PyTorch's reshape, view and contiguous share their operand's memory, and when they copy.

#include "ops/program.h"
#include "ops/view_ops.h"

namespace lockstep {
namespace {

// Whether a run of axes, the outermost first, can be merged without a copy. Axes of extent 1 do
// not count, so any two may turn out to be neighbours.
Condition canMerge(llvm::ArrayRef<Size> shape, llvm::ArrayRef<Size> strides) {
  std::vector<Condition> pairs;
  for (size_t outer = 0; outer < shape.size(); ++outer) {
    std::vector<Condition> apart = {lessEqual(shape[outer], 1)};
    for (size_t inner = outer + 1; inner < shape.size(); ++inner) {
      pairs.push_back(anyOf({anyOf(apart), lessEqual(shape[inner], 1),
                             equal(strides[outer], strides[inner] * shape[inner])}));
      apart.push_back(lessEqual(2, shape[inner]));
    }
  }
  return allOf(pairs);
}

// Whether an axis of extent `outer` directly follows `inner` elements, as it does if its stride is
// the `wanted` one. Sizes of 1 make any axes adjacent, so "no" is judged at ordinary sizes. For a
// `view`, the answer is yes or an error.
bool adjacent(Builder& b, ReshapeOp op, const AliasQuery& operand, const Size& stride,
              const Size& wanted, const Size& outer, const Size& inner) {
  const Condition holds = anyOf({equal(stride, wanted), lessEqual(outer, 1), lessEqual(inner, 1)});
  if (stride == wanted || operand.facts.proves(holds)) return true;
  const bool usually = operand.sample(stride) == operand.sample(wanted);
  if (!op.getAlias()) return usually;
  const std::string what =
      "view " + str(op.getOperand().getType().getShape()) + " as " + str(op.getType().getShape());
  // The user's `view` may rest on two sizes being equal.
  if (!usually && stride.typical() != wanted.typical()) {
    throw ProgramError(
        "cannot " + what + ": " + operand.culprit() + " left these axes non-adjacent in memory",
        "use reshape(), which copies when it must");
  }
  require(b, holds, "to " + what + ", its axes must be adjacent in memory");
  return true;
}

// A reshape need not copy if each run of axes that it merges is adjacent in memory.
Aliasing reshaped(Builder& b, ReshapeOp op, const AliasQuery& operand) {
  const llvm::ArrayRef<Size> from = op.getOperand().getType().getShape();
  const llvm::ArrayRef<Size> to = op.getType().getShape();
  if (op.getDiagonal()) {
    expect(from.size() >= 2 && from.size() == to.size() + 1, "a diagonal merges two axes");
    // The merged axis has no one stride; this one keeps it apart from the other axes.
    Shape strides(operand.strides.drop_back());
    strides.back() += operand.strides.back();
    return {.strides = strides, .isView = true};
  }
  Shape strides = denseStrides(to);
  if (product(from) == 0) return {.strides = strides, .isView = true};

  int64_t next = std::ssize(to) - 1;
  Size taken = 1;  // elements in the run so far, of the operand and of the result
  Size given = 1;
  Size unit;                                            // the stride of the run's innermost axis
  llvm::SmallVector<std::pair<int64_t, int64_t>> runs;  // the first axis of each, and how many
  bool copies = false;
  for (int64_t axis = std::ssize(from) - 1; axis >= 0; --axis) {
    if (from[axis] == 1) continue;
    if (operand.sample(taken) == operand.sample(given)) {
      taken = given = 1;
      unit = operand.strides[axis];
      runs.emplace_back(axis, 1);
    } else {
      runs.back() = {axis, runs.back().second + runs.back().first - axis};
      copies |= !adjacent(b, op, operand, operand.strides[axis], unit * taken, from[axis], taken) ||
                (!op.getAlias() && operand.unsure);
    }
    taken *= from[axis];
    for (; next >= 0 && operand.sample(given) < operand.sample(taken); --next) {
      strides[next] = unit * given;
      given *= to[next];
    }
  }
  if (!copies) return {.strides = strides, .isView = true};
  std::vector<Condition> merges;
  for (auto [first, count] : runs)
    merges.push_back(canMerge(from.slice(first, count), operand.strides.slice(first, count)));
  return {.strides = denseStrides(to), .mayShare = allOf(merges)};
}

}  // namespace

Aliasing ReshapeOp::inferAliasing(Builder& b, const AliasQuery& operand) {
  Aliasing aliasing = reshaped(b, *this, operand);
  setAlias(false);
  setDiagonal(false);
  return aliasing;
}

Aliasing CopyOp::inferAliasing(Builder&, const AliasQuery& operand) {
  const llvm::ArrayRef<Size> shape = getType().getShape();
  const Axes order(getOrder().value_or(ShardingRule::sequence(std::ssize(shape))));
  const Shape strides = denseStrides(shape, order);
  if (!getIfNeeded()) return {.strides = strides, .unsure = getUnsure() || operand.unsure};
  std::vector<Condition> liesSo;
  for (const int64_t axis : order) {
    liesSo.push_back(
        anyOf({lessEqual(shape[axis], 1), equal(operand.strides[axis], strides[axis])}));
  }
  return {.strides = strides, .mayShare = allOf(liesSo), .unsure = getUnsure()};
}

}  // namespace lockstep
