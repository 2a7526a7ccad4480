// RUN: lockstep-opt --fuse --lower-fusions --batch-launches %s | FileCheck %s

// Two updates of one kind, and of different sizes, are one launch.
// CHECK: ls.launch %{{.*}}, %{{.*}} {
// CHECK-NOT: ls.launch
// CHECK: kernel.func {batch =
ls.program {recipe = "target = 'cuda'"} do {
  %a = ls.state {kind = "parameter", names = ["a"], trainable} : f32[400]
  %b = ls.state {kind = "parameter", names = ["b"], trainable} : f32[800]
  %c = ls.sin %a : f32[400]
  %d = ls.sin %b : f32[800]
  ls.update %a, %c : f32[400], f32[400]
  ls.update %b, %d : f32[800], f32[800]
}
