// RUN: lockstep-opt --cpu-vectorize -split-input-file -verify-diagnostics %s | FileCheck %s

// With AVX-512 one masked loop does all, and what no index affects is loaded once, before it.
// CHECK-LABEL: ls.program
// CHECK: ls.launch {{.*}}work_items = <(n + {{[0-9]+}}) floordiv {{[0-9]+}}>
// CHECK: llvm.func @scale
// CHECK: llvm.load {{.*}} -> f32
// CHECK: scf.for
// CHECK: scf.for
// CHECK: llvm.intr.masked.load %{{[0-9]+}}, %[[MASK:[0-9]+]], {{.*}} -> vector<16xf32>
// CHECK: arith.mulf {{.*}} : vector<16xf32>
// CHECK: llvm.intr.masked.store %{{[0-9]+}}, %{{[0-9]+}}, %[[MASK]]
// CHECK-NOT: scf.for
// CHECK: llvm.return
ls.program {recipe = "cpu = 'avx512'"} do {
  %x = ls.input {name = "x"} : f32[n]
  %y = ls.launch %x {cost = <n>, kernel = @scale, overwrites = [], sizes = <[n]>} : f32[n]
}
kernel.func {buffers = [f32, f32], inputs = 1, parameters = <[n0]>, extents = <[n0]>, indices = <[i0]>, sym_name = "scale"} do {
  %x = kernel.load {at = <i0>, buffer = 0} : f32
  %first = kernel.load {at = <0>, buffer = 0} : f32
  %y = arith.mulf %x, %first : f32
  kernel.store %y {at = <i0>, buffer = 1} : f32
}

// -----

// With AVX2 only the tail is masked. Its idle lanes keep their totals, since 0 may be the largest.
// CHECK-LABEL: llvm.func @rows
// CHECK: llvm.load {{.*}} -> vector<8xf32>
// CHECK: scf.for {{.*}} iter_args(%[[BEFORE:[a-z0-9]+]] =
// CHECK: llvm.intr.masked.load %{{[0-9]+}}, %[[MASK:[0-9]+]],
// CHECK: %[[AFTER:.*]] = arith.select %[[MASK]], %{{.*}}, %[[BEFORE]]
// CHECK-NEXT: scf.yield %[[AFTER]]
// CHECK: %[[TOTAL:.*]] = vector.extract
// CHECK: llvm.store %[[TOTAL]]
ls.program {recipe = "cpu = 'avx2'"} do {
}
kernel.func {buffers = [f32, f32], inputs = 1, parameters = <[n0]>, extents = <[4]>, indices = <[i0]>, sym_name = "rows"} do {
  %max = kernel.reduce {elements = [f32], extents = <[n0]>, indices = <[r0]>, kinds = ["max"]} : f32 do {
    %x = kernel.load {at = <i0*n0 + r0>, buffer = 0} : f32
    kernel.yield %x : f32
  }
  kernel.store %max {at = <i0>, buffer = 1} : f32
}

// -----

// Each lane sums a column, two registers at a time. Whole vectors need no mask.
// CHECK-LABEL: llvm.func @columns
// CHECK-NOT: masked
// CHECK: llvm.intr.prefetch
// CHECK: llvm.load {{.*}} -> vector<8xf32>
// CHECK-NOT: {{masked|vector.shuffle}}
// CHECK: llvm.store {{.*}} : vector<8xf32>
// CHECK-NOT: masked
// CHECK: llvm.return
ls.program {recipe = "cpu = 'portable'"} do {
}
kernel.func {buffers = [f32, f32], inputs = 1, parameters = <[n0]>, extents = <[8]>, indices = <[i0]>, sym_name = "columns"} do {
  %sum = kernel.reduce {elements = [f32], extents = <[n0]>, indices = <[r0]>, kinds = ["sum"]} : f32 do {
    %x = kernel.load {at = <i0 + 8*r0>, buffer = 0} : f32
    kernel.yield %x : f32
  }
  kernel.store %sum {at = <i0>, buffer = 1} : f32
}

// -----

// The loads run along the grid, but each point's loop has its own length, so lanes cannot.
// CHECK-LABEL: llvm.func @blocks
// CHECK: %[[TOTAL:.*]] = vector.extract
// CHECK: llvm.store %[[TOTAL]]
ls.program do {
}
kernel.func {buffers = [f32, f32], inputs = 1, parameters = <[n0]>, extents = <[4]>, indices = <[i0]>, sym_name = "blocks"} do {
  %sum = kernel.reduce {elements = [f32], extents = <[min(n0 - 32*i0, 32)]>, indices = <[r0]>, kinds = ["sum"]} : f32 do {
    %x = kernel.load {at = <i0 + 4*r0>, buffer = 0} : f32
    kernel.yield %x : f32
  }
  kernel.store %sum {at = <i0>, buffer = 1} : f32
}

