// RUN: lockstep-opt --differentiate -split-input-file -verify-diagnostics %s | FileCheck %s

// The input gets no gradient, and a broadcast's is a sum over its axes.
// CHECK-LABEL: ls.program
// CHECK: %[[X:.*]] = ls.input
// CHECK: %[[W:.*]] = ls.state {{.*}}"w"
// CHECK: %[[B:.*]] = ls.state {{.*}}"b"
// CHECK: ls.output
// CHECK: %[[ONE:.*]] = ls.constant {value = 1.0
// CHECK-NEXT: %[[G:.*]] = ls.broadcast %[[ONE]] {axes = [0, 1]}
// CHECK-NEXT: %[[GB:.*]] = ls.reduce %[[G]] {axes = [0], kind = "sum"}
// CHECK-NEXT: %[[XT:.*]] = ls.transpose %[[X]]
// CHECK-NEXT: %[[GW:.*]] = ls.matmul %[[XT]], %[[G]]
// CHECK-NEXT: ls.gradient %[[W]], %[[GW]]
// CHECK-NEXT: ls.gradient %[[B]], %[[GB]]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, 3]
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[3, 2]
  %b = ls.state {kind = "parameter", names = ["b"], trainable} : f32[2]
  %p = ls.matmul %x, %w : f32[n, 3], f32[3, 2] -> f32[n, 2]
  %bias = ls.broadcast %b {axes = [0]} : f32[2] -> f32[n, 2]
  %y = ls.add %p, %bias : f32[n, 2]
  %loss = ls.reduce %y {axes = [0, 1], kind = "sum"} : f32[n, 2] -> f32[]
  ls.output %loss {name = "loss"} : f32[]
}

// -----

// The gradients of two uses add up. A frozen parameter gets none, and no warning.
// CHECK-LABEL: ls.program
// CHECK: %[[W:.*]] = ls.state {{.*}}"w"
// CHECK: %[[FROZEN:.*]] = ls.state
// CHECK: %[[ONE:.*]] = ls.constant
// CHECK: %[[PART:.*]] = ls.mul %[[ONE]], %[[FROZEN]]
// CHECK: %[[G:.*]] = ls.add %[[ONE]], %[[PART]]
// CHECK-NEXT: ls.gradient %[[W]], %[[G]]
// CHECK-NEXT: {{^}} }
ls.program do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[]
  %frozen = ls.state {kind = "parameter", names = ["frozen"]} : f32[]
  %p = ls.mul %w, %frozen : f32[]
  %loss = ls.add %p, %w : f32[]
  ls.output %loss {name = "loss"} : f32[]
}

// -----

// CHECK-LABEL: ls.program
// CHECK: %[[PATH:.*]] = ls.state {{.*}}"path"
// CHECK: ls.gradient %[[PATH]]
// CHECK-NEXT: {{^}} }
// expected-warning @+2 {{no gradient reaches these parameters, so they will not change: value}}
// expected-note @+1 {{autograd.Function}}
ls.program do {
  %value = ls.state {kind = "parameter", names = ["value"], trainable} : f32[]
  %path = ls.state {kind = "parameter", names = ["path"], trainable} : f32[]
  %loss = ls.straight_through %value, %path : f32[]
  ls.output %loss {name = "loss"} : f32[]
}

// -----

// CHECK-LABEL: ls.program
// CHECK: ls.output
// CHECK-NEXT: {{^}} }
ls.program {recipe = "eval = true"} do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[]
  ls.output %w {name = "loss"} : f32[]
}

// -----

ls.program do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[]
  // expected-error @+2 {{the loss depends on no trainable parameter}}
  // expected-note @+1 {{--eval}}
  %loss = ls.detach %w : f32[]
  ls.output %loss {name = "loss"} : f32[]
}

// -----

ls.program do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[]
  // expected-error @+1 {{ls.if_training has no gradient}}
  %loss = ls.if_training %w, %w : f32[]
  ls.output %loss {name = "loss"} : f32[]
}

// -----

// A custom gradient's ops move to the backward pass, and take the place of floor's.
// CHECK-LABEL: ls.program
// CHECK: %[[W:.*]] = ls.state
// CHECK-NEXT: %[[Y:.*]] = ls.floor %[[W]]
// CHECK-NEXT: ls.output %[[Y]]
// CHECK-NEXT: %[[ONE:.*]] = ls.constant
// CHECK-NEXT: %[[G:.*]] = ls.sin %[[ONE]]
// CHECK-NEXT: ls.gradient %[[W]], %[[G]]
ls.program do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[]
  %value = ls.floor %w : f32[]
  %g = ls.incoming_gradient %value : f32[]
  %dw = ls.sin %g : f32[]
  %loss = ls.custom_gradient %value, %g, %w, %dw : f32[]
  ls.output %loss {name = "loss"} : f32[]
}
