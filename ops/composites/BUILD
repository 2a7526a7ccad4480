load("//third_party:mlir.bzl", "mlir_library")

# Layers and losses as plain functions of tensors. They know nothing of any framework's files.
mlir_library(
    name = "composites",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//third_party:compiler_side"],
    deps = ["//ops"],
)
