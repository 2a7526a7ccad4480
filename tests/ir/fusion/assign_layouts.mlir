// RUN: lockstep-opt --assign-layouts -split-input-file -verify-diagnostics %s | FileCheck %s

// An elementwise op follows its operand's layout, so the transposes around it cancel.
// CHECK-LABEL: ls.program
// CHECK-NEXT: %[[X:.*]] = ls.input
// CHECK-NEXT: %[[R:.*]] = ls.relu %[[X]] : f32[n, t, 8]
// CHECK-NEXT: %[[P:.*]] = ls.pad %[[R]] {axis = 1, {{.*}} -> f32[n, t + 2, 8]
// CHECK-NEXT: ls.output %[[P]]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, t, 8]
  %first = ls.transpose %x {order = [0, 2, 1]} : f32[n, t, 8] -> f32[n, 8, t]
  %r = ls.relu %first : f32[n, 8, t]
  %p = ls.pad %r {axis = 2, start = <1>, step = 1} : f32[n, 8, t] -> f32[n, 8, t + 2]
  %last = ls.transpose %p {order = [0, 2, 1]} : f32[n, 8, t + 2] -> f32[n, t + 2, 8]
  ls.output %last {name = "y"} : f32[n, t + 2, 8]
}

// -----

// A state's new value keeps the state's layout.
// CHECK-LABEL: ls.program
// CHECK: %[[R:.*]] = ls.relu %{{.*}} : f32[2, 3]
// CHECK-NEXT: ls.update %{{.*}}, %[[R]]
ls.program do {
  %state = ls.state {kind = "buffer", names = ["s"]} : f32[2, 3]
  %x = ls.input {name = "x"} : f32[3, 2]
  %t = ls.transpose %x {order = [1, 0]} : f32[3, 2] -> f32[2, 3]
  %r = ls.relu %t : f32[2, 3]
  ls.update %state, %r : f32[2, 3], f32[2, 3]
}

// -----

// A reduction becomes one over the middle axis, in memory order. A short one needs no blocks.
// CHECK-LABEL: ls.program
// CHECK-NOT: ls.transpose
// CHECK: ls.reduce %{{.*}} {axes = [1], kind = "max"} : f32[n, 8, 1] -> f32[n, 1]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, 8]
  %t = ls.transpose %x {order = [1, 0]} : f32[n, 8] -> f32[8, n]
  %y = ls.reduce %t {axes = [0], kind = "max"} : f32[8, n] -> f32[n]
  ls.output %y {name = "y"} : f32[n]
}

// -----

// A long one is done in blocks, and then over the blocks.
// CHECK-LABEL: ls.program
// CHECK: %[[BLOCKS:.*]] = ls.reduce %{{.*}} {axes = [1], block = {{[0-9]+}}, kind = "sum"} : f32[1, n*t, 8]
// CHECK-NEXT: ls.reduce %[[BLOCKS]] {axes = [1], kind = "sum"} {{.*}} -> f32[1, 8]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, t, 8]
  %y = ls.reduce %x {axes = [0, 1], kind = "sum"} : f32[n, t, 8] -> f32[8]
  ls.output %y {name = "y"} : f32[8]
}

// -----

// A stray `axis` on an op that has none means nothing.
// CHECK-LABEL: ls.program
// CHECK: ls.exp {{.*}} : f32[3, 2]
ls.program do {
  %x = ls.input {name = "x"} : f32[3, 2]
  %t = ls.transpose %x {order = [1, 0]} : f32[3, 2] -> f32[2, 3]
  %y = ls.exp %t {axis = 70000000} : f32[2, 3]
  ls.output %y {name = "y"} : f32[2, 3]
}

// -----

// A group's few channels are summed last, so that the long sum reads whole rows.
// CHECK-LABEL: ls.program
// CHECK: ls.reduce %{{.*}} {axes = [1], kind = "sum"} : f32[n, 64, 32] -> f32[n, 32]
// CHECK: ls.reduce %{{.*}} {axes = [1], kind = "sum"} : f32[8*n, 4, 1] -> f32[8*n, 1]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, 64, 8, 4]
  %y = ls.reduce %x {axes = [1, 3], kind = "sum"} : f32[n, 64, 8, 4] -> f32[n, 8]
  ls.output %y {name = "y"} : f32[n, 8]
}

