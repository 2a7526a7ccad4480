// RUN: lockstep-opt --differentiate --recompute %s | FileCheck %s

// The backward pass takes the product again, from operands that nothing will share.
// CHECK: ls.matmul
// CHECK: ls.output
// CHECK: %[[X:.*]] = ls.optimization_barrier
// CHECK: %[[W:.*]] = ls.optimization_barrier
// CHECK: %[[Y:.*]] = ls.matmul %[[X]], %[[W]]
// CHECK: ls.cos %[[Y]]
ls.program {recipe = "recompute = ['block']"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["w"], trainable} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4] loc("block"("model.py":1:0))
  %z = ls.sin %y : f32[n, 4] loc("block"("model.py":2:0))
  %loss = ls.reduce %z {axes = [0, 1], kind = "sum"} : f32[n, 4] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}
