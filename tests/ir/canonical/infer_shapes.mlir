// RUN: lockstep-opt --infer-shapes -split-input-file -verify-diagnostics %s | FileCheck %s

// Batch axes share one name, equal axes one symbol, and each ? is filled in.
// CHECK-LABEL: ls.program
// CHECK-NEXT: name = "x"} : f32[batch, t, 6]
// CHECK-NEXT: name = "y"} : f32[batch, t, 1]
// CHECK-NEXT: ls.add {{.*}} -> f32[batch, t, 6]
// CHECK-NEXT: ls.reshape {{.*}} -> f32[2*batch*t, 3]
// CHECK-NEXT: {{^}} }
ls.program do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[a, t, 6]
  %y = ls.input {batch_axis = 0, name = "y"} : f32[b, s, 1]
  %sum = ls.add %x, %y : f32[a, t, 6], f32[b, s, 1] -> f32[?, ?, ?]
  %flat = ls.reshape %sum : f32[?, ?, ?] -> f32[?, 3]
}

// -----

// What is unknown is checked once. What follows from it is dropped, and settles a minimum.
// CHECK-LABEL: ls.program
// CHECK: ls.require {condition = <3 le t>, reason = "a window of 3 must fit
// CHECK-NEXT: ls.windows {{.*}} -> f32[t - 2, 3]
// CHECK-NEXT: ls.size {value = <2>}
ls.program do {
  %x = ls.input {name = "x"} : f32[t]
  %w = ls.windows %x {axis = 0, dilation = 1, size = 3, step = 1} : f32[t] -> f32[?, ?]
  ls.require {condition = <1 le t>, reason = "implied"}
  %s = ls.size {value = <min(t, 2)>} : i64[]
}

// -----

// A size may be 0.
// CHECK-LABEL: ls.program
// CHECK: ls.require {condition = <1 le t>
// CHECK-NEXT: ls.size {value = <min(s, 1)>}
ls.program do {
  %x = ls.input {name = "x"} : f32[t, s]
  ls.require {condition = <1 le t>, reason = "not empty"}
  %s = ls.size {value = <min(s, 1)>} : i64[]
}

// -----

// A size from the data is compared at run time, never unified.
// CHECK-LABEL: ls.program
// CHECK: name = "y"} : f32[k]
// CHECK: ls.require {condition = <u eq k>
ls.program do {
  %x = ls.input {name = "x"} : f32[n]
  %y = ls.input {name = "y"} : f32[k]
  %mask = ls.input {name = "mask"} : i1[n]
  ls.count %mask {symbol = "u"} : i1[n]
  %kept = ls.compress %x, %mask : f32[n], i1[n] -> f32[u]
  %sum = ls.add %kept, %y : f32[u], f32[k] -> f32[?]
}

// -----

// A number that is read may be negative. A count may not.
// CHECK-LABEL: ls.program
// CHECK: ls.size {value = <max(read, 0)>}
// CHECK-NEXT: ls.size {value = <counted>}
// CHECK-NEXT: ls.require {condition = <0 le read>
// CHECK-NEXT: {{^}} }
ls.program do {
  %x = ls.input {name = "x"} : i64[]
  %mask = ls.input {name = "mask"} : i1[n]
  ls.read_size %x {symbol = "read"} : i64[]
  ls.count %mask {symbol = "counted"} : i1[n]
  %a = ls.size {value = <max(read, 0)>} : i64[]
  %b = ls.size {value = <max(counted, 0)>} : i64[]
  ls.require {condition = <0 le read>, reason = "open"}
  ls.require {condition = <0 le counted>, reason = "settled"}
}

// -----

ls.program do {
  %x = ls.input {name = "x"} : f32[t]
  ls.require {condition = <t le 4>, reason = "short"}
  // expected-error @+2 {{a window of 5 must fit}}
  // expected-note @+1 {{5 <= t cannot hold}}
  %w = ls.windows %x {axis = 0, dilation = 1, size = 5, step = 1} : f32[t] -> f32[?, ?]
}

// -----

ls.program do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n]
  // expected-error @+2 {{input 'table' has 8 rows, but 'x' has batch}}
  // expected-note @+1 {{--batch-axis NAME=none}}
  %table = ls.input {batch_axis = 0, name = "table"} : f32[8]
}

// -----

ls.program do {
  // expected-error @+1 {{the size 'k' is neither an input's extent nor read from the data}}
  %i = ls.iota {symbol = "k"} : i64[k]
}

// -----

ls.program do {
  %mask = ls.input {name = "mask"} : i1[n]
  // expected-error @+1 {{the size 'n' is defined twice}}
  ls.count %mask {symbol = "n"} : i1[n]
}

// -----

ls.program do {
  // expected-error @+1 {{cannot be inferred}}
  %i = ls.iota : i64[?]
}