// -----

// Products take rows in memory's order, whether they keep them or sum over them.
// CHECK-LABEL: ls.program
// CHECK-DAG: %[[X:.*]] = ls.input {name = "x"}
// CHECK-DAG: %[[W:.*]] = ls.input {name = "w"}
// CHECK-NEXT: %[[ROWS:.*]] = ls.reshape %[[X]]
// CHECK-NEXT: %[[P:.*]] = ls.matmul %[[ROWS]], %[[W]]
// CHECK-NEXT: %[[Y:.*]] = ls.reshape %[[P]] {{.*}} -> f32[n, t, 4]
// CHECK: ls.output
// CHECK-NEXT: %[[TURNED:.*]] = ls.transpose %[[ROWS]]
// CHECK-NEXT: ls.matmul %[[TURNED]], %[[ROWS]]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, t, 8]
  %w = ls.input {name = "w"} : f32[8, 4]
  %first = ls.transpose %x {order = [1, 0, 2]} : f32[n, t, 8] -> f32[t, n, 8]
  %rows = ls.reshape %first : f32[t, n, 8] -> f32[n*t, 8]
  %p = ls.matmul %rows, %w : f32[n*t, 8], f32[8, 4] -> f32[n*t, 4]
  %y = ls.reshape %p : f32[n*t, 4] -> f32[t, n, 4]
  ls.output %y {name = "y"} : f32[t, n, 4]
  %turned = ls.transpose %rows {order = [1, 0]} : f32[n*t, 8] -> f32[8, n*t]
  %g = ls.matmul %turned, %rows : f32[8, n*t], f32[n*t, 8] -> f32[8, 8]
  ls.output %g {name = "g"} : f32[8, 8]
}

// -----

// Not if the result is wanted with its rows merged, or if only one operand's lie that way.
// CHECK-LABEL: ls.program
// CHECK: %[[FIRST:.*]] = ls.transpose
// CHECK-NEXT: %[[ROWS:.*]] = ls.reshape %[[FIRST]]
// CHECK-NEXT: ls.matmul %[[ROWS]]
// CHECK: %[[TURNED:.*]] = ls.transpose %[[ROWS]]
// CHECK-NEXT: ls.matmul %[[TURNED]]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, t, 8]
  %w = ls.input {name = "w"} : f32[8, 4]
  %first = ls.transpose %x {order = [1, 0, 2]} : f32[n, t, 8] -> f32[t, n, 8]
  %rows = ls.reshape %first : f32[t, n, 8] -> f32[n*t, 8]
  %p = ls.matmul %rows, %w : f32[n*t, 8], f32[8, 4] -> f32[n*t, 4]
  %turned = ls.transpose %rows {order = [1, 0]} : f32[n*t, 8] -> f32[8, n*t]
  %g = ls.matmul %turned, %p : f32[8, n*t], f32[n*t, 4] -> f32[8, 4]
  ls.output %g {name = "g"} : f32[8, 4]
}

// -----

// A scan needs its stack row-major, so the narrower side of the product before it is transposed.
// CHECK-LABEL: ls.program
// CHECK: ls.transpose {{.*}} -> f32[t, n, 8]
// CHECK: ls.matmul
// CHECK-NOT: ls.transpose
// CHECK: ls.scan
ls.program do {
  %x = ls.input {name = "x"} : f32[n, t, 8]
  %w = ls.input {name = "w"} : f32[8, 32]
  %h = ls.input {name = "h"} : f32[n, 32]
  %t = ls.transpose %x {order = [1, 0, 2]} : f32[n, t, 8] -> f32[t, n, 8]
  %rows = ls.reshape %t : f32[t, n, 8] -> f32[n*t, 8]
  %wide = ls.matmul %rows, %w : f32[n*t, 8], f32[8, 32] -> f32[n*t, 32]
  %stack = ls.reshape %wide : f32[n*t, 32] -> f32[t, n, 32]
  %last = ls.scan %h, %stack {carries = 1, length = <t>} : f32[n, 32], f32[t, n, 32] -> f32[n, 32] do (%before: f32[n, 32], %now: f32[n, 32]) {
    %after = ls.mul %before, %now : f32[n, 32]
    ls.yield %after : f32[n, 32]
  }
  ls.output %last {name = "y"} : f32[n, 32]
}

