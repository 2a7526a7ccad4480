// RUN: lockstep-opt --differentiate --add-optimizer --guard-updates %s | FileCheck %s

// If a check fails, here that the loss is finite, the weight is given its old value.
// CHECK: %[[W:.*]] = ls.state {{.*}}names = ["w"]
// CHECK: ls.check
// CHECK: %[[NEXT:[0-9]+]] = ls.select %{{.*}}, %{{.*}}, %[[W]] :
// CHECK: ls.update %[[W]], %[[NEXT]]
ls.program {recipe = "target = 'cuda'"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, 4]
  %w = ls.state {init = 0.5 : f32, kind = "parameter", names = ["w"], trainable} : f32[4, 4]
  %y = ls.matmul %x, %w : f32[n, 4], f32[4, 4] -> f32[n, 4] loc("block"("model.py":1:0))
  %z = ls.sin %y : f32[n, 4] loc("block"("model.py":2:0))
  %loss = ls.reduce %z {axes = [0, 1], kind = "sum"} : f32[n, 4] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}
