// RUN: lockstep-opt --configure -split-input-file -verify-diagnostics %s | FileCheck %s

// The recipe moves or removes a batch axis, and marks ragged ones.
// CHECK-LABEL: ls.program
// CHECK: ls.input {batch_axis = 1, name = "x", ragged = [0]}
// CHECK: ls.input {name = "table"}
// CHECK: ls.input {batch_axis = 0, name = "y"}
ls.program {recipe = "eval = true\nbatch-axis = ['x=1', 'table=none']\nragged = ['x=0']"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[t, n]
  %table = ls.input {batch_axis = 0, name = "table"} : f32[8]
  %y = ls.input {batch_axis = 0, name = "y"} : f32[n]
}

// -----

// Training takes the first branch, and keeps only scalar outputs.
// CHECK-LABEL: ls.program
// CHECK: %[[A:.*]] = ls.exp
// CHECK-NEXT: %[[C:.*]] = ls.copy %[[A]]
// CHECK-NEXT: ls.output %[[C]] {name = "loss"}
// CHECK-NEXT: ls.output %{{.*}} {name = "metric"}
// CHECK-NEXT: {{^}} }
ls.program do {
  %x = ls.input {name = "x"} : f32[]
  %rows = ls.input {name = "rows"} : f32[n]
  %a = ls.exp %x : f32[]
  %b = ls.log %x : f32[]
  %c = ls.if_training %a, %b : f32[]
  ls.output %c {name = "loss"} : f32[]
  ls.output %rows {name = "predictions"} : f32[n]
  ls.output %x {name = "metric"} : f32[]
}

// -----

// Evaluation takes the second, and keeps every output.
// CHECK-LABEL: ls.program
// CHECK-NOT: ls.exp
// CHECK: %[[B:.*]] = ls.log
// CHECK-NEXT: %[[C:.*]] = ls.copy %[[B]]
// CHECK-NEXT: ls.output %[[C]]
ls.program {recipe = "eval = true"} do {
  %x = ls.input {name = "x"} : f32[n]
  %a = ls.exp %x : f32[n]
  %b = ls.log %x : f32[n]
  %c = ls.if_training %a, %b : f32[n]
  ls.output %c {name = "predictions"} : f32[n]
}

// -----

// Local statistics concern batch norm, not layer norm.
// CHECK-LABEL: ls.program
// CHECK: ls.normalize {{.*}}axes = [0], {{.*}}, local}
// CHECK: ls.normalize {{.*}}axes = [1]
// CHECK-NOT: local
// CHECK: ls.output
ls.program {recipe = "eval = true\nlocal-statistics = true"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %a:3 = ls.normalize %x {axes = [0], epsilon = 0.5} : f32[n, 4] -> f32[n, 4], f32[4], f32[4]
  %b:3 = ls.normalize %a#0 {axes = [1], epsilon = 0.5} : f32[n, 4] -> f32[n, 4], f32[n], f32[n]
  ls.output %b#0 {name = "y"} : f32[n, 4]
}

// -----

// expected-error @+2 {{batch-axis names 'z', which is not an input}}
// expected-note @+1 {{the inputs are x}}
ls.program {recipe = "batch-axis = ['z=0']"} do {
  %x = ls.input {name = "x"} : f32[n]
}

// -----

ls.program {recipe = "batch-axis = ['x=1']"} do {
  // expected-error @+1 {{names axis 1 of 'x', whose shape is [n]}}
  %x = ls.input {name = "x"} : f32[n]
}

// -----

ls.program {recipe = "ragged = ['x=1']"} do {
  // expected-error @+2 {{cannot be ragged: its size was fixed at export}}
  // expected-note @+1 {{Dim.DYNAMIC}}
  %x = ls.input {name = "x"} : f32[n, 4]
}

// -----

ls.program do {
  // expected-error @+2 {{the first output is float32[n], not a scalar loss}}
  // expected-note @+1 {{--eval}}
  %x = ls.input {name = "x"} : f32[n]
  ls.output %x {name = "y"} : f32[n]
}

// -----

// expected-error @+1 {{there is no recipe key 'momentun'; the nearest is 'momentum'}}
ls.program {recipe = "momentun = 0.9"} do {
}

// -----

// expected-error @+1 {{expected exactly one ls.program}}
module {
}
