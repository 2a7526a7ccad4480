// RUN: lockstep-opt --differentiate --add-optimizer --propagate-placements --micro-batch --insert-collectives %s | FileCheck %s

// Both passes are repeated on two rows at a time, and their totals are reduced once.
// CHECK: ls.loop {{.*}}step = 2
// CHECK-NOT: ls.all_reduce
// CHECK: ls.matmul
// CHECK: ls.matmul
// CHECK-NOT: ls.all_reduce
// CHECK: ls.yield
// CHECK: ls.all_reduce
// CHECK-NOT: ls.matmul
ls.program {recipe = "micro-batch = 2"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["w"], trainable} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4] loc("block"("model.py":1:0))
  %z = ls.sin %y : f32[n, 4] loc("block"("model.py":2:0))
  %loss = ls.reduce %z {axes = [0, 1], kind = "sum"} : f32[n, 4] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}
