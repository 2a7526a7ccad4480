load("//third_party:mlir.bzl", "mlir_library")

mlir_library(
    name = "passes",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//compiler:__subpackages__",
        "//tools:__pkg__",
    ],
    deps = [
        "//ops",
        "//ops/kernel",
        "//third_party:toml",
    ],
)
