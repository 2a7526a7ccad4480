// RUN: lockstep-opt --place-tensor --partition-tensor %s | FileCheck %s

// Each rank looks up the rows that it has, and the others give zeros.
// CHECK: %[[TABLE:.*]] = ls.state {divided = <[10, 4]>, {{.*}}inner = 4, {{.*}}rows = 10} : f32[share(10, mesh.tensor), 4]
// CHECK: %[[OWN:.*]] = ls.sub
// CHECK: %[[ROWS:.*]] = ls.gather %[[TABLE]], %[[OWN]]
// CHECK: ls.mesh_all_reduce %[[ROWS]] {kind = "sum", over = "tensor"}
ls.program {recipe = "mesh = 'tensor=3'\0Ashard = 'table=0'"} do {
  %tokens = ls.input {batch_axis = 0, name = "tokens"} : i64[n]
  %table = ls.state {init = 0.5 : f32, kind = "parameter", names = ["table"]} : f32[10, 4]
  %rows = ls.gather %table, %tokens {axis = 0, batch = 0} : f32[10, 4], i64[n] -> f32[n, 4]
  ls.output %rows {name = "rows"} : f32[n, 4]
}
