// RUN: lockstep-opt --apply-patterns -split-input-file %s | FileCheck %s

// CHECK-LABEL: ls.program
// CHECK-NEXT: %[[X:.*]] = ls.input
// CHECK-NEXT: %[[PART:.*]] = ls.slice %[[X]] {axis = 2, start = <1>, {{.*}} -> f32[n, t, 1, 8]
// CHECK-NEXT: %[[MOVED:.*]] = ls.transpose %[[PART]] {{.*}} -> f32[1, n, t, 8]
// CHECK-NEXT: %[[MERGED:.*]] = ls.reshape %[[MOVED]] {{.*}} -> f32[1, n*t, 8]
// CHECK-NEXT: ls.output %[[MERGED]]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, t, 3, 8]
  %moved = ls.transpose %x {order = [2, 0, 1, 3]} : f32[n, t, 3, 8] -> f32[3, n, t, 8]
  %merged = ls.reshape %moved : f32[3, n, t, 8] -> f32[3, n*t, 8]
  %keys = ls.slice %merged {axis = 0, start = <1>, step = 1} : f32[3, n*t, 8] -> f32[1, n*t, 8]
  ls.output %keys {name = "y"} : f32[1, n*t, 8]
}

// -----

// An axis that only has the extent of one before the reshape is not that one.
// CHECK-LABEL: ls.program
// CHECK: ls.reshape
// CHECK-NEXT: ls.slice
ls.program do {
  %x = ls.input {name = "x"} : f32[3, 4]
  %moved = ls.transpose %x {order = [1, 0]} : f32[3, 4] -> f32[4, 3]
  %other = ls.reshape %moved : f32[4, 3] -> f32[3, 4]
  %y = ls.slice %other {axis = 0, start = <1>, step = 1} : f32[3, 4] -> f32[1, 4]
  ls.output %y {name = "y"} : f32[1, 4]
}

// -----

// The second has another scale, so it is no GELU.
// CHECK-LABEL: ls.program
// CHECK: %[[X:.*]] = ls.input
// CHECK: %[[GELU:.*]] = ls.erf_gelu %[[X]]
// CHECK-NOT: ls.erf_gelu
// CHECK: ls.output %[[GELU]]
ls.program do {
  %x = ls.input {name = "x"} : f32[n]
  %half = ls.constant {value = 0.5 : f32} : f32[]
  %root = ls.constant {value = 1.41421356 : f32} : f32[]
  %halved = ls.mul %x, %half : f32[n], f32[] -> f32[n]
  %scaled = ls.div %x, %root : f32[n], f32[] -> f32[n]
  %odd = ls.erf %scaled : f32[n]
  %bent = ls.mul %halved, %odd : f32[n]
  %y = ls.add %halved, %bent : f32[n]
  %other = ls.erf %halved : f32[n]
  %other_bent = ls.mul %halved, %other : f32[n]
  %z = ls.add %halved, %other_bent : f32[n]
  ls.output %y {name = "y"} : f32[n]
  ls.output %z {name = "z"} : f32[n]
}
