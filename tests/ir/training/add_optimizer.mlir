// RUN: lockstep-opt --add-optimizer -split-input-file -verify-diagnostics %s | FileCheck %s

// With momentum, the step is taken along the new buffer. Hyperparameters are states.
// CHECK-LABEL: ls.program
// CHECK-DAG: %[[LR:.*]] = ls.state {init = 5.000000e-01 : f64, kind = "hyperparameter", names = ["optimizer.lr"]}
// CHECK-DAG: %[[BUFFER:.*]] = ls.state {{.*}}kind = "optimizer", names = ["optimizer.momentum_buffer.w"]} : f32[4]
// CHECK-DAG: %[[W:.*]] = ls.state {{.*}}names = ["w"]
// CHECK: ls.update %[[BUFFER]], %[[NEXT:[0-9]+]]
// CHECK: %[[RATE:.*]] = ls.cast %[[LR]]
// CHECK: %[[RATES:.*]] = ls.broadcast %[[RATE]]
// CHECK: %[[STEP:.*]] = ls.mul %[[NEXT]], %[[RATES]]
// CHECK: %[[NEW:.*]] = ls.sub %[[W]], %[[STEP]]
// CHECK: ls.update %[[W]], %[[NEW]]
// CHECK-NEXT: ls.output {{.*}}"grad_norm"
// CHECK-NEXT: ls.output %[[LR]] {name = "lr"}
// CHECK-NEXT: {{^}} }
ls.program {recipe = "lr = 0.5\nmomentum = 0.9"} do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[4]
  %g = ls.input {name = "g"} : f32[4]
  ls.gradient %w, %g : f32[4], f32[4]
}

// -----

// AdamW decays the weight itself, and averages the plain gradient.
// CHECK-LABEL: ls.program
// CHECK-DAG: %[[MEAN:.*]] = ls.state {{.*}}"optimizer.exp_avg.w"
// CHECK-DAG: %[[SQUARE:.*]] = ls.state {{.*}}"optimizer.exp_avg_sq.w"
// CHECK-DAG: %[[W:.*]] = ls.state {{.*}}names = ["w"]
// CHECK: %[[G:.*]] = ls.input
// CHECK: %[[DECAYED:.*]] = ls.mul %[[W]],
// CHECK: ls.mul %[[G]],
// CHECK: ls.update %[[MEAN]],
// CHECK: ls.mul %[[G]], %[[G]]
// CHECK: ls.update %[[SQUARE]],
// CHECK: %[[NEW:.*]] = ls.sub %[[DECAYED]],
// CHECK: ls.update %[[W]], %[[NEW]]
ls.program {recipe = "optimizer = 'adamw'\nweight-decay = 0.1"} do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[4]
  %g = ls.input {name = "g"} : f32[4]
  ls.gradient %w, %g : f32[4], f32[4]
}

// -----

// One norm over all gradients scales each of them.
// CHECK-LABEL: ls.program
// CHECK: %[[G:.*]] = ls.input {name = "g"}
// CHECK: %[[H:.*]] = ls.input {name = "h"}
// CHECK: %[[WIDE_G:.*]] = ls.cast %[[G]] : f32[4] -> f64[4]
// CHECK: ls.mul %[[WIDE_G]], %[[WIDE_G]]
// CHECK: %[[WIDE_H:.*]] = ls.cast %[[H]] : f32[2] -> f64[2]
// CHECK: ls.mul %[[WIDE_H]], %[[WIDE_H]]
// CHECK: ls.check {{.*}}the gradient of 'v' is NaN or infinite
// CHECK: ls.check {{.*}}the gradient of 'w' is NaN or infinite
// CHECK: ls.sqrt
// CHECK: %[[FACTOR:.*]] = ls.minimum
// CHECK: ls.cast %[[FACTOR]]
// CHECK: ls.mul %[[G]],
// CHECK: ls.cast %[[FACTOR]]
// CHECK: ls.mul %[[H]],
ls.program {recipe = "clip-norm = 1.0"} do {
  %v = ls.state {kind = "parameter", names = ["v"], trainable} : f32[4]
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[2]
  %g = ls.input {name = "g"} : f32[4]
  %h = ls.input {name = "h"} : f32[2]
  ls.gradient %v, %g : f32[4], f32[4]
  ls.gradient %w, %h : f32[2], f32[2]
}

// -----

// The update starts from what the forward pass wrote.
// CHECK-LABEL: ls.program
// CHECK: %[[W:.*]] = ls.state {{.*}}names = ["w"]
// CHECK: %[[WRITTEN:.*]] = ls.relu
// CHECK-NOT: ls.update %[[W]],
// CHECK: %[[NEW:.*]] = ls.sub %[[WRITTEN]],
// CHECK: ls.update %[[W]], %[[NEW]]
ls.program do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[4]
  %written = ls.relu %w : f32[4]
  ls.update %w, %written : f32[4], f32[4]
  ls.gradient %w, %w : f32[4], f32[4]
}

// -----

// Without gradients there is no optimiser.
// CHECK-LABEL: ls.program
// CHECK-NEXT: names = ["w"]
// CHECK-NEXT: {{^}} }
ls.program {recipe = "optimizer = 'adam'"} do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[4]
}

// -----

// The average follows the new weight, and starts from the old one.
// CHECK-LABEL: ls.program
// CHECK-DAG: %[[AVERAGE:.*]] = ls.state {{.*}}"optimizer.average.w"
// CHECK-DAG: %[[W:.*]] = ls.state {{.*}}names = ["w"]
// CHECK: ls.update %[[W]], %[[NEW:[0-9]+]]
// CHECK: %[[OLD:.*]] = ls.select %{{.*}}, %[[AVERAGE]], %[[W]]
// CHECK: ls.sub %[[NEW]], %[[OLD]]
// CHECK: ls.update %[[AVERAGE]],
ls.program {recipe = "ema = 0.9"} do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[4]
  %g = ls.input {name = "g"} : f32[4]
  ls.gradient %w, %g : f32[4], f32[4]
}

// -----

// A traced update is copied into the step, with the step's weight and gradient for its inputs.
// CHECK-LABEL: ls.program
// CHECK: %[[W:.*]] = ls.state {{.*}}names = ["w"]
// CHECK: %[[G:.*]] = ls.input
// CHECK: %[[SINE:.*]] = ls.sin %[[G]]
// CHECK: %[[NEW:.*]] = ls.sub %[[W]], %[[SINE]]
// CHECK: ls.update %[[W]], %[[NEW]]
// CHECK-NOT: module @update
ls.program {recipe = "optimizer = 'traced'"} do {
  %w = ls.state {kind = "parameter", names = ["w"], trainable} : f32[4]
  %g = ls.input {name = "g"} : f32[4]
  ls.gradient %w, %g : f32[4], f32[4]
}
module @update {
  ls.program do {
    %w = ls.input {name = "w"} : f32[4]
    %g = ls.input {name = "gradient of w"} : f32[4]
    %step = ls.sin %g : f32[4]
    %new = ls.sub %w, %step : f32[4]
    ls.output %new {name = "w"} : f32[4]
  }
}
