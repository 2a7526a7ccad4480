// RUN: lockstep-opt --decompose -split-input-file -verify-diagnostics %s | FileCheck %s

// Softmax takes off the largest element first.
// CHECK-LABEL: ls.program
// CHECK: %[[X:.*]] = ls.input
// CHECK: %[[MAX:.*]] = ls.reduce %[[X]] {axes = [1], kind = "max"}
// CHECK: %[[MAXES:.*]] = ls.broadcast %[[MAX]] {axes = [1]}
// CHECK: %[[SHIFTED:.*]] = ls.sub %[[X]], %[[MAXES]]
// CHECK: %[[EXP:.*]] = ls.exp %[[SHIFTED]]
// CHECK: %[[SUM:.*]] = ls.reduce %[[EXP]] {axes = [1], kind = "sum"}
// CHECK: ls.log %[[SUM]]
// CHECK: %[[Y:.*]] = ls.sub %[[SHIFTED]],
// CHECK: ls.output %[[Y]]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, 8]
  %y = ls.softmax %x {axis = 1, log} : f32[n, 8]
  ls.output %y {name = "y"} : f32[n, 8]
}

// -----

// Batch norm takes both moments in one pass, in double precision, over the whole batch.
// CHECK-LABEL: ls.program
// CHECK: %[[WIDE:.*]] = ls.cast {{.*}} -> f64[n, 8]
// CHECK: %[[SQUARES:.*]] = ls.mul %[[WIDE]], %[[WIDE]]
// CHECK: ls.reduce %[[WIDE]] {axes = [0]
// CHECK: ls.reduce %[[SQUARES]] {axes = [0]
// CHECK: ls.size {value = <n>}
// CHECK: ls.rsqrt
ls.program do {
  %x = ls.input {name = "x"} : f32[n, 8]
  %y:3 = ls.normalize %x {axes = [0], epsilon = 0.5} : f32[n, 8] -> f32[n, 8], f32[8], f32[8]
  ls.output %y#0 {name = "y"} : f32[n, 8]
}

// -----

// What only steered gradients goes. An op with a sharding rule stays.
// CHECK-LABEL: ls.program
// CHECK: %[[X:.*]] = ls.input {name = "x"}
// CHECK: ls.count
// CHECK-NEXT: ls.compress %[[X]],
ls.program do {
  %x = ls.input {name = "x"} : f32[n]
  %mask = ls.input {name = "mask"} : i1[n]
  ls.count %mask {symbol = "u"} : i1[n]
  %path = ls.exp %x : f32[n]
  %detached = ls.detach %x : f32[n]
  %y = ls.straight_through %detached, %path : f32[n]
  %kept = ls.compress %y, %mask : f32[n], i1[n] -> f32[u]
  ls.output %kept {name = "y"} : f32[u]
}