// -----

// A strided read is a gather.
// CHECK-LABEL: llvm.func @strided
// CHECK: llvm.intr.masked.gather
ls.program {recipe = "cpu = 'avx512'"} do {
}
kernel.func {buffers = [f32, f32], inputs = 1, parameters = <[n0]>, extents = <[n0]>, indices = <[i0]>, sym_name = "strided"} do {
  %x = kernel.load {at = <3*i0>, buffer = 0} : f32
  kernel.store %x {at = <i0>, buffer = 1} : f32
}

// -----

// What the kernel writes is read afresh each time, though its address stays the same.
// CHECK-LABEL: llvm.func @doubling
// CHECK: scf.for
// CHECK: scf.for
// CHECK: llvm.load {{.*}} -> f32
ls.program do {
}
kernel.func {buffers = [f32, f32], inputs = 1, parameters = <[n0]>, extents = <[]>, indices = <[]>, sym_name = "doubling"} do {
  kernel.loop {extents = <[n0]>, indices = <[j0]>} do {
    %x = kernel.load {at = <0>, buffer = 1} : f32
    %y = arith.addf %x, %x : f32
    kernel.store %y {at = <0>, buffer = 1} : f32
    kernel.yield
  }
}

// -----

ls.program do {
  // expected-error @+1 {{there is no kernel 'absent' with these parameters}}
  %y = ls.launch {cost = <1>, kernel = @absent, overwrites = [], sizes = <[]>} : f32[4]
}

// -----

// A row's own factor is no reason to gather down the columns.
// CHECK-LABEL: llvm.func @weighted
// CHECK-NOT: gather
// CHECK: llvm.return
ls.program {recipe = "cpu = 'avx2'"} do {
}
kernel.func {buffers = [f32, f32, f32], inputs = 2, parameters = <[n0]>, extents = <[64]>, indices = <[i0]>, sym_name = "weighted"} do {
  %sum = kernel.reduce {elements = [f32], extents = <[n0]>, indices = <[r0]>, kinds = ["sum"]} : f32 do {
    %x = kernel.load {at = <i0 + 64*r0>, buffer = 0} : f32
    %factor = kernel.load {at = <r0>, buffer = 1} : f32
    %y = arith.mulf %x, %factor : f32
    kernel.yield %y : f32
  }
  kernel.store %sum {at = <i0>, buffer = 2} : f32
}

// -----

// Only a bound that falls inside a vector needs a mask.
// CHECK-LABEL: llvm.func @joined
// CHECK-NOT: masked
// CHECK-COUNT-2: llvm.load {{.*}} -> vector<8xf32>
// CHECK: llvm.intr.masked.load
// CHECK-NOT: masked
// CHECK: llvm.return
ls.program {recipe = "cpu = 'avx2'"} do {
}
kernel.func {buffers = [f32, f32], inputs = 1, parameters = <[]>, extents = <[32]>, indices = <[i0]>, sym_name = "joined"} do {
  %before = kernel.load {at = <i0>, buffer = 0, valid = <i0 le 15>} : f32
  %after = kernel.load {at = <i0 - 16>, buffer = 0, valid = <0 le i0 - 16>} : f32
  %inside = kernel.load {at = <i0>, buffer = 0, valid = <i0 le 16>} : f32
  %both = arith.addf %before, %after : f32
  %all = arith.addf %both, %inside : f32
  kernel.store %all {at = <i0>, buffer = 1} : f32
}

// -----

// Three colours would leave five lanes idle, so the pixels take them.
// CHECK-LABEL: llvm.func @colours
// CHECK: llvm.load {{.*}} -> vector<8xf32>
// CHECK: llvm.intr.masked.scatter
ls.program {recipe = "cpu = 'avx2'"} do {
}
kernel.func {buffers = [f32, f32], inputs = 1, parameters = <[]>, extents = <[64, 3]>, indices = <[i0, i1]>, sym_name = "colours"} do {
  %x = kernel.load {at = <i0 + 64*i1>, buffer = 0} : f32
  kernel.store %x {at = <3*i0 + i1>, buffer = 1} : f32
}