// -----

// A product of a small table's rows, and its two gradients, have each row only once. The gradients
// share one sum.
// CHECK-LABEL: ls.program
// CHECK: ls.matmul {{.*}} -> f32[min(n, 100), 32]
// CHECK: ls.scatter {{.*}}kind = "sum"{{.*}} f32[n, 32] ->
// CHECK: ls.matmul {{.*}} : f32[32, min(n, 100)], f32[min(n, 100), 64] -> f32[32, 64]
// CHECK-NOT: ls.scatter
// CHECK: ls.matmul {{.*}} -> f32[min(n, 100), 64]
// CHECK-NOT: ls.matmul
ls.program do {
  %table = ls.input {name = "table"} : f32[100, 64]
  %index = ls.input {name = "index"} : i64[n]
  %w = ls.input {name = "w"} : f32[32, 64]
  %g = ls.input {name = "g"} : f32[n, 32]
  %rows = ls.gather %table, %index {axis = 0, batch = 0} : f32[100, 64], i64[n] -> f32[n, 64]
  %wt = ls.transpose %w {order = [1, 0]} : f32[32, 64] -> f32[64, 32]
  %y = ls.matmul %rows, %wt : f32[n, 64], f32[64, 32] -> f32[n, 32]
  %gt = ls.transpose %g {order = [1, 0]} : f32[n, 32] -> f32[32, n]
  %dw = ls.matmul %gt, %rows : f32[32, n], f32[n, 64] -> f32[32, 64]
  %drows = ls.matmul %g, %w : f32[n, 32], f32[32, 64] -> f32[n, 64]
  %zeros = ls.constant {value = 0.0 : f32} : f32[100, 64]
  %dtable = ls.scatter %zeros, %index, %drows {axis = 0, batch = 0, kind = "sum"} : f32[100, 64], i64[n], f32[n, 64] -> f32[100, 64]
  ls.output %y {name = "y"} : f32[n, 32]
  ls.output %dw {name = "dw"} : f32[32, 64]
  ls.output %dtable {name = "dtable"} : f32[100, 64]
}

// -----

// That does not pay for a large table, a narrow one, or picks that are known to be few.
// CHECK-LABEL: ls.program
// CHECK: ls.matmul {{.*}} : f32[n, 64],
// CHECK: ls.matmul {{.*}} : f32[n, 8],
// CHECK: ls.matmul {{.*}} : f32[150, 64],
ls.program do {
  %large = ls.input {name = "large"} : f32[5000, 64]
  %narrow = ls.input {name = "narrow"} : f32[100, 8]
  %small = ls.input {name = "small"} : f32[100, 64]
  %index = ls.input {name = "index"} : i64[n]
  %few = ls.input {name = "few"} : i64[150]
  %w = ls.input {name = "w"} : f32[64, 32]
  %v = ls.input {name = "v"} : f32[8, 32]
  %a = ls.gather %large, %index {axis = 0, batch = 0} : f32[5000, 64], i64[n] -> f32[n, 64]
  %b = ls.gather %narrow, %index {axis = 0, batch = 0} : f32[100, 8], i64[n] -> f32[n, 8]
  %c = ls.gather %small, %few {axis = 0, batch = 0} : f32[100, 64], i64[150] -> f32[150, 64]
  %x = ls.matmul %a, %w : f32[n, 64], f32[64, 32] -> f32[n, 32]
  %y = ls.matmul %b, %v : f32[n, 8], f32[8, 32] -> f32[n, 32]
  %z = ls.matmul %c, %w : f32[150, 64], f32[64, 32] -> f32[150, 32]
  ls.output %x {name = "x"} : f32[n, 32]
  ls.output %y {name = "y"} : f32[n, 32]
  ls.output %z {name = "z"} : f32[150, 32]
}
