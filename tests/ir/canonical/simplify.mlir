// RUN: lockstep-opt --simplify -split-input-file -verify-diagnostics %s | FileCheck %s

// Identities fold, equal ops are shared, and dead ones go.
// CHECK-LABEL: ls.program
// CHECK-NEXT: %[[X:.*]] = ls.input
// CHECK-NEXT: %[[E:.*]] = ls.exp %[[X]]
// CHECK-NEXT: %[[Y:.*]] = ls.add %[[E]], %[[E]]
// CHECK-NEXT: ls.output %[[Y]]
ls.program do {
  %x = ls.input {name = "x"} : f32[n, 4]
  %one = ls.constant {value = 1.0 : f32} : f32[]
  %ones = ls.broadcast %one {axes = [0, 1]} : f32[] -> f32[n, 4]
  %same = ls.mul %x, %ones : f32[n, 4]
  %t = ls.transpose %same {order = [1, 0]} : f32[n, 4] -> f32[4, n]
  %back = ls.transpose %t {order = [1, 0]} : f32[4, n] -> f32[n, 4]
  %dead = ls.log %x : f32[n, 4]
  %a = ls.exp %back : f32[n, 4]
  %b = ls.exp %x : f32[n, 4]
  %y = ls.add %a, %b : f32[n, 4]
  ls.output %y {name = "y"} : f32[n, 4]
}

// -----

// Not identities: x * 0 and x - x may be NaN, a flip keeps the shape, and n may not be 1.
// CHECK-LABEL: ls.program
// CHECK: ls.mul
// CHECK-NEXT: ls.sub
// CHECK-NEXT: ls.slice
// CHECK-NEXT: ls.reduce
ls.program do {
  %x = ls.input {name = "x"} : f32[n]
  %zero = ls.constant {value = 0.0 : f32} : f32[n]
  %a = ls.mul %x, %zero : f32[n]
  %b = ls.sub %a, %a : f32[n]
  %c = ls.slice %b {axis = 0, start = <n - 1>, step = -1} : f32[n]
  %y = ls.reduce %c {axes = [0], kind = "sum"} : f32[n] -> f32[]
  ls.output %y {name = "y"} : f32[]
}

// -----

// Two counts of equal masks are one size, so what they pick is shared too.
// CHECK-LABEL: ls.program
// CHECK: ls.count {{.*}}"u"
// CHECK-NEXT: %[[KEPT:.*]] = ls.compress {{.*}} -> f32[u]
// CHECK-NEXT: ls.output %[[KEPT]]
// CHECK-NEXT: ls.output %[[KEPT]]
ls.program do {
  %x = ls.input {name = "x"} : f32[n]
  %m = ls.equal %x, %x : f32[n], f32[n] -> i1[n]
  ls.count %m {symbol = "u"} : i1[n]
  %a = ls.compress %x, %m : f32[n], i1[n] -> f32[u]
  %k = ls.equal %x, %x : f32[n], f32[n] -> i1[n]
  ls.count %k {symbol = "v"} : i1[n]
  %b = ls.compress %x, %k : f32[n], i1[n] -> f32[v]
  ls.output %a {name = "a"} : f32[u]
  ls.output %b {name = "b"} : f32[v]
}

// -----

// An update that changes nothing goes. A stray `symbol` defines no size.
// CHECK-LABEL: ls.program
// CHECK-NEXT: ls.state
// CHECK-NEXT: {{^}} }
ls.program do {
  %s = ls.state {kind = "buffer", names = ["s"], symbol = "u"} : f32[4]
  %a = ls.neg %s : f32[4]
  %b = ls.neg %a : f32[4]
  ls.update %s, %b : f32[4], f32[4]
}

// -----

// The sum of a one-hot row is its one value, if the index is in the row.
// CHECK-LABEL: ls.program
// CHECK-NOT: ls.iota
// CHECK: ls.select {{.*}} -> f32[n]
// CHECK-NOT: ls.reduce
ls.program do {
  %index = ls.input {name = "index"} : i64[n]
  %g = ls.input {name = "g"} : f32[n]
  %iota = ls.iota : i64[9]
  %places = ls.broadcast %iota {axes = [0]} : i64[9] -> i64[n, 9]
  %indices = ls.broadcast %index {axes = [1]} : i64[n] -> i64[n, 9]
  %values = ls.broadcast %g {axes = [1]} : f32[n] -> f32[n, 9]
  %zero = ls.constant {value = 0.0 : f32} : f32[n, 9]
  %hit = ls.equal %places, %indices : i64[n, 9], i64[n, 9] -> i1[n, 9]
  %row = ls.select %hit, %values, %zero : i1[n, 9], f32[n, 9], f32[n, 9] -> f32[n, 9]
  %sum = ls.reduce %row {axes = [1], kind = "sum"} : f32[n, 9] -> f32[n]
  ls.output %sum {name = "sum"} : f32[n]
}
