load("//third_party:mlir.bzl", "mlir_library")

mlir_library(
    name = "plan",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//compiler:__pkg__"],
    deps = [
        "//ops",
        "//ops/kernel",
        "//passes",
        "//runtime/plan:schema",
    ],
)
