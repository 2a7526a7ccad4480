// RUN: lockstep-opt --split-input-file --place-context %s | FileCheck %s

// Causal attention folds the split, and needs all the keys and values.
// CHECK: %[[OWN:.*]] = ls.sin {{.*}} f32[n, t, 2, 8] split(1) context folded
// CHECK: %[[ALL:.*]] = ls.reshard %[[OWN]]
// CHECK: ls.fused_attention %[[OWN]], %[[ALL]], %[[ALL]]
ls.program {recipe = "mesh = 'context=2'\0Acontext-axis = 'x=1'"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, t, 2, 8]
  %y = ls.sin %x : f32[n, t, 2, 8]
  %r:2 = ls.fused_attention %y, %y, %y {causal, scale = 1.0 : f64} : f32[n, t, 2, 8], f32[n, t, 2, 8], f32[n, t, 2, 8] -> f32[n, t, 2, 8], f32[n, 2, t]
  ls.output %r#0 {name = "mixed"} : f32[n, t, 2, 8]
}

// -----

// Without it each rank has one run, and a sum along the row is partial.
// CHECK: ls.exp {{.*}} f32[n, t] split(1) context{{$}}
// CHECK: ls.reduce {{.*}} -> f32[n] partial(sum)
ls.program {recipe = "mesh = 'context=2'\0Acontext-axis = 'x=1'"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, t]
  %y = ls.exp %x : f32[n, t]
  %sums = ls.reduce %y {axes = [1], kind = "sum"} : f32[n, t] -> f32[n]
  ls.output %sums {name = "sums"} : f32[n]
}
