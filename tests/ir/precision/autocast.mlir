// RUN: lockstep-opt --autocast --differentiate -split-input-file %s | FileCheck %s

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

// A sum of two products' results is half precision, and so is its ReLU. A float32 stream stays so.
// CHECK-LABEL: ls.program
// CHECK: %[[SUM:.*]] = ls.add {{.*}} : bf16[n, 4]
// CHECK: ls.relu %[[SUM]] : bf16[n, 4]
// CHECK: ls.add {{.*}} : f32[n, 4]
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

// -----

// A layer ends in its input's type where the importer says so. An op that is marked stays float32,
// and so does a product that depends on no parameter.
// CHECK-LABEL: ls.program
// CHECK: ls.matmul {{.*}} -> f16[n, 4]
// CHECK: %[[SIN:.*]] = ls.sin {{.*}} : f32[n, 4]
// CHECK-NEXT: ls.cast %[[SIN]] : f32[n, 4] -> f16[n, 4]
// CHECK: ls.matmul %{{[0-9]+}}, %{{[0-9]+}} : f32[n, 4], f32[4, 4] -> f32[n, 4]
// CHECK: ls.matmul %{{[0-9]+}}, %{{[0-9]+}} : f32[n, 4], f32[4, 4] -> f32[n, 4]
ls.program {recipe = "precision = 'f16'\neval = true"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %table = ls.input {name = "table"} : f32[4, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["w"]} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4]
  %s = ls.sin %y : f32[n, 4]
  %layer = ls.cast_like %s, %y : f32[n, 4]
  %marked = ls.matmul %layer, %w {float32} : f32[n, 4], f32[4, 4] -> f32[n, 4]
  %fixed = ls.matmul %x, %table : f32[n, 4], f32[4, 4] -> f32[n, 4]
  ls.output %marked {name = "marked"} : f32[n, 4]
  ls.output %fixed {name = "fixed"} : f32[n, 4]
}

// -----

// An op that never rounds keeps half precision, unless a constant of its would be rounded.
// CHECK-LABEL: ls.program
// CHECK: ls.select {{.*}} -> bf16[n, 4]
// CHECK: ls.select {{.*}} -> f32[n, 4]
ls.program {recipe = "precision = 'bf16'\neval = true"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %keep = ls.input {batch_axis = 0, name = "keep"} : i1[n, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["w"]} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4]
  %zero = ls.constant {value = 0.0 : f32} : f32[n, 4]
  %tenth = ls.constant {value = 0.1 : f32} : f32[n, 4]
  %exact = ls.select %keep, %y, %zero : i1[n, 4], f32[n, 4], f32[n, 4] -> f32[n, 4]
  %inexact = ls.select %keep, %exact, %tenth : i1[n, 4], f32[n, 4], f32[n, 4] -> f32[n, 4]
  ls.output %inexact {name = "y"} : f32[n, 4]
}
