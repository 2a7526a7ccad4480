// RUN: lockstep-opt --assign-stages %s | FileCheck %s

// The cut is where the activation is narrow, although the work would be more even one product later.
// A weight with two uses goes to the first.
// CHECK: names = ["tied"], stage = 0
// CHECK: names = ["down"], stage = 0
// CHECK: names = ["last"], stage = 1
ls.program {recipe = "mesh = 'pipeline=2'"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 8]
  %tied = ls.state {init = 0.5 : f32, kind = "parameter", names = ["tied"]} : f32[8, 32]
  %down = ls.state {init = 0.5 : f32, kind = "parameter", names = ["down"]} : f32[32, 8]
  %last = ls.state {init = 0.5 : f32, kind = "parameter", names = ["last"]} : f32[32, 20]
  %a = ls.matmul %x, %tied : f32[n, 8], f32[8, 32] -> f32[n, 32]
  %b = ls.matmul %a, %down : f32[n, 32], f32[32, 8] -> f32[n, 8]
  %c = ls.matmul %b, %tied : f32[n, 8], f32[8, 32] -> f32[n, 32]
  %d = ls.matmul %c, %last : f32[n, 32], f32[32, 20] -> f32[n, 20]
  ls.output %d {name = "scores"} : f32[n, 20]
}
