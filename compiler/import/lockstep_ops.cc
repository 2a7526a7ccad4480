// The ops that Lockstep's Python package adds to PyTorch.

#include "compiler/import/op_table.h"
#include "ops/assignment.h"
#include "ops/custom_gradient.h"
#include "ops/pointwise.h"
#include "ops/precision.h"
#include "ops/program.h"
#include "ops/views.h"

namespace lockstep::pt2 {

void addLockstepRules(OpTable& table) {
  table.addExactly("lockstep.assign.default",
                   [](Call& c) { return assign(detach(c.tensor("cost")), c.tensor("count")); });
  table.addExactly("lockstep.guard.default", [](Call& c) {
    const Size expected = c.size("expected");
    expect(expected.isConstant(), "a guard needs a number to expect");
    guard(c.self(), expected.offset(), c.integer("number"));
    return Object();
  });
  table.addExactly("lockstep.dropout_scale.default", [](Call& c) {
    const Tensor like = widened(c.self());
    const Tensor p = cast(c.tensor("p"), like.element());
    return cast(select(lessEqual(p, c.context().uniform(like.type())), 1 / (1 - p), 0),
                c.element());
  });
  table.addExactly("lockstep.incoming_gradient.default",
                   [](Call& c) { return incomingGradient(c.self()); });
  table.addExactly("lockstep.custom_gradient.default", [](Call& c) {
    // A backward may give no gradient at all.
    const bool any = !c.optionalTensors("inputs").empty();
    const Tensors inputs = any ? c.tensors("inputs") : Tensors();
    const Tensors gradients = any ? c.tensors("gradients") : Tensors();
    return Tensors(customGradient(c.tensors("values"), c.tensors("incoming"), inputs, gradients));
  });
}

}  // namespace lockstep::pt2
