// RUN: lockstep-opt --differentiate --lower-precision -split-input-file %s | FileCheck %s

// Products are in half precision in both directions, and nothing else is.
// CHECK-LABEL: ls.program
// CHECK: ls.matmul {{.*}} : bf16[n, 4], bf16[4, 4] -> bf16[n, 4]
// CHECK: ls.sin {{.*}} : f32[n, 4]
// CHECK: ls.matmul {{.*}} -> bf16[4, 4]
// CHECK: ls.gradient {{.*}} : f32[4, 4], f32[4, 4]
ls.program {recipe = "precision = 'bf16'"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["w"], trainable} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4] loc("block"("model.py":1:0))
  %z = ls.sin %y : f32[n, 4] loc("block"("model.py":2:0))
  %loss = ls.reduce %z {axes = [0, 1], kind = "sum"} : f32[n, 4] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}

// -----

// A sum of two products' results is rounded, after its ReLU. One with a float32 stream is not.
// CHECK-LABEL: ls.program
// CHECK: %[[R:.*]] = ls.relu
// CHECK-NEXT: ls.cast %[[R]] : f32[n, 4] -> bf16[n, 4]
// CHECK: %[[S:.*]] = ls.add
// CHECK-NEXT: ls.output %[[S]]
ls.program {recipe = "precision = 'bf16'\neval = true"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["w"]} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4]
  %z = ls.matmul %y, %w : f32[n, 4], f32[4, 4] -> f32[n, 4]
  %sum = ls.add %y, %z : f32[n, 4]
  %r = ls.relu %sum : f32[n, 4]
  %stream = ls.add %x, %r : f32[n, 4]
  ls.output %stream {name = "stream"} : f32[n, 4]
}
