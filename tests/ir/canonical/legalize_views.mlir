// RUN: lockstep-opt --legalize-views -split-input-file -verify-diagnostics %s | FileCheck %s

// A write through a slice reaches the owner and its other views, but not what was read before.
// CHECK-LABEL: ls.program
// CHECK: %[[STATE:.*]] = ls.state
// CHECK: %[[V:.*]] = ls.input
// CHECK: %[[BEFORE:.*]] = ls.exp %[[STATE]]
// CHECK: %[[PADDED:.*]] = ls.pad %[[V]] {axis = 0, start = <1>, step = 1}
// CHECK: %[[NEW:.*]] = ls.select %{{.*}}, %[[PADDED]], %[[STATE]]
// CHECK: %[[VIEW:.*]] = ls.reshape %[[NEW]]
// CHECK: ls.output %[[VIEW]] {name = "view"}
// CHECK: ls.output %[[BEFORE]] {name = "before"}
// CHECK: ls.update %[[STATE]], %[[NEW]]
ls.program do {
  %state = ls.state {kind = "buffer", names = ["b"]} : f32[4]
  %v = ls.input {name = "v"} : f32[2]
  %before = ls.exp %state : f32[4]
  %square = ls.reshape %state {alias} : f32[4] -> f32[2, 2]
  %part = ls.slice %state {axis = 0, start = <1>, step = 1} : f32[4] -> f32[2]
  ls.write %part, %v : f32[2], f32[2]
  ls.output %square {name = "view"} : f32[2, 2]
  ls.output %before {name = "before"} : f32[4]
}

// -----

// Evaluation sees the write, and does not keep it.
// CHECK-LABEL: ls.program
// CHECK: %[[V:.*]] = ls.input
// CHECK-NEXT: ls.output %[[V]]
// CHECK-NEXT: {{^}} }
ls.program {recipe = "eval = true"} do {
  %state = ls.state {kind = "buffer", names = ["b"]} : f32[4]
  %v = ls.input {name = "v"} : f32[4]
  ls.write %state, %v : f32[4], f32[4]
  ls.output %state {name = "y"} : f32[4]
}

// -----

// Copies, and reshapes that must copy, keep writes from the original. Two symbols are two sizes.
// The sizes at which PyTorch would not copy are ruled out.
// CHECK-LABEL: ls.program
// CHECK-NEXT: %[[X:.*]] = ls.input {name = "x"}
// CHECK-NEXT: ls.input
// CHECK-NEXT: ls.input
// CHECK-NEXT: ls.require {condition = <all(2 le b, 2 le a, 1 ne a*b)>
// CHECK-NEXT: ls.require {condition = <all(2 le a, 2 le k, b ne k)>
// CHECK-NEXT: ls.output %[[X]]
ls.program do {
  %x = ls.input {name = "x"} : f32[a, b]
  %v = ls.input {name = "v"} : f32[a, b]
  %w = ls.input {name = "w"} : f32[a*k]
  %copy = ls.copy %x : f32[a, b]
  ls.write %copy, %v : f32[a, b], f32[a, b]
  %t = ls.transpose %x {order = [1, 0]} : f32[a, b] -> f32[b, a]
  %regrouped = ls.reshape %t : f32[b, a] -> f32[a, b]
  ls.write %regrouped, %v : f32[a, b], f32[a, b]
  %left = ls.slice %x {axis = 1, start = <0>, step = 1} : f32[a, b] -> f32[a, k]
  %flat = ls.reshape %left : f32[a, k] -> f32[a*k]
  ls.write %flat, %w : f32[a*k], f32[a*k]
  ls.output %x {name = "y"} : f32[a, b]
}

// -----

