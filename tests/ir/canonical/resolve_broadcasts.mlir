// RUN: lockstep-opt --resolve-broadcasts -split-input-file -verify-diagnostics %s | FileCheck %s

// Missing axes and literal ones are listed. An operand of the right shape is left alone.
// CHECK-LABEL: ls.program
// CHECK: %[[X:.*]] = ls.input {name = "x"}
// CHECK: %[[Y:.*]] = ls.reshape %{{.*}} : f32[t, 1] -> f32[t]
// CHECK: %[[B:.*]] = ls.broadcast %[[Y]] {axes = [0, 2]} : f32[t] -> f32[n, t, 4]
// CHECK: ls.add %[[X]], %[[B]] : f32[n, t, 4]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, t, 4]
  %y = ls.input {name = "y"} : f32[t, 1]
  %r = ls.add %x, %y : f32[n, t, 4], f32[t, 1] -> f32[n, t, 4]
  ls.output %r {name = "r"} : f32[n, t, 4]
}

// -----

// 1 against 0 is 0, and a constant just takes the new shape.
// CHECK-LABEL: ls.program
// CHECK: %[[B:.*]] = ls.broadcast %{{.*}} {axes = [0]} : i1[] -> i1[0]
// CHECK: %[[C:.*]] = ls.constant {{.*}} : f32[0]
// CHECK: ls.select %[[B]], %{{.*}}, %[[C]]
ls.program do {
  %mask = ls.input {name = "mask"} : i1[1]
  %x = ls.input {name = "x"} : f32[0]
  %c = ls.constant {value = 2.0 : f32} : f32[]
  %r = ls.select %mask, %x, %c : i1[1], f32[0], f32[] -> f32[0]
  ls.output %r {name = "r"} : f32[0]
}

// -----

// The ranks differ though no element repeats.
// CHECK-LABEL: ls.program
// CHECK: %[[B:.*]] = ls.broadcast %{{.*}} {axes = [0]} : f32[1, d] -> f32[1, 1, d]
// CHECK: ls.maximum %{{.*}}, %[[B]] : f32[1, 1, d]
ls.program do {
  %x = ls.input {name = "x"} : f32[1, 1, d]
  %y = ls.input {name = "y"} : f32[1, d]
  %r = ls.maximum %x, %y : f32[1, 1, d], f32[1, d] -> f32[1, 1, d]
  ls.output %r {name = "r"} : f32[1, 1, d]
}
