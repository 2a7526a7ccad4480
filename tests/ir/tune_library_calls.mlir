// RUN: lockstep-opt --resolve-broadcasts --tune-library-calls %s | FileCheck %s

// The bias and the ReLU become the product's epilogue.
// CHECK: %[[BIAS:.*]] = ls.input {name = "bias"}
// CHECK-NEXT: %[[Y:.*]] = ls.matmul %{{.*}}, %{{.*}}, %[[BIAS]] {relu}
// CHECK-NEXT: ls.output %[[Y]]
ls.program {recipe = "target = 'cuda'"} do {
  %x = ls.input {name = "x"} : f32[n, 4]
  %w = ls.input {name = "w"} : f32[4, 3]
  %bias = ls.input {name = "bias"} : f32[3]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 3] -> f32[n, 3]
  %z = ls.add %y, %bias : f32[n, 3], f32[3] -> f32[n, 3]
  %r = ls.relu %z : f32[n, 3]
  ls.output %r {name = "r"} : f32[n, 3]
}
