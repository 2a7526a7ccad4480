// RUN: lockstep-opt --split-input-file --place-tensor %s | FileCheck %s

// The hidden width is split, since that needs one reduction. The sum after it is split by tokens.
// CHECK-LABEL: names = ["up"]
// CHECK-SAME: f32[8, 32] split(1) tensor
// CHECK: names = ["down"]{{.*}} f32[32, 8] split(0) tensor
// CHECK: ls.tanh {{.*}} f32[n*t, 32] split(1) tensor
// CHECK: ls.matmul {{.*}} -> f32[n*t, 8] partial(sum)
// CHECK: ls.add {{.*}} f32[n, t, 8] split(1) tensor
// CHECK: ls.output
ls.program {recipe = "mesh = 'tensor=2'"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, t, 8]
  %up = ls.state {init = 0.5 : f32, kind = "parameter", names = ["up"]} : f32[8, 32]
  %down = ls.state {init = 0.5 : f32, kind = "parameter", names = ["down"]} : f32[32, 8]
  %last = ls.state {init = 0.5 : f32, kind = "parameter", names = ["last"]} : f32[8, 64]
  %rows = ls.reshape %x : f32[n, t, 8] -> f32[n*t, 8]
  %h = ls.matmul %rows, %up : f32[n*t, 8], f32[8, 32] -> f32[n*t, 32]
  %a = ls.tanh %h : f32[n*t, 32]
  %y = ls.matmul %a, %down : f32[n*t, 32], f32[32, 8] -> f32[n*t, 8]
  %z = ls.reshape %y : f32[n*t, 8] -> f32[n, t, 8]
  %r = ls.add %z, %x : f32[n, t, 8]
  %flat = ls.reshape %r : f32[n, t, 8] -> f32[n*t, 8]
  %scores = ls.matmul %flat, %last : f32[n*t, 8], f32[8, 64] -> f32[n*t, 64]
  %loss = ls.reduce %scores {axes = [0, 1], kind = "sum"} : f32[n*t, 64] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}

// -----

// Each rank has its share of both halves of a fused projection.
// CHECK-LABEL: names = ["fused"]
// CHECK-SAME: f32[4, 24] split(1, 12, 1) tensor
// CHECK-NOT: ls.reshard
// CHECK: ls.mul {{.*}} f32[n, 12] split(1) tensor
ls.program {recipe = "mesh = 'tensor=2'"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["fused"]} : f32[4, 24]
  %h = ls.matmul %x, %w : f32[n, 4], f32[4, 24] -> f32[n, 24]
  %gate = ls.slice %h {axis = 1, start = <0>, step = 1} : f32[n, 24] -> f32[n, 12]
  %value = ls.slice %h {axis = 1, start = <12>, step = 1} : f32[n, 24] -> f32[n, 12]
  %y = ls.mul %gate, %value : f32[n, 12]
  %loss = ls.reduce %y {axes = [0, 1], kind = "sum"} : f32[n, 12] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}

// -----

// A weight that takes part in no product stays whole.
// CHECK-LABEL: names = ["scale"]
// CHECK-NOT: split
ls.program {recipe = "mesh = 'tensor=2'"} do {
  %x = ls.input {name = "x"} : f32[4, 6]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["scale"]} : f32[4, 6]
  %y = ls.mul %x, %w : f32[4, 6]
  ls.output %y {name = "y"} : f32[4, 6]
}
