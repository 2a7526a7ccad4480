// RUN: lockstep-opt --assign-stages --differentiate --add-optimizer --assign-states %s | FileCheck %s

// A moment lies with its weight, and a counter on every stage.
// CHECK-DAG: names = ["optimizer.momentum_buffer.first"], stage = 0}
// CHECK-DAG: names = ["optimizer.momentum_buffer.second"], stage = 1}
// CHECK-DAG: names = ["lockstep.step"]}
ls.program {recipe = "mesh = 'pipeline=2'\0Amomentum = 0.9"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 8]
  %first = ls.state {init = 0.5 : f32, kind = "parameter", names = ["first"], trainable} : f32[8, 8]
  %second = ls.state {init = 0.5 : f32, kind = "parameter", names = ["second"], trainable} : f32[8, 8]
  %a = ls.matmul %x, %first : f32[n, 8], f32[8, 8] -> f32[n, 8]
  %b = ls.matmul %a, %second : f32[n, 8], f32[8, 8] -> f32[n, 8]
  %loss = ls.reduce %b {axes = [0, 1], kind = "sum"} : f32[n, 8] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}
