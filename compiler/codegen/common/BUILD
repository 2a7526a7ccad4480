load("//third_party:mlir.bzl", "mlir_library")

mlir_library(
    name = "common",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//compiler:__subpackages__"],
    deps = [
        "//ops",
        "//ops/kernel",
    ],
)
