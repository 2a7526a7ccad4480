// RUN: lockstep-opt --apply-patterns -split-input-file %s | FileCheck %s

// The select drops rows of a layer with a bias, so its input is multiplied by the same mask.
// CHECK-LABEL: ls.program
// CHECK: %[[T:.*]] = ls.tanh
// CHECK: %[[Z:.*]] = ls.mul %[[T]],
// CHECK: ls.matmul %[[Z]],
ls.program do {
  %x = ls.input {name = "x"} : f32[n, 8]
  %w = ls.input {name = "w"} : f32[8, 128]
  %kept = ls.input {name = "kept"} : i1[n, 1]
  %zero = ls.constant {value = 0.0 : f32} : f32[]
  %t = ls.tanh %x : f32[n, 8]
  %p = ls.matmul %t, %w : f32[n, 8], f32[8, 128] -> f32[n, 128]
  %bias = ls.input {name = "bias"} : f32[128]
  %sum = ls.add %p, %bias : f32[n, 128], f32[128] -> f32[n, 128]
  %layer = ls.cast_like %sum, %p : f32[n, 128]
  %y = ls.select %kept, %layer, %zero : i1[n, 1], f32[n, 128], f32[] -> f32[n, 128]
  ls.output %y {name = "y"} : f32[n, 128]
}

// -----

// Another output needs every row.
// CHECK-LABEL: ls.program
// CHECK-NOT: ls.mul
ls.program do {
  %x = ls.input {name = "x"} : f32[n, 8]
  %w = ls.input {name = "w"} : f32[8, 128]
  %kept = ls.input {name = "kept"} : i1[n, 1]
  %zero = ls.constant {value = 0.0 : f32} : f32[]
  %t = ls.tanh %x : f32[n, 8]
  %p = ls.matmul %t, %w : f32[n, 8], f32[8, 128] -> f32[n, 128]
  %y = ls.select %kept, %p, %zero : i1[n, 1], f32[n, 128], f32[] -> f32[n, 128]
  ls.output %y {name = "y"} : f32[n, 128]
  ls.output %p {name = "p"} : f32[n, 128]
}

// -----

// A logarithm of zero would make the gradients NaN.
// CHECK-LABEL: ls.program
// CHECK-NOT: ls.mul
ls.program do {
  %x = ls.input {name = "x"} : f32[n, 8]
  %w = ls.input {name = "w"} : f32[8, 128]
  %kept = ls.input {name = "kept"} : i1[n, 1]
  %zero = ls.constant {value = 0.0 : f32} : f32[]
  %t = ls.tanh %x : f32[n, 8]
  %p = ls.matmul %t, %w : f32[n, 8], f32[8, 128] -> f32[n, 128]
  %l = ls.log %p : f32[n, 128]
  %y = ls.select %kept, %l, %zero : i1[n, 1], f32[n, 128], f32[] -> f32[n, 128]
  ls.output %y {name = "y"} : f32[n, 128]
}
