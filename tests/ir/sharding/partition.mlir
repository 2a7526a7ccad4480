// RUN: lockstep-opt --partition -split-input-file -verify-diagnostics %s | FileCheck %s

// Shapes become one rank's, while a size as a value stays that of the whole batch.
// CHECK-LABEL: ls.program
// CHECK-NEXT: ls.input {{.*}}whole = <[batch, 3]>} : f32[batch.local, 3]{{$}}
// CHECK-NEXT: ls.reshape {{.*}} -> f32[3*batch.local]{{$}}
// CHECK-NEXT: ls.size {value = <batch>} : f32[3*batch.local]{{$}}
// CHECK: ls.output {{.*}}whole = <[3*batch]>} : f32[3*batch.local]{{$}}
ls.program do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[batch, 3] split(0)
  %flat = ls.reshape %x : f32[batch, 3] split(0) -> f32[3*batch] split(0, batch, 3)
  %rows = ls.size {value = <batch>} : f32[3*batch] split(0, batch, 3)
  %y = ls.div %flat, %rows : f32[3*batch] split(0, batch, 3)
  ls.output %y {batch_axis = 0, name = "y"} : f32[3*batch] split(0, batch, 3)
}

// -----

// A gather joins pieces under the axes before the rows. A shard is a slice.
// CHECK-LABEL: ls.program
// CHECK: ls.all_gather %{{.*}} : f32[2, 3*batch.local] -> f32[2, 3*batch]
// CHECK: ls.slice {{.*}}start = <batch.first>, step = 1}
// CHECK: ls.output {{.*}} : f32[2, batch.local, 3]
ls.program do {
  %x = ls.input {batch_axis = 1, name = "x"} : f32[2, batch, 3] split(1)
  %all = ls.all_gather %x : f32[2, batch, 3] split(1) -> f32[2, batch, 3]
  %own = ls.shard %all : f32[2, batch, 3] -> f32[2, batch, 3] split(1)
  ls.output %own {batch_axis = 1, name = "y"} : f32[2, batch, 3] split(1)
}

// -----

// A reduce-scatter is the reverse of a gather.
// CHECK-LABEL: ls.program
// CHECK: ls.reduce_scatter %{{.*}} {kind = "sum"} : f32[2, 3*batch] -> f32[2, 3*batch.local]
// CHECK: ls.output {{.*}} : f32[2, batch.local, 3]
ls.program do {
  %x = ls.input {name = "x"} : f32[2, batch, 3] partial(sum)
  %own = ls.reduce_scatter %x {kind = "sum"} : f32[2, batch, 3] partial(sum) -> f32[2, batch, 3] split(1)
  ls.output %own {batch_axis = 1, name = "y"} : f32[2, batch, 3] split(1)
}

// -----

// A count over split rows defines the total, this rank's first and its number.
// CHECK-LABEL: ls.program
// CHECK: ls.all_gather %{{.*}} : i64[1, batch.local] -> i64[1, batch]
// CHECK-DAG: ls.read_size %{{.*}} {bound = <batch>, symbol = "u"}
// CHECK-DAG: ls.read_size %{{.*}} {bound = <batch.first>, symbol = "u.first"}
// CHECK-DAG: ls.read_size %{{.*}} {bound = <batch.local>, symbol = "u.local"}
// CHECK: ls.gather {{.*}} -> f32[u.local]
ls.program do {
  %x = ls.input {batch_axis = 0, name = "x"} : f32[batch] split(0)
  %mask = ls.input {batch_axis = 0, name = "mask"} : i1[batch] split(0)
  ls.count %mask {symbol = "u"} : i1[batch] split(0)
  %kept = ls.compress %x, %mask : f32[batch] split(0), i1[batch] split(0) -> f32[u] split(0)
  ls.output %kept {name = "y"} : f32[u] split(0)
}

// -----

// A count that every rank has needs no collective.
// CHECK-LABEL: ls.program
// CHECK-NOT: ls.all_gather
// CHECK: ls.read_size %{{.*}} {bound = <n>, symbol = "u"}
// CHECK-NEXT: {{^}} }
ls.program do {
  %mask = ls.input {name = "mask"} : i1[n]
  ls.count %mask {symbol = "u"} : i1[n]
}
