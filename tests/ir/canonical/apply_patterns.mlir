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
