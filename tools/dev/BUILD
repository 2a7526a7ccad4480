load("//third_party:mlir.bzl", "mlir_library")

mlir_library(
    name = "opt_main",
    srcs = ["lockstep_opt.cc"],
    visibility = ["//tools:__pkg__"],
    deps = [
        "//compiler",
        "//compiler/import",
    ],
    alwayslink = True,
)
