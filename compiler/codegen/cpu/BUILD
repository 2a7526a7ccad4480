load("//third_party:mlir.bzl", "mlir_library")

mlir_library(
    name = "cpu",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//compiler:__pkg__",
        "//tests/cuda:__subpackages__",
    ],
    deps = [
        "//compiler/codegen/common",
        "//ops",
        "//ops/kernel",
        "//passes",
        "//third_party:lld",
    ],
)
