// RUN: lockstep-opt --assign-layouts --fuse --lower-fusions --gpu-map-to-threads %s | FileCheck %s

// A long row is read 16 bytes at a time, and summed within warps and then across them.
// CHECK: ls.launch {{.*}}threads = 256
// CHECK: llvm.mlir.global internal @kernel0_shared
// CHECK: gpu.thread_id x
// CHECK: llvm.load {{.*}} -> vector<4xf32>
// CHECK: gpu.shuffle xor
// CHECK: gpu.barrier
ls.program {recipe = "target = 'cuda'"} do {
  %x = ls.input {name = "x"} : f32[n, 65536]
  %e = ls.exp %x : f32[n, 65536]
  %sum = ls.reduce %e {axes = [1], kind = "sum"} : f32[n, 65536] -> f32[n]
  ls.output %sum {name = "sum"} : f32[n]
}
