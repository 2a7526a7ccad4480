load("//third_party:mlir.bzl", "mlir_library")

# The only part of the compiler that may use the runtime: for its files, and to predict memory.
mlir_library(
    name = "driver",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//tests/cuda:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//compiler",
        "//compiler/import",
        "//runtime/base:hash",
        "//runtime/base:messages",
        "//runtime/base:out_of_memory",
        "//runtime/base:text",
        "//runtime/io:files",
        "//runtime/io:safetensors",
        "//runtime/plan:access",
        "//runtime/plan:plan_file",
        "//runtime/plan:version",
        "//runtime/report",
    ],
)
