// RUN: lockstep-opt --assign-layouts --fuse --lower-fusions --gpu-map-to-threads --gpu-to-nvvm %s | FileCheck %s

// CHECK: llvm.func @kernel0({{.*}}nvvm.kernel
// CHECK: nvvm.read.ptx.sreg.tid.x
// CHECK: llvm.call @__nv_expf
// CHECK: nvvm.shfl.sync bfly
// CHECK: nvvm.barrier0
// CHECK-NOT: {{gpu\.|scf\.|arith\.}}
ls.program {recipe = "target = 'cuda'"} do {
  %x = ls.input {name = "x"} : f32[n, 65536]
  %e = ls.exp %x : f32[n, 65536]
  %sum = ls.reduce %e {axes = [1], kind = "sum"} : f32[n, 65536] -> f32[n]
  ls.output %sum {name = "sum"} : f32[n]
}
