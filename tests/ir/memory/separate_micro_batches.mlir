// RUN: lockstep-opt --differentiate --separate-micro-batches %s | FileCheck %s

// The gradient is what the rounds have carried.
// CHECK: ls.loop {{.*}}step = 2
// CHECK: ls.sin
// CHECK: ls.cos
// CHECK: ls.yield
// CHECK: ls.gradient
ls.program {recipe = "micro-batch = 2\ninexact-micro-batch = true"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["w"], trainable} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4] loc("block"("model.py":1:0))
  %z = ls.sin %y : f32[n, 4] loc("block"("model.py":2:0))
  %loss = ls.reduce %z {axes = [0, 1], kind = "sum"} : f32[n, 4] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}
