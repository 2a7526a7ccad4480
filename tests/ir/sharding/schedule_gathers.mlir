// RUN: lockstep-opt --differentiate --add-optimizer --shard-weights --simplify --propagate-placements --insert-collectives --partition --schedule-gathers %s | FileCheck %s

// The weight is gathered for its use and its gradient is scattered. The update gathers nothing.
// CHECK: ls.all_gather {{.*}}{copy = 0, even}
// CHECK: ls.matmul
// CHECK: ls.reduce_scatter {{.*}}even
// CHECK-NOT: ls.all_gather
ls.program {recipe = "zero = 3"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["w"], trainable} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4] loc("block"("model.py":1:0))
  %z = ls.sin %y : f32[n, 4] loc("block"("model.py":2:0))
  %loss = ls.reduce %z {axes = [0, 1], kind = "sum"} : f32[n, 4] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}
