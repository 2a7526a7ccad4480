// RUN: lockstep-opt --cpu-vectorize --cpu-to-llvm -split-input-file -verify-diagnostics %s | FileCheck %s --implicit-check-not=scf. --implicit-check-not=arith.
// RUN: lockstep-opt --cpu-vectorize -split-input-file %s | lockstep-opt --cpu-to-llvm -split-input-file | FileCheck %s

// A common float32 function is a polynomial on vectors, which needs no fused multiply-add.
// CHECK-LABEL: llvm.func @polynomial
// CHECK: llvm.cond_br
// CHECK-NOT: {{llvm.call|llvm.intr.exp|llvm.intr.fma\(}}
// CHECK: llvm.intr.fmuladd{{.*}} -> vector<4xf32>
// CHECK-NOT: {{llvm.call|llvm.intr.exp|llvm.intr.fma\(}}
// CHECK: llvm.return
ls.program {recipe = "cpu = 'portable'"} do {
}
kernel.func {buffers = [f32, f32], extents = <[4]>, indices = <[i0]>, inputs = 1, parameters = <[]>, sym_name = "polynomial"} do {
  %x = kernel.load {at = <i0>, buffer = 0} : f32
  %y = math.exp %x : f32
  kernel.store %y {at = <i0>, buffer = 1} : f32
}

// -----

// Double precision gets libm's accuracy, a lane at a time.
// CHECK-LABEL: llvm.func @wide
// CHECK-COUNT-4: llvm.call @exp({{.*}}) : (f64) -> f64
// CHECK: llvm.func @exp(f64) -> f64
ls.program {recipe = "cpu = 'portable'"} do {
}
kernel.func {buffers = [f64, f64], extents = <[4]>, indices = <[i0]>, inputs = 1, parameters = <[]>, sym_name = "wide"} do {
  %x = kernel.load {at = <i0>, buffer = 0} : f64
  %y = math.exp %x : f64
  kernel.store %y {at = <i0>, buffer = 1} : f64
}

// -----

// CHECK-LABEL: llvm.func @rare
// CHECK-COUNT-4: llvm.call @sinf(
ls.program {recipe = "cpu = 'portable'"} do {
}
kernel.func {buffers = [f32, f32], extents = <[4]>, indices = <[i0]>, inputs = 1, parameters = <[]>, sym_name = "rare"} do {
  %x = kernel.load {at = <i0>, buffer = 0} : f32
  %y = math.sin %x : f32
  kernel.store %y {at = <i0>, buffer = 1} : f32
}

// -----

// CHECK-LABEL: llvm.func @instruction
// CHECK: llvm.intr.sqrt{{.*}} -> vector<4xf32>
ls.program {recipe = "cpu = 'portable'"} do {
}
kernel.func {buffers = [f32, f32], extents = <[4]>, indices = <[i0]>, inputs = 1, parameters = <[]>, sym_name = "instruction"} do {
  %x = kernel.load {at = <i0>, buffer = 0} : f32
  %y = math.sqrt %x : f32
  kernel.store %y {at = <i0>, buffer = 1} : f32
}