// No size is ruled out if the other side of the copy is not read again, or if PyTorch always copies.
// CHECK-LABEL: ls.program
// CHECK-NOT: ls.require
// CHECK: ls.output
ls.program do {
  %x = ls.input {name = "x"} : f32[a, b]
  %v = ls.input {name = "v"} : f32[b, a]
  %t = ls.transpose %x {order = [1, 0]} : f32[a, b] -> f32[b, a]
  %dense = ls.copy %t {if_needed} : f32[b, a]
  ls.write %dense, %v : f32[b, a], f32[b, a]
  %y = ls.input {name = "y"} : f32[2, 3]
  %w = ls.input {name = "w"} : f32[6]
  %u = ls.transpose %y {order = [1, 0]} : f32[2, 3] -> f32[3, 2]
  %flat = ls.reshape %u : f32[3, 2] -> f32[6]
  ls.write %flat, %w : f32[6], f32[6]
  ls.output %dense {name = "dense"} : f32[b, a]
  ls.output %y {name = "y"} : f32[2, 3]
}

// -----

// Axes that a transpose keeps together can be merged, and any axis can be divided.
// CHECK-LABEL: ls.program
// CHECK-NOT: ls.require
// CHECK: ls.reshape %{{[0-9]+}} : f32[h, w, 6] -> f32[h*w, 2, 3]
ls.program do {
  %x = ls.input {name = "x"} : f32[6, h, w]
  %t = ls.transpose %x {order = [1, 2, 0]} : f32[6, h, w] -> f32[h, w, 6]
  %v = ls.reshape %t {alias} : f32[h, w, 6] -> f32[h*w, 2, 3]
  ls.output %v {name = "y"} : f32[h*w, 2, 3]
}

// -----

// A view that holds only for some sizes is checked at run time.
// CHECK-LABEL: ls.program
// CHECK: ls.require {condition = <any(t eq k, n le 1, k le 1)>
ls.program do {
  %x = ls.input {name = "x"} : f32[n, t]
  %left = ls.slice %x {axis = 1, start = <0>, step = 1} : f32[n, t] -> f32[n, k]
  %v = ls.reshape %left {alias} : f32[n, k] -> f32[k*n]
}

// -----

// A write through a detached tensor changes the value and not the gradient's path.
// CHECK-LABEL: ls.program
// CHECK: %[[X:.*]] = ls.input {name = "x"}
// CHECK: %[[V:.*]] = ls.input {name = "v"}
// CHECK: %[[NEW:.*]] = ls.straight_through %[[V]], %[[X]]
// CHECK: ls.output %[[NEW]]
ls.program do {
  %x = ls.input {name = "x"} : f32[n]
  %v = ls.input {name = "v"} : f32[n]
  %data = ls.detach %x : f32[n]
  ls.write %data, %v : f32[n], f32[n]
  ls.output %x {name = "y"} : f32[n]
}

// -----

ls.program do {
  %x = ls.input {name = "x"} : f32[n, 8]
  %t = ls.transpose %x {order = [1, 0]} : f32[n, 8] -> f32[8, n]
  // expected-error @+2 {{cannot view [8, n] as [8*n]: the permute before it left}}
  // expected-note @+1 {{use reshape()}}
  %v = ls.reshape %t {alias} : f32[8, n] -> f32[8*n]
}

// -----

ls.program do {
  %x = ls.input {name = "x"} : f32[4]
  %v = ls.input {name = "v"} : f32[n, 4]
  %b = ls.broadcast %x {axes = [0]} : f32[4] -> f32[n, 4]
  // expected-error @+1 {{cannot write to a view in which elements share memory}}
  ls.write %b, %v : f32[n, 4], f32[n, 4]
}

// -----

// Doubt about a layout passes through pointwise ops.
ls.program do {
  %x = ls.input {name = "x"} : f32[2, 3]
  %v = ls.input {name = "v"} : f32[6]
  %laid = ls.copy %x {unsure} : f32[2, 3]
  %y = ls.exp %laid : f32[2, 3]
  // expected-error @+2 {{a later write depends on whether this reshape copies}}
  // expected-note @+1 {{clone()}}
  %flat = ls.reshape %y : f32[2, 3] -> f32[6]
  ls.write %flat, %v : f32[6], f32[6]
  ls.output %y {name = "y"} : f32[2, 3]
}
