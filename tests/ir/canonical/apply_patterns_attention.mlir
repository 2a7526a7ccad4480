// RUN: lockstep-opt --apply-patterns -split-input-file %s | FileCheck %s

// The factors become the scale.
// CHECK-LABEL: ls.program
// CHECK-NOT: ls.matmul
// CHECK: ls.fused_attention {{.*}}scale = 2.5{{0*}}e-01
// CHECK-NOT: ls.softmax
ls.program do {
  %q = ls.input {name = "q"} : f32[n, t, 8]
  %k = ls.input {name = "k"} : f32[n, 8, t]
  %four = ls.constant {value = 4.0 : f32} : f32[]
  %s = ls.matmul %q, %k : f32[n, t, 8], f32[n, 8, t] -> f32[n, t, t]
  %d = ls.div %s, %four : f32[n, t, t], f32[] -> f32[n, t, t]
  %w = ls.softmax %d {axis = 2} : f32[n, t, t]
  %y = ls.matmul %w, %q : f32[n, t, t], f32[n, t, 8] -> f32[n, t, 8]
  ls.output %y {name = "y"} : f32[n, t, 8]
}

// -----

// Weights that something else reads must be stored anyway.
// CHECK-LABEL: ls.program
// CHECK-NOT: ls.fused_attention
ls.program do {
  %q = ls.input {name = "q"} : f32[n, t, 8]
  %k = ls.input {name = "k"} : f32[n, 8, t]
  %s = ls.matmul %q, %k : f32[n, t, 8], f32[n, 8, t] -> f32[n, t, t]
  %w = ls.softmax %s {axis = 2} : f32[n, t, t]
  %y = ls.matmul %w, %q : f32[n, t, t], f32[n, t, 8] -> f32[n, t, 8]
  ls.output %y {name = "y"} : f32[n, t, 8]
  ls.output %w {name = "w"} : f32[n, t, t]
}
