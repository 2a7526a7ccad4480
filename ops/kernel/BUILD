load("//third_party:mlir.bzl", "mlir_library", "tablegen")

GENERATED = {
    "dialect.cc.inc": "-gen-dialect-defs -dialect=kernel",
    "dialect.h.inc": "-gen-dialect-decls -dialect=kernel",
    "kernel.cc.inc": "-gen-op-defs",
    "kernel.h.inc": "-gen-op-decls",
}

tablegen(
    name = "generated",
    src = "kernel.td",
    outs = GENERATED,
    includes = ["//ops/core:base.td"],
)

mlir_library(
    name = "kernel",
    srcs = ["kernel.cc"],
    hdrs = ["kernel.h"],
    textual_hdrs = GENERATED.keys(),
    visibility = ["//third_party:compiler_side"],
    deps = ["//ops/core"],
)
