// RUN: lockstep-opt --place-context --partition-context %s | FileCheck %s

// A shift moves only the edges of the shares, and a scan gets the long axis whole by trading it for another.
// CHECK: %[[OWN:.*]] = ls.exp {{.*}} f32[n, share(t, mesh.context), 64]
// CHECK: ls.halo %[[OWN]] {axis = 1, over = "context", rows = <t>, start = <1>
// CHECK-NOT: ls.mesh_all_gather
// CHECK: ls.all_to_all
// CHECK: ls.cumulate {{.*}} f32[n, t - 1, share(64, mesh.context)]
ls.program {recipe = "mesh = 'context=2'\0Acontext-axis = 'x=1'"} do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[n, t, 64]
  %y = ls.exp %x : f32[n, t, 64]
  %later = ls.slice %y {axis = 1, start = <1>, step = 1} : f32[n, t, 64] -> f32[n, t - 1, 64]
  %sums = ls.cumulate %later {axis = 1, kind = "sum"} : f32[n, t - 1, 64]
  %total = ls.reduce %sums {axes = [0, 1, 2], kind = "sum"} : f32[n, t - 1, 64] -> f32[]
  ls.output %total {name = "total"} : f32[]
}
