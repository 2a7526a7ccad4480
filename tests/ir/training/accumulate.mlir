// RUN: lockstep-opt --differentiate --add-optimizer --propagate-placements --accumulate -split-input-file -verify-diagnostics %s | FileCheck %s

// A round adds its totals to states, or starts them anew, and leaves the weights alone.
// CHECK-LABEL: ls.program
// CHECK-DAG: %[[TOTAL:.*]] = ls.state {{.*}}names = ["accumulator.1.{{.*}}f32[4, 4]
// CHECK-DAG: %[[W:.*]] = ls.state {{.*}}names = ["w"]
// CHECK: ls.matmul
// CHECK-NOT: ls.update %[[W]],
// CHECK: %[[NEXT:.*]] = ls.select {{.*}}f32[4, 4]
// CHECK-NEXT: ls.update %[[TOTAL]], %[[NEXT]]
// CHECK-NOT: ls.update %[[W]],
ls.program {round = 1 : i64} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4]
  %loss = ls.reduce %y {axes = [0, 1], kind = "sum"} : f32[n, 4] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}

// -----

// The last program takes the totals from the states, and only updates.
// CHECK-LABEL: ls.program
// CHECK-DAG: names = ["accumulator.1.
// CHECK-DAG: %[[W:.*]] = ls.state {{.*}}names = ["w"]
// CHECK-NOT: ls.matmul
// CHECK: ls.update %[[W]],
ls.program {round = 0 : i64} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4]
  %loss = ls.reduce %y {axes = [0, 1], kind = "sum"} : f32[n, 4] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}

// -----

// Each row meets every other, which no total can stand for.
ls.program {round = 1 : i64} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4]
  %columns = ls.transpose %x {order = [1, 0]} : f32[n, 4] -> f32[4, n]
  // expected-error @+2 {{batches cannot be taken one after another}}
  // expected-note @+1 {{join them into one batch}}
  %pairs = ls.matmul %y, %columns : f32[n, 4], f32[4, n] -> f32[n, n]
  %loss = ls.reduce %pairs {axes = [0, 1], kind = "sum"} : f32[n, n] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}
