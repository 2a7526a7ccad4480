// RUN: lockstep-opt --fuse --widen-arithmetic %s | FileCheck %s

// The kernel reads and stores half precision, and adds in float32.
// CHECK: ls.fusion {{.*}}bf16[n, 4] do
// CHECK: %[[SUM:.*]] = ls.add {{.*}} : f32[n, 4]
// CHECK-NEXT: %[[ROUNDED:.*]] = ls.cast %[[SUM]] : f32[n, 4] -> bf16[n, 4]
// CHECK: ls.yield
ls.program do {
  %x = ls.input {name = "x"} : f32[n, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["w"]} : f32[4, 4]
  %hx = ls.cast %x : f32[n, 4] -> bf16[n, 4]
  %hw = ls.cast %w : f32[4, 4] -> bf16[4, 4]
  %a = ls.matmul %hx, %hw : bf16[n, 4], bf16[4, 4] -> bf16[n, 4]
  %b = ls.matmul %a, %hw : bf16[n, 4], bf16[4, 4] -> bf16[n, 4]
  %sum = ls.add %a, %b : bf16[n, 4]
  %c = ls.matmul %sum, %hw : bf16[n, 4], bf16[4, 4] -> bf16[n, 4]
  %y = ls.cast %c : bf16[n, 4] -> f32[n, 4]
  ls.output %y {name = "y"} : f32[n, 4]
}
