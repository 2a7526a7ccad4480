// RUN: lockstep-opt --assign-stages --differentiate --add-optimizer --simplify --assign-states --propagate-placements --micro-batch --cut-stages %s | FileCheck %s

// In the loop, one activation goes forward before the turn and its gradient comes back after it. The tied
// weight goes once before the loop, and its gradient once after.
// CHECK-LABEL: ls.program {pipeline_stage = 0
// CHECK: %[[TIED:.*]] = ls.state {{.*}}names = ["tied"]
// CHECK-NEXT: ls.send %[[TIED]] {stage = 1}
// CHECK: ls.loop
// CHECK: ls.send {{.*}} {early, stage = 1} : f32[micro0.rows, 4]
// CHECK-NEXT: ls.turn {ahead = 1}
// CHECK: ls.receive {stage = 1} : f32[micro0.rows, 4]
// CHECK-NOT: ls.receive
// CHECK: ls.yield
// CHECK: ls.receive {stage = 1} : f32[8, 4]
// CHECK: ls.update %[[TIED]]

// CHECK-LABEL: ls.program {pipeline_stage = 1
// CHECK-NOT: names = ["tied"]
// CHECK: ls.loop
// CHECK: ls.receive {early, stage = 0}
// CHECK-NEXT: ls.turn {ahead = 0}
// CHECK: ls.send {{.*}} {stage = 0} : f32[micro0.rows, 4]
ls.program {recipe = "mesh = 'pipeline=2'\0Amicro-batch = 1"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 8]
  %tied = ls.state {init = 0.5 : f32, kind = "parameter", names = ["tied"], trainable} : f32[8, 4]
  %a = ls.matmul %x, %tied : f32[n, 8], f32[8, 4] -> f32[n, 4]
  %back = ls.transpose %tied {order = [1, 0]} : f32[8, 4] -> f32[4, 8]
  %b = ls.matmul %a, %back : f32[n, 4], f32[4, 8] -> f32[n, 8]
  %c = ls.sin %b : f32[n, 8]
  %loss = ls.reduce %c {axes = [0, 1], kind = "sum"} : f32[n, 8] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}
