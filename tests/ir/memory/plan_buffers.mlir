// RUN: lockstep-opt --plan-buffers -split-input-file -verify-diagnostics %s | FileCheck %s

// An input is never overwritten, nor a tensor that is read later through a view. One that dies is.
// CHECK-LABEL: ls.program
// CHECK: %[[A:.*]] = ls.launch {{.*}}reuses = [-1]
// CHECK: %[[B:.*]] = ls.launch %[[A]] {{.*}}reuses = [-1]
// CHECK-NEXT: ls.transpose %[[A]]
// CHECK-NEXT: %[[P:.*]] = ls.matmul
// CHECK-DAG: ls.free %[[A]]
// CHECK-DAG: ls.free %[[B]]
// CHECK: ls.launch %[[P]] {{.*}}reuses = [0]
// CHECK-NEXT: ls.output
// CHECK-NEXT: {{^}} }
ls.program do {
  %x = ls.input {name = "x"} : f32[4, 4]
  %a = ls.launch %x {cost = <1>, kernel = @k, sizes = <[]>, overwrites = [0, 0]} : f32[4, 4]
  %b = ls.launch %a {cost = <1>, kernel = @k, sizes = <[]>, overwrites = [0, 0]} : f32[4, 4]
  %t = ls.transpose %a {order = [1, 0]} : f32[4, 4]
  %p = ls.matmul %t, %b : f32[4, 4]
  %y = ls.launch %p {cost = <1>, kernel = @k, sizes = <[]>, overwrites = [0, 0]} : f32[4, 4]
  ls.output %y {name = "y"} : f32[4, 4]
}

// -----

// A buffer goes to one result only, and not if the op reads it twice.
// CHECK-LABEL: ls.program
// CHECK: %[[B:.*]]:2 = ls.launch {{.*}}reuses = [0, -1]
// CHECK-NEXT: ls.free %[[B]]#1
// CHECK-NEXT: ls.launch {{.*}}reuses = [-1]
// CHECK-NEXT: ls.free %[[B]]#0
ls.program do {
  %a = ls.launch {cost = <1>, kernel = @k, sizes = <[]>, overwrites = []} : f32[4]
  %b:2 = ls.launch %a {cost = <1>, kernel = @k, sizes = <[]>, overwrites = [0, 0, 1, 0]} : f32[4], f32[4]
  %y = ls.launch %b#0, %b#0 {cost = <1>, kernel = @k, sizes = <[]>, overwrites = [0, 0]} : f32[4]
  ls.output %y {name = "y"} : f32[4]
}

// -----

// A state changes in place only after the last check, and after its last reader.
// CHECK-LABEL: ls.program
// CHECK: ls.launch {{.*}}reuses = [-1]{{.*}}"early"
// CHECK-NEXT: ls.read_size
// CHECK-NEXT: ls.commit
// CHECK-NEXT: ls.launch {{.*}}reuses = [-1]{{.*}}"still read"
// CHECK-NEXT: ls.launch {{.*}}reuses = [0]{{.*}}"safe"
// CHECK-NEXT: ls.update
ls.program do {
  %x = ls.input {name = "x"} : i64[]
  %r = ls.state {kind = "buffer", names = ["r"]} : f32[4]
  %s = ls.state {kind = "buffer", names = ["s"]} : f32[4]
  %t = ls.state {kind = "buffer", names = ["t"]} : f32[4]
  %a = ls.launch %r {cost = <1>, kernel = @k, sizes = <[]>, overwrites = [0, 0], summary = "early"} : f32[4]
  ls.update %r, %a : f32[4], f32[4]
  ls.read_size %x {symbol = "u"} : i64[]
  %b = ls.launch %s {cost = <1>, kernel = @k, sizes = <[]>, overwrites = [0, 0], summary = "still read"} : f32[4]
  %c = ls.launch %t, %s {cost = <1>, kernel = @k, sizes = <[]>, overwrites = [0, 0], summary = "safe"} : f32[4]
  ls.update %s, %b : f32[4], f32[4]
  ls.update %t, %c : f32[4], f32[4]
}
